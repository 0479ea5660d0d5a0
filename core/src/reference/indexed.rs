//! Gather and scatter.

use super::elements::{Reader, Writer};
use crate::host::{self, HostMemory};
use crate::op::{Gather, Indices, Scatter};
use crate::{DType, Result};

/// For each position of the box in order, the element of the indexed tensor that it names.
fn named<'a>(
    indices: Indices<'a>,
    memory: &HostMemory,
) -> Result<impl Iterator<Item = Option<usize>> + use<'a>> {
    let (values, [outer, count, inner]) = (host::slice::<i64>(indices.values)?, indices.shape);
    memory.record(indices.first_bad(values));
    Ok((0..outer * count * inner).map(move |flat| {
        let at = [flat / inner / count, flat / inner % count, flat % inner];
        let offset: usize = at.iter().zip(indices.strides).map(|(at, stride)| at * stride).sum();
        indices.place(values[offset]).map(|place| (at[0] * indices.len + place) * inner + at[2])
    }))
}

pub(super) fn gather(op: Gather<'_>, memory: &HostMemory) -> Result<()> {
    let (source, mut out) = (Reader::new(op.source)?, Writer::new(op.out)?);
    for (to, from) in named(op.indices, memory)?.enumerate() {
        out.set_wide(to, from.map_or(0, |from| source.bits(from)));
    }
    Ok(())
}

pub(super) fn scatter(op: Scatter<'_>, memory: &HostMemory) -> Result<()> {
    let (source, mut out) = (Reader::new(op.source)?, Writer::new(op.out)?);
    for (from, to) in named(op.indices, memory)?.enumerate() {
        let Some(to) = to else { continue };
        let (old, new) = (out.reader().bits(to), source.bits(from));
        match op.source.dtype {
            _ if !op.adds => out.set_wide(to, new),
            DType::F32 => out.set(to, f32::from_bits(old as u32) + f32::from_bits(new as u32)),
            _ => out.set_wide(to, old.wrapping_add(new)),
        }
    }
    Ok(())
}
