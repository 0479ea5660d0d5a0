//! Gradient clipping. It reads nothing from the device.

use samebits_core::op::Per;
use samebits_core::{DType, Function, Result, ensure};

use super::State;
use super::buckets::{Member, buckets, join, split};
use crate::Tensor;
use crate::ops::terms::Terms;

/// What PyTorch adds to the norm before it divides.
const EPSILON: f32 = 1e-6;

/// Parameters that have gradients, each with its place among all of those.
struct Bucket<'a>(Vec<Member<'a, usize>>);

impl State<'_> {
    /// Scales all gradients so that their joint 2-norm is at most `max_norm`, and gives the norm that
    /// they had, as an f32 scalar.
    pub fn clip_gradients(&mut self, max_norm: f32) -> Result<Tensor> {
        ensure!(
            max_norm >= 0.0,
            Option,
            "max_norm is {max_norm}; expected a number that is not negative"
        );
        let parameters = self.parameters.iter_mut().map(|(_, parameter)| &mut **parameter);
        let members = Vec::from_iter(parameters.filter(|it| it.gradient.is_some()).enumerate());
        ensure!(
            !members.is_empty(),
            Option,
            "there are no gradients to clip; run a backward pass first"
        );
        let mut buckets = Vec::from_iter(buckets(members, |_| ()).into_iter().map(Bucket));
        let mut squares = Vec::new();
        for bucket in &mut buckets {
            // The old gradients go as each bucket is joined, so only one is ever held twice.
            bucket.set_gradients(join(bucket.gradients())?)?;
            squares.extend(bucket.sums_of_squares()?);
        }
        let squares = in_order(Tensor::concatenate(&squares, 0)?, &buckets)?;
        let sum = Terms::of(Function::Sum, &squares).total(Per::Row)?;
        let norm = Terms::of(Function::Root, &sum).store(DType::F32, &[])?;
        let factor = Terms::of(Function::ClipFactor, &norm)
            .constants([max_norm, EPSILON])
            .store_like(&norm)?;
        for bucket in &mut buckets {
            let joined = join(bucket.gradients())?;
            let clipped = Terms::of(Function::Product, &joined).scalar(&factor);
            bucket.set_gradients(clipped.store_like(&joined)?)?;
        }
        Ok(norm)
    }
}

impl Bucket<'_> {
    fn gradients(&self) -> impl Iterator<Item = &Tensor> {
        self.0.iter().filter_map(|(_, parameter)| parameter.gradient())
    }

    fn set_gradients(&mut self, joined: Tensor) -> Result<()> {
        let gradients = split(joined, &self.0)?;
        for ((_, parameter), gradient) in self.0.iter_mut().zip(gradients) {
            parameter.gradient = Some(gradient);
        }
        Ok(())
    }

    /// That of each gradient, by row and then over its rows. Neighbours of one shape share their folds.
    fn sums_of_squares(&self) -> Result<Vec<Tensor>> {
        let of_stack = |stack: &[&Tensor]| {
            let (joined, [rows, cols]) = (join(stack.iter().copied())?, stack[0].as_matrix());
            let over = |function, shape| Terms::over(joined.device(), function, shape);
            let squares = over(Function::Dot, [1, stack.len(), rows, cols]).each(&joined);
            let of_rows = squares.each(&joined).total(Per::Row)?;
            if rows == 1 {
                return Ok(of_rows);
            }
            over(Function::Sum, [1, 1, stack.len(), rows]).each(&of_rows).total(Per::Row)
        };
        let gradients = Vec::from_iter(self.gradients());
        gradients.chunk_by(|a, b| a.as_matrix() == b.as_matrix()).map(of_stack).collect()
    }
}

/// A value for each member of the buckets, in the order of the parameters, which is that of their sum.
fn in_order(values: Tensor, buckets: &[Bucket<'_>]) -> Result<Tensor> {
    let mut sources = vec![0; values.len()];
    for (source, &(place, _)) in (0i64..).zip(buckets.iter().flat_map(|bucket| &bucket.0)) {
        sources[place] = source;
    }
    if sources.is_sorted() {
        return Ok(values);
    }
    values.gather(0, values.device().tensor(&sources, &[sources.len()])?).eval()
}
