//! The `cuda` backend: native kernels, compiled at run time by NVRTC and driven through cudarc.

mod admission;
mod attention;
mod cast;
mod compiler;
mod context;
mod copy;
mod cublaslt;
mod driver;
mod fused;
mod gemm;
mod indexed;
mod launch;
mod library;
mod loss;
mod map;
mod probes;
mod scaling;
mod scratch;
mod sharing;
mod statistics;
mod status;

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use samebits_core::host::lock;
use samebits_core::op::{self, Checked};
use samebits_core::{
    Backend, Buffer, DeviceId, DeviceInfo, Fused, Input, Output, Pending, Result, Traffic, ensure,
};
use samebits_cuda::Address;
pub use samebits_cuda::{Target, Variant};

use self::admission::Admission;
pub use self::compiler::{Compiler, Image};
pub use self::context::{Allocator, Caller, Owner, on_behalf_of};
use self::context::{Context, Memory};
pub use self::cublaslt::CublasLt;
pub use self::driver::{Card, cards, is_absent};
use self::gemm::TensorCores;
use self::launch::Modules;
pub use self::library::set_python_path;
use self::status::Status;

const CACHE_VARIABLE: &str = "SAMEBITS_CUDA_CACHE";

/// How to run the kernels. No bit depends on any of it.
#[derive(Debug, Clone, Copy, Default)]
#[non_exhaustive]
pub struct Options {
    /// Never use the tensor cores.
    pub emulating_only: bool,
    /// Never run `wgmma` in clusters, nor store its results through the copy engine.
    pub plain_wgmma: bool,
    /// Whether `wgmma` takes its wide tile wherever it has one; by default, where that is faster.
    pub wide_tiles: Option<bool>,
    /// A limit on the scratch of a split K below the default, so that small products reach it too.
    pub split_bytes: Option<usize>,
    /// Upload as in a graph.
    uploads_by_kernel: bool,
}

impl Options {
    /// What `SAMEBITS_CUDA_GEMM` asks for.
    pub fn from_env() -> Result<Self> {
        let value = std::env::var_os("SAMEBITS_CUDA_GEMM").unwrap_or_default();
        ensure!(
            ["", "native", "plain", "emulating"].iter().any(|known| value == *known),
            Option,
            "SAMEBITS_CUDA_GEMM is {value:?}; expected native, plain or emulating"
        );
        let (emulating_only, plain_wgmma) = (value == "emulating", value == "plain");
        Ok(Self { emulating_only, plain_wgmma, ..Self::default() })
    }
}

/// The `cuda` backend.
pub struct Cuda {
    id: DeviceId,
    card: Card,
    options: Options,
    context: Arc<Context>,
    modules: Arc<Modules>,
    status: Status,
    /// The f32 1, which stands in for a missing scale, gradient or divisor.
    one: Memory,
    /// By stream.
    counters: Mutex<HashMap<usize, Memory>>,
    admission: Admission,
    tensor_cores: TensorCores,
}

impl Cuda {
    /// Opens a card. Its kernels are compiled and tried when they are first used.
    pub fn open(card: &Card, options: Options) -> Result<Self> {
        let compiler = Compiler::for_card(card)?;
        let context = Context::open(card)?;
        let modules = Arc::new(Modules::new(Arc::clone(&context), compiler, card.target));
        let admission = Admission::by_trial(card.identity()?);
        // What it starts with is for all streams.
        on_behalf_of(Vec::new(), || {
            let cuda = Self::on(card, options, &context, modules, admission)?;
            context.synchronize().map(|()| cuda)
        })
    }

    fn on(
        card: &Card,
        options: Options,
        context: &Arc<Context>,
        modules: Arc<Modules>,
        admission: Admission,
    ) -> Result<Self> {
        let one = context.allocate(size_of::<f32>())?;
        context.upload(one.address, &1f32.to_le_bytes())?;
        Ok(Self {
            id: DeviceId::unique(),
            card: card.clone(),
            options,
            context: Arc::clone(context),
            modules,
            status: Status::new(context)?,
            one,
            counters: Mutex::default(),
            admission,
            tensor_cores: TensorCores::default(),
        })
    }

    /// Fails as [`Cuda::open`] would for want of a compiler. It makes no context, which would take
    /// hundreds of megabytes on the card.
    pub fn ensure_supports(card: &Card) -> Result<()> {
        Compiler::for_card(card).map(drop)
    }

    /// The card's compute capability.
    pub fn target(&self) -> Target {
        self.card.target
    }

    /// Compiles every kernel now, on all cores.
    pub fn compile_all(&self) {
        self.modules.load_all(&samebits_cuda::kernels::all(self.card.target));
    }

