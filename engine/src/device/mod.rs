//! Choosing and opening a backend.

#[cfg_attr(not(feature = "cuda"), path = "without_cuda.rs")]
mod cuda;
#[cfg_attr(not(feature = "wgpu"), path = "without_wgpu.rs")]
mod wgpu;

use std::fmt;
use std::sync::{Arc, Mutex};

use samebits_backends::cpu::{Cpu, SimdLevel};
use samebits_core::op::{Checked, Op};
use samebits_core::{Backend, DType, DeviceInfo, Error, Reference, Result};

/// Where tensors live and ops run. Clones are handles to the same device.
///
/// Ops are queued, and only reading waits. A bad label or scale that a kernel meets is the error of
/// the next read on its device.
#[derive(Clone)]
pub struct Device {
    backend: Arc<dyn Backend>,
    /// The bytes on each side of a tensor, which each read checks. Only conformance has any.
    pub(crate) guard_bytes: usize,
    /// An error that printing has met. No read waits for it, since a fork may have left it locked.
    postponed: Arc<Mutex<Option<Error>>>,
}

impl Device {
    /// Opens `reference`, `cpu`, `wgpu`, `wgpu:N`, `cuda`, `cuda:N` or `auto`. A missing backend is an
    /// error, never a fallback. `auto` is the first GPU that opens and passes its trials, by CUDA before
    /// wgpu, or else `cpu`.
    pub fn open(name: &str) -> Result<Self> {
        let (family, index) = match name.split_once(':') {
            Some((family, index)) => (family, index.parse::<usize>().map(Some)),
            None => (name, Ok(None)),
        };
        match (family, index) {
            ("reference", Ok(None)) => Ok(Self::from_backend(Reference::default())),
            ("cpu", Ok(None)) => Cpu::new(SimdLevel::from_env()?).map(Self::from_backend),
            ("wgpu", Ok(index)) => wgpu::open(index.unwrap_or(0)),
            ("cuda", Ok(index)) => cuda::open(index.unwrap_or(0)),
            ("auto", Ok(None)) => auto(0),
            _ => Err(Error::Option(format!(
                "backend is {name:?}; expected auto, reference, cpu, wgpu, wgpu:N, cuda or cuda:N"
            ))),
        }
    }

    /// Opens the backend that `SAMEBITS_BACKEND` names, or else `auto`.
    pub fn from_env() -> Result<Self> {
        let name = std::env::var_os("SAMEBITS_BACKEND").filter(|name| !name.is_empty());
        Self::open(&name.map_or("auto".into(), |name| name.to_string_lossy().into_owned()))
    }

    /// The names of all devices that this machine has.
    pub fn names() -> Vec<String> {
        let cards = cuda::cards().unwrap_or_default();
        let gpus = wgpu::adapters().into_iter().chain(cards).map(|gpu| gpu.name);
        ["reference".into(), "cpu".into()].into_iter().chain(gpus).collect()
    }

    /// What it is.
    pub fn info(&self) -> &DeviceInfo {
        self.backend.info()
    }

    /// What has passed between it and the host so far.
    pub fn traffic(&self) -> crate::Traffic {
        self.backend.traffic()
    }

    /// Waits for all queued ops, and returns the first error that a kernel has met.
    pub fn synchronize(&self) -> Result<()> {
        pollster::block_on(self.read_nothing())
    }

    /// Leaves an error that cannot be returned for the next read.
    pub(crate) fn postpone(&self, error: Error) {
        samebits_core::host::lock(&self.postponed).get_or_insert(error);
    }

    pub(crate) fn postponed(&self) -> Result<()> {
        self.postponed.try_lock().ok().and_then(|mut error| error.take()).map_or(Ok(()), Err)
    }

    pub(crate) fn check<T: Op>(&self, op: T) -> Result<Checked<T>> {
        op.checked(self.backend.id())
    }
}

/// Opens `auto`, which tries this CUDA card before the others.
pub fn auto(first_card: usize) -> Result<Device> {
    let skip = |name: &str, error| {
        match error {
            Error::Unavailable(why) => log::warn!("skipping {name}: {why}"),
            Error::Device(_) | Error::DeviceLost(_) => log::warn!("skipping {name}: {error}"),
            _ => return Err(error),
        }
        Ok(())
    };
    let mut cards = cuda::cards().or_else(|error| skip("cuda", error).map(|()| Vec::new()))?;
    if let Some(up_to_it) = cards.get_mut(..=first_card) {
        up_to_it.rotate_right(1);
    }
    // Adapters are listed only if no card opens, since that loads every graphics driver.
    let adapters = std::iter::once_with(wgpu::adapters).flatten();
    let adapters = adapters.filter(|adapter| !adapter.software_adapter);
    for gpu in cards.into_iter().chain(adapters) {
        let vet = |device: Device| pollster::block_on(device.backend.vet()).map(|()| device);
        match Device::open(&gpu.name).and_then(vet) {
            Ok(device) => return Ok(device),
            Err(error) => skip(&gpu.name, error)?,
        }
    }
    Device::open("cpu")
}

/// Whether this is `cuda` or `wgpu`, and the machine has no such GPU, not even one that fails.
pub fn is_absent(name: &str) -> bool {
    match name {
        "cuda" => cuda::cards().is_ok_and(|cards| cards.is_empty()),
        "wgpu" => wgpu::adapters().is_empty(),
        _ => false,
    }
}

/// What the crates of samebits may do with a device, and its users may not.
pub trait Internals {
    /// A device that runs on `backend`.
    fn from_backend(backend: impl Backend + 'static) -> Self;

    /// A handle whose tensors lie between so many guard bytes, which each read checks.
    #[must_use]
    fn guarded(&self, bytes: usize) -> Self;

    /// What runs its kernels.
    fn backend(&self) -> &dyn Backend;

    /// The same, if it is a `B`.
    fn backend_as<B: Backend>(&self) -> Option<&B> {
        (self.backend() as &dyn std::any::Any).downcast_ref()
    }

    /// The GPU kernels that have several forms, with the one that runs here.
    fn kernel_forms(&self) -> Result<Vec<(String, String)>> {
        pollster::block_on(self.backend().kernel_forms())
    }

    /// [`Device::synchronize`] without blocking, which a browser forbids.
    fn read_nothing(&self) -> impl Future<Output = Result<()>>;
}

impl Internals for Device {
    fn from_backend(backend: impl Backend + 'static) -> Self {
        Self { backend: Arc::new(backend), guard_bytes: 0, postponed: Arc::default() }
    }

    fn guarded(&self, bytes: usize) -> Self {
        Self { guard_bytes: bytes, ..self.clone() }
    }

    fn backend(&self) -> &dyn Backend {
        &*self.backend
    }

    async fn read_nothing(&self) -> Result<()> {
        self.empty(DType::U8, &[0])?.read_as::<u8>().await.map(drop)
    }
}

impl fmt::Debug for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} ({})", self.info().name, self.info().description)
    }
}
