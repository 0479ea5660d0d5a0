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

/// A parameter, after what its user knows it by.
pub(super) type Member<'a, T> = (T, &'a mut Parameter);

/// On the host a launch costs next to nothing, and a join would be one more pass over memory.
fn is_small(Parameter { value, .. }: &Parameter) -> bool {
    (1..=LARGEST_MEMBER).contains(&value.len())
        && value.len().is_multiple_of(ALIGNMENT)
        && !value.is_in_host_memory()
}

/// Deals `members` into buckets. Those of a bucket agree in device, types and `kind`, and equal shapes are
/// neighbours.
pub(super) fn buckets<T, K: PartialEq>(
    mut members: Vec<Member<'_, T>>,
    kind: impl Fn(&T) -> K,
) -> Vec<Vec<Member<'_, T>>> {
    members.sort_by_cached_key(|(_, it)| is_small(it).then(|| it.value.as_matrix()));
    let belong_together = |(label, a): &Member<'_, T>, (other, b): &Member<'_, T>| {
        let types = |it: &Parameter| [&it.value, it.exact()].map(Tensor::dtype);
        a.value.is_on(b.value.device()) && types(a) == types(b) && kind(label) == kind(other)
    };
    let mut buckets = Vec::<Vec<_>>::new();
    // The number of each bucket that has room, and its elements.
    let mut open = Vec::<(usize, usize)>::new();
    for member in members {
        let len = member.1.value.len();
        if is_small(member.1) {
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

/// The inverse of [`join`].
pub(super) fn split<T>(joined: Tensor, bucket: &[Member<'_, T>]) -> Result<Vec<Tensor>> {
    if bucket.len() == 1 {
        return Ok(vec![joined]);
    }
    let (shapes, mut first) = (bucket.iter().map(|(_, member)| member.value.shape()), 0);
    shapes.map(|shape| joined.slice(first, shape).inspect(|piece| first += piece.len())).collect()
}
