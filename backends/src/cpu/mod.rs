//! The tuned CPU backend: SIMD chosen at run time, on all of rayon's threads.
//!
//! Work is cut freely, because no result depends on the cut. Inner loops are either written on
//! `fearless_simd` vectors, or are branch-free loops that the compiler vectorises for each level.

mod amax;
mod attention;
mod block_range;
mod cast;
mod convert;
mod copy;
mod dequantize;
mod encode;
mod gemm;
mod indexed;
mod loss;
mod map;
mod narrow;
mod pieces;
mod quantize;
mod scales;
mod simd;
mod source;
mod statistics;

use fearless_simd::Level;
use rayon::prelude::*;
use samebits_core::host::{self, HostMemory};
use samebits_core::op::{self, Checked};
use samebits_core::{Backend, Buffer, DeviceId, DeviceInfo, Pending, Result};

pub use self::simd::SimdLevel;
use crate::threads;

/// Elements that pass through a stack buffer at once; small enough to stay in the L1 cache.
const RUN: usize = 1024;
/// Elements in a task; enough to repay waking a thread.
const TASK: usize = 64 * RUN;

/// Copies between slices of one length, on all threads.
pub fn copy_bytes(from: &[u8], to: &mut [u8]) -> Result<()> {
    if from.len() <= 4 * TASK {
        to.copy_from_slice(from);
        return Ok(());
    }
    let pieces = to.par_chunks_mut(4 * TASK).zip(from.par_chunks(4 * TASK));
    threads::run(|| {
        pieces.for_each(|(to, from)| to.copy_from_slice(from));
        Ok(())
    })
}

/// The `cpu` backend.
pub struct Cpu {
    id: DeviceId,
    info: DeviceInfo,
    level: Level,
    memory: HostMemory,
}

impl Cpu {
    /// A backend that uses the given instruction set.
    pub fn new(simd: SimdLevel) -> Result<Self> {
        let threads = threads::run(|| Ok(rayon::current_num_threads()))?;
        let plural = if threads == 1 { "" } else { "s" };
        Ok(Self {
            id: DeviceId::unique(),
            info: DeviceInfo::new("cpu", format!("{}, {threads} thread{plural}", simd.name)),
            level: simd.level,
            memory: HostMemory::default(),
        })
    }
}

impl Backend for Cpu {
    fn id(&self) -> DeviceId {
        self.id
    }

    fn info(&self) -> &DeviceInfo {
        &self.info
    }

    fn kernel_forms(&self) -> Pending<'_, Vec<(String, String)>> {
        Box::pin(async { Ok(Vec::new()) })
    }

    fn allocate(&self, bytes: usize) -> Result<Buffer> {
        self.memory.allocate(self.id, bytes)
    }

    fn upload(&self, op: Checked<op::Upload<'_>>) -> Result<()> {
        let op = op.into_inner();
        host::slice_mut(op.out)?.copy_from_slice(op.bytes);
        Ok(())
    }

    fn read<'a>(&'a self, op: Checked<op::Read<'a>>) -> Pending<'a, ()> {
        let op = op.into_inner();
        Box::pin(async move { self.memory.read(op.source, op.bytes) })
    }

    fn copy(&self, op: Checked<op::StridedCopy<'_>>) -> Result<()> {
        threads::run(|| copy::copy(op.into_inner()))
    }

    fn cast(&self, op: Checked<op::Cast<'_>>) -> Result<()> {
        threads::run(|| cast::cast(self.level, op.into_inner(), &self.memory))
    }

    fn amax(&self, op: Checked<op::Amax<'_>>) -> Result<()> {
        threads::run(|| amax::amax(self.level, op.into_inner()))
    }

    fn scales(&self, op: Checked<op::Scales<'_>>) -> Result<()> {
        threads::run(|| scales::scales(self.level, op.into_inner()))
    }

    fn quantize(&self, op: Checked<op::Quantize<'_>>) -> Result<()> {
        threads::run(|| quantize::quantize(self.level, op.into_inner()))
    }

    fn dequantize(&self, op: Checked<op::Dequantize<'_>>) -> Result<()> {
        threads::run(|| dequantize::dequantize(self.level, op.into_inner()))
    }

    fn gemm(&self, op: Checked<op::Gemm<'_>>) -> Result<()> {
        threads::run(|| gemm::gemm(self.level, op.into_inner()))
    }

    fn cross_entropy(&self, op: Checked<op::CrossEntropy<'_>>) -> Result<()> {
        threads::run(|| loss::cross_entropy(self.level, op.into_inner(), &self.memory))
    }

    fn loss_totals(&self, op: Checked<op::LossTotals<'_>>) -> Result<()> {
        threads::run(|| loss::totals(self.level, op.into_inner(), &self.memory))
    }

    fn attend(&self, op: Checked<op::Attend<'_>>) -> Result<()> {
        threads::run(|| attention::attend(self.level, op.into_inner()))
    }

    fn attend_back(&self, op: Checked<op::AttendBack<'_>>) -> Result<()> {
        threads::run(|| attention::attend_back(self.level, op.into_inner()))
    }

    fn map(&self, op: Checked<op::Map<'_>>) -> Result<()> {
        threads::run(|| map::map(self.level, op.into_inner()))
    }

    fn fold(&self, op: Checked<op::Fold<'_>>) -> Result<()> {
        threads::run(|| map::fold(self.level, op.into_inner()))
    }

    fn gather(&self, op: Checked<op::Gather<'_>>) -> Result<()> {
        threads::run(|| indexed::gather(op.into_inner(), &self.memory))
    }

    fn scatter(&self, op: Checked<op::Scatter<'_>>) -> Result<()> {
        threads::run(|| indexed::scatter(op.into_inner(), &self.memory))
    }

    fn statistics(&self, op: Checked<op::Statistics<'_>>) -> Result<()> {
        threads::run(|| statistics::statistics(self.level, op.into_inner()))
    }
}
