//! The seam between what users call and what a device runs.

use std::any::Any;
use std::pin::Pin;

use crate::op::{self, Checked, LossStage, Op};
use crate::{Accumulate, Buffer, DeviceId, Result};

/// Work that finishes when the device has caught up.
pub type Pending<'a, T> = Pin<Box<dyn Future<Output = Result<T>> + 'a>>;

/// What a device is.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct DeviceInfo {
    /// The name that opens it, such as `cpu` or `wgpu:1`.
    pub name: String,
    /// The processor or adapter, for people.
    pub description: String,
    /// Whether a GPU API is being run by software on the CPU.
    pub software_adapter: bool,
    /// The size limit of one tensor, if free memory is not the only one.
    pub max_tensor_bytes: Option<u64>,
    /// The profile that runs on the device's own tensor cores. Some cards, such as an A100, have them
    /// for 16-bit operands only.
    pub native_profile: Option<Accumulate>,
    /// The alignment from which kernels take other paths, if they do.
    pub vector_bytes: Option<usize>,
}

impl DeviceInfo {
    /// A device that only free memory limits.
    pub fn new(name: impl Into<String>, description: impl Into<String>) -> Self {
        Self {
            name: name.into(),
            description: description.into(),
            software_adapter: false,
            max_tensor_bytes: None,
            native_profile: None,
            vector_bytes: None,
        }
    }

    /// Whether its tensors take the host's memory.
    pub fn uses_host_memory(&self) -> bool {
        self.software_adapter || matches!(&*self.name, "reference" | "cpu")
    }
}

/// What has passed between the host and a GPU since that was opened. On the host, nothing does.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Traffic {
    /// Bytes that have gone to the device.
    pub uploaded: u64,
    /// Bytes that have come back.
    pub downloaded: u64,
    /// Kernels that have been queued.
    pub launches: u64,
    /// How often the host has waited for the device.
    pub waits: u64,
}

/// A device that runs the kernels. Every implementation gives the bits of [`crate::Reference`].
///
/// Work is queued in call order, and only [`Backend::read`] waits. A kernel that meets a bad label
/// or scale records it, and the next read returns the first such error.
pub trait Backend: Any + Send + Sync {
    /// The identity that its buffers carry.
    fn id(&self) -> DeviceId;

    /// What it is.
    fn info(&self) -> &DeviceInfo;

    /// Each kernel that has several forms, with the form that runs here.
    fn kernel_forms(&self) -> Pending<'_, Vec<(String, String)>> {
        Box::pin(async { Ok(Vec::new()) })
    }

    /// Shows that the device runs work, and that its main kernels pass their trials. `auto` asks this
    /// before it chooses a GPU.
    fn vet(&self) -> Pending<'_, ()> {
        Box::pin(async { Ok(()) })
    }

    /// Its counts so far.
    fn traffic(&self) -> Traffic {
        Traffic::default()
    }

    /// How many launches so far have taken a path for aligned tensors, if it counts them.
    fn aligned_launches(&self) -> Option<u64> {
        None
    }

    /// Its kernels that each do the work of several others, if it has such.
    fn fused(&self) -> Option<&dyn Fused> {
        None
    }

    /// A buffer with unspecified contents.
    fn allocate(&self, bytes: usize) -> Result<Buffer>;

    /// A buffer of zeros, if that takes no kernel.
    fn zeroed(&self, _bytes: usize) -> Result<Option<Buffer>> {
        Ok(None)
    }

    /// Copies from the host.
    fn upload(&self, op: Checked<op::Upload<'_>>) -> Result<()>;

    /// Waits for all queued work, then copies to the host.
    fn read<'a>(&'a self, op: Checked<op::Read<'a>>) -> Pending<'a, ()>;

    /// Moves elements unchanged: transposes, pads, slices and fills.
    fn copy(&self, op: Checked<op::StridedCopy<'_>>) -> Result<()>;

    /// Several of those that fill one tensor. A GPU may take them in one launch.
    fn join(&self, op: Checked<op::Join<'_>>) -> Result<()> {
        op.one_by_one(self)
    }

    /// Converts between floating-point types.
    fn cast(&self, op: Checked<op::Cast<'_>>) -> Result<()>;

    /// Finds each block's largest magnitude.
    fn amax(&self, op: Checked<op::Amax<'_>>) -> Result<()>;

    /// Derives stored scales.
    fn scales(&self, op: Checked<op::Scales<'_>>) -> Result<()>;

    /// Scales blocks and casts them to FP8.
    fn quantize(&self, op: Checked<op::Quantize<'_>>) -> Result<()>;

    /// Multiplies codes by their scales.
    fn dequantize(&self, op: Checked<op::Dequantize<'_>>) -> Result<()>;

    /// Multiplies matrices.
    fn gemm(&self, op: Checked<op::Gemm<'_>>) -> Result<()>;

    /// Runs one stage of the loss.
    fn cross_entropy(&self, op: Checked<op::CrossEntropy<'_>>) -> Result<()>;

    /// The first two stages. A backend with a cache may take them together, row by row.
    fn loss_totals(&self, op: Checked<op::LossTotals<'_>>) -> Result<()> {
        let op::LossTotals { labels, logits, mut range, sums } = op.into_inner();
        let first =
            op::CrossEntropy { labels, stage: LossStage::Range(logits), out: range.reborrow() };
        self.cross_entropy(first.checked(self.id())?)?;
        let stage = LossStage::Sums(logits, range.as_input());
        self.cross_entropy(op::CrossEntropy { labels, stage, out: sums }.checked(self.id())?)
    }

    /// Sums attention's weighted values, without storing its scores.
    fn attend(&self, op: Checked<op::Attend<'_>>) -> Result<()>;

    /// Sums the gradients of attention.
    fn attend_back(&self, op: Checked<op::AttendBack<'_>>) -> Result<()>;

    /// Stores a formula of each position: arithmetic, activations, norms, dropout and the optimizer.
    fn map(&self, op: Checked<op::Map<'_>>) -> Result<()>;

    /// Combines such a formula along rows or columns.
    fn fold(&self, op: Checked<op::Fold<'_>>) -> Result<()>;

    /// Several of those over the same rows. A backend with a cache may take them together, row by row.
    fn passes(&self, op: Checked<op::Passes<'_>>) -> Result<()> {
        op.one_by_one(self)
    }

    /// Reads the elements that indices name.
    fn gather(&self, op: Checked<op::Gather<'_>>) -> Result<()>;

    /// Writes or adds to them.
    fn scatter(&self, op: Checked<op::Scatter<'_>>) -> Result<()>;

    /// Runs one pass of a tensor's statistics.
    fn statistics(&self, op: Checked<op::Statistics<'_>>) -> Result<()>;
}

/// Ops that the engine can also compose of those of [`Backend`], with the same bits. Each gives whether it has
/// queued the work, and writes nothing if it has not.
pub trait Fused {
    /// Quantizes a layer's input, weight or gradient in one pass.
    fn quantize_copies(&self, op: Checked<op::QuantizeCopies<'_>>) -> Result<bool>;

    /// Updates the histories of delayed scaling.
    fn rescale(&self, op: Checked<op::Rescale<'_>>) -> Result<bool>;

    /// Steps parameters.
    fn adam(&self, op: Checked<op::Adam<'_>>) -> Result<bool>;
}
