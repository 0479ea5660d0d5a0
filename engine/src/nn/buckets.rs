//! Groups small parameters, so that a GPU runs a formula once for many of them.
//!
//! A bucket's tensors are joined into a flat one, and results go back as views of that. Those follow each
//! other, so the next join copies nothing.

use samebits_core::Result;

use super::Parameter;
use crate::Tensor;

/// The most elements of a parameter that joins others. Copying a larger one takes longer than its launches.
const LARGEST_MEMBER: usize = 1 << 18;
/// The most elements of a bucket. A step holds the old and the new tensors of one bucket at once.
const CAPACITY: usize = 1 << 21;
/// Members are whole multiples of so many elements, so each starts where kernels can load vectors.
const ALIGNMENT: usize = 8;

/// On the host a launch costs next to nothing, and a join would be one more pass over memory.
fn is_small(Parameter { value, .. }: &Parameter) -> bool {
    (1..=LARGEST_MEMBER).contains(&value.len())
        && value.len().is_multiple_of(ALIGNMENT)
        && !value.is_in_host_memory()
}

/// Deals `members` into buckets. Those of a bucket agree in device, types and `kind`, and equal shapes are
/// neighbours.
pub(super) fn buckets<T, K: PartialEq>(
    mut members: Vec<T>,
    parameter: impl Fn(&T) -> &Parameter,
    kind: impl Fn(&T) -> K,
) -> Vec<Vec<T>> {
    members.sort_by_key(|member| {
        let parameter = parameter(member);
        is_small(parameter).then(|| parameter.value.as_matrix())
    });
    let belong_together = |a: &T, b: &T| {
        let types = |it| [&parameter(it).value, parameter(it).exact()].map(Tensor::dtype);
        parameter(a).value.is_on(parameter(b).value.device())
            && types(a) == types(b)
            && kind(a) == kind(b)
    };
    let mut buckets = Vec::<Vec<T>>::new();
    // The number of each bucket that has room, and its elements.
    let mut open = Vec::<(usize, usize)>::new();
    for member in members {
        let len = parameter(&member).value.len();
        if is_small(parameter(&member)) {
            let place = open.iter().position(|&(it, _)| belong_together(&buckets[it][0], &member));
            match place.map(|place| open.swap_remove(place)) {
                Some((number, filled)) if filled + len <= CAPACITY => {
                    open.push((number, filled + len));
                    buckets[number].push(member);
                    continue;
                }
                _ => open.push((buckets.len(), len)),
            }
        }
        buckets.push(vec![member]);
    }
    buckets
}

/// One tensor of each member of a bucket, as one.
pub(super) fn join<'a>(pieces: impl IntoIterator<Item = &'a Tensor>) -> Result<Tensor> {
    match &Vec::from_iter(pieces)[..] {
        &[only] => Ok(only.clone()),
        pieces => {
            Tensor::join_flat(pieces.iter().copied(), &[pieces.iter().map(|it| it.len()).sum()])
        }
    }
}

/// The inverse of [`join`], for members of these shapes.
pub(super) fn split(joined: &Tensor, shapes: &[Vec<usize>]) -> Result<Vec<Tensor>> {
    let mut first = 0;
    let piece = |shape: &Vec<usize>| joined.slice(first, shape).inspect(|it| first += it.len());
    shapes.iter().map(piece).collect()
}
