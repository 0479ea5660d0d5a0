//! Gather and scatter. Where one index serves a whole row, rows move as they are.

use bytemuck::Pod;
use samebits_core::host::{self, HostMemory};
use samebits_core::op::{Gather, Indices, Scatter};
use samebits_core::{CANONICAL_NAN, DType, Result};

use super::TASK;
use crate::threads;

struct Job<'a> {
    indices: Indices<'a>,
    values: &'a [i64],
}

pub(super) fn gather(op: Gather<'_>, memory: &HostMemory) -> Result<()> {
    let job = Job::new(op.indices, memory)?;
    match op.source.dtype.size() {
        1 => job.gather::<u8>(host::slice(op.source)?, host::slice_mut(op.out)?),
        2 => job.gather::<u16>(host::slice(op.source)?, host::slice_mut(op.out)?),
        4 => job.gather::<u32>(host::slice(op.source)?, host::slice_mut(op.out)?),
        _ => job.gather::<u64>(host::slice(op.source)?, host::slice_mut(op.out)?),
    }
    Ok(())
}

pub(super) fn scatter(op: Scatter<'_>, memory: &HostMemory) -> Result<()> {
    let (job, Scatter { source, out, adds, .. }) = (Job::new(op.indices, memory)?, op);
    if source.dtype == DType::I64 {
        let update = |old: u64, new| if adds { old.wrapping_add(new) } else { new };
        job.scatter(host::slice(source)?, host::slice_mut(out)?, update);
    } else if adds && source.dtype == DType::F32 {
        job.scatter(host::slice(source)?, host::slice_mut(out)?, |old, new| {
            let sum = f32::from_bits(old) + f32::from_bits(new);
            if sum.is_nan() { CANONICAL_NAN } else { sum.to_bits() }
        });
    } else {
        let update = |old: u32, new| if adds { old.wrapping_add(new) } else { new };
        job.scatter(host::slice(source)?, host::slice_mut(out)?, update);
    }
    Ok(())
}

impl<'a> Job<'a> {
    fn new(indices: Indices<'a>, memory: &HostMemory) -> Result<Self> {
        let values = host::slice(indices.values)?;
        memory.record(indices.first_bad(values));
        Ok(Self { indices, values })
    }

    /// How many neighbours on the last axis share an index.
    fn run(&self) -> usize {
        if self.indices.strides[2] == 0 { self.indices.shape[2] } else { 1 }
    }

    #[inline(always)]
    fn place(&self, [plane, entry, col]: [usize; 3]) -> Option<usize> {
        let [first, second, third] = self.indices.strides;
        self.indices.place(self.values[plane * first + entry * second + col * third])
    }

    fn gather<T: Pod + Send + Sync>(&self, source: &[T], out: &mut [T]) {
        let ([_, count, inner], len, run) = (self.indices.shape, self.indices.len, self.run());
        threads::each_chunk(out, [inner, TASK.div_ceil(inner)], |row, out| {
            let (plane, entry) = (row / count, row % count);
            for (col, out) in (0..).step_by(run).zip(out.chunks_exact_mut(run)) {
                match self.place([plane, entry, col]).map(|at| (plane * len + at) * inner + col) {
                    Some(from) if run == 1 => out[0] = source[from],
                    Some(from) => out.copy_from_slice(&source[from..][..run]),
                    None => out.fill(T::zeroed()),
                }
            }
        });
    }

    /// A task owns some rows of the result, and goes through all indices of their planes in order.
    fn scatter<T: Pod + Send + Sync>(
        &self,
        source: &[T],
        out: &mut [T],
        update: impl Fn(T, T) -> T + Sync,
    ) {
        let ([outer, count, inner], len, run) = (self.indices.shape, self.indices.len, self.run());
        let tasks = source.len().div_ceil(TASK).min(threads::count());
        let height = (outer * len).div_ceil(tasks);
        threads::each_chunk(out, [height * inner, 1], |task, out| {
            let own = task * height..task * height + out.len() / inner;
            for plane in own.start / len..own.end.div_ceil(len) {
                let rows = source[plane * count * inner..].chunks_exact(inner).take(count);
                for (entry, row) in rows.enumerate() {
                    for (col, new) in (0..).step_by(run).zip(row.chunks_exact(run)) {
                        let to = self.place([plane, entry, col]).map(|at| plane * len + at);
                        let Some(to) = to.filter(|to| own.contains(to)) else { continue };
                        let old = &mut out[(to - own.start) * inner + col..];
                        old.iter_mut().zip(new).for_each(|(old, &new)| *old = update(*old, new));
                    }
                }
            }
        });
    }
}