    /// How often each kernel has been launched, other than in a trial.
    pub fn launches(&self) -> Vec<(Variant, u64)> {
        self.admission.launches()
    }
}

fn address(input: Input<'_>) -> Result<Address> {
    Ok(input.buffer.storage::<Memory>()?.for_use()? + input.byte_range().start)
}

fn out_address(output: &Output<'_>) -> Result<Address> {
    address(output.as_input())
}

impl Backend for Cuda {
    fn id(&self) -> DeviceId {
        self.id
    }

    fn info(&self) -> &DeviceInfo {
        self.card.info()
    }

    fn kernel_forms(&self) -> Pending<'_, Vec<(String, String)>> {
        Box::pin(async {
            let casts = if self.card.target.converts_fp8() { "hardware" } else { "integer" };
            let casts = ("E4M3 and E5M2 conversions".into(), casts.into());
            Ok([casts].into_iter().chain(self.gemm_forms()?).collect())
        })
    }

    fn vet(&self) -> Pending<'_, ()> {
        Box::pin(async { self.try_main_kernels() })
    }

    fn traffic(&self) -> Traffic {
        let mut traffic = *lock(&self.context.traffic);
        traffic.launches = self.launches().iter().map(|(_, count)| count).sum();
        traffic
    }

    fn fused(&self) -> Option<&dyn Fused> {
        Some(self)
    }

    fn allocate(&self, bytes: usize) -> Result<Buffer> {
        Ok(Buffer::new(self.id, bytes, self.context.allocate(bytes)?))
    }

    fn zeroed(&self, bytes: usize) -> Result<Option<Buffer>> {
        let memory = self.context.allocate(bytes)?;
        self.context.clear(memory.address, bytes)?;
        Ok(Some(Buffer::new(self.id, bytes, memory)))
    }

    fn upload(&self, op: Checked<op::Upload<'_>>) -> Result<()> {
        let op = op.into_inner();
        self.send(out_address(&op.out)?, op.bytes)
    }

    fn read<'a>(&'a self, op: Checked<op::Read<'a>>) -> Pending<'a, ()> {
        let op = op.into_inner();
        Box::pin(async move {
            self.context.download(address(op.source)?, op.bytes)?;
            self.status.take_fault()
        })
    }

    fn copy(&self, op: Checked<op::StridedCopy<'_>>) -> Result<()> {
        self.launch_copy(&op.into_inner())
    }

    fn cast(&self, op: Checked<op::Cast<'_>>) -> Result<()> {
        self.launch_cast(&op.into_inner())
    }

    fn amax(&self, op: Checked<op::Amax<'_>>) -> Result<()> {
        let op = op.into_inner();
        self.launch_amax(op.x, op.start, &op.tiling, out_address(&op.out)?)
    }

    fn scales(&self, op: Checked<op::Scales<'_>>) -> Result<()> {
        self.launch_scales(&op.into_inner())
    }

    fn quantize(&self, op: Checked<op::Quantize<'_>>) -> Result<()> {
        self.launch_quantize(&op.into_inner())
    }

    fn dequantize(&self, op: Checked<op::Dequantize<'_>>) -> Result<()> {
        self.launch_dequantize(&op.into_inner())
    }

    fn gemm(&self, op: Checked<op::Gemm<'_>>) -> Result<()> {
        self.launch_gemm(&op.into_inner())
    }

    fn cross_entropy(&self, op: Checked<op::CrossEntropy<'_>>) -> Result<()> {
        self.launch_loss(&op.into_inner())
    }

    fn attend(&self, op: Checked<op::Attend<'_>>) -> Result<()> {
        self.launch_attend(&op.into_inner())
    }

    fn attend_back(&self, op: Checked<op::AttendBack<'_>>) -> Result<()> {
        self.launch_attend_back(&op.into_inner())
    }

    fn map(&self, op: Checked<op::Map<'_>>) -> Result<()> {
        self.launch_map(&op.into_inner())
    }

    fn fold(&self, op: Checked<op::Fold<'_>>) -> Result<()> {
        self.launch_fold(&op.into_inner())
    }

    fn passes(&self, op: Checked<op::Passes<'_>>) -> Result<()> {
        if self.launch_passes(op.get())? { Ok(()) } else { op.one_by_one(self) }
    }

    fn gather(&self, op: Checked<op::Gather<'_>>) -> Result<()> {
        self.launch_gather(&op.into_inner())
    }

    fn scatter(&self, op: Checked<op::Scatter<'_>>) -> Result<()> {
        self.launch_scatter(&op.into_inner())
    }

    fn statistics(&self, op: Checked<op::Statistics<'_>>) -> Result<()> {
        self.launch_statistics(&op.into_inner())
    }
}
