//! One wgpu device: its limits, its buffers, and its failures as errors.

use std::sync::{Arc, Mutex, OnceLock};

use samebits_core::host::{self, lock};
use samebits_core::{DeviceInfo, Error, Result, ensure};
use samebits_shaders::MAX_BINDINGS;
use samebits_shaders::TileShape;
use wgpu::{BufferUsages, ErrorFilter, Features};

use super::pipelines::Pipelines;
use super::plan::BINDING_ALIGNMENT;
use super::{Adapter, Options};

/// The smallest binding that holds a GEMM tile.
const SMALLEST_BINDING_BYTES: usize = 64 << 10;

pub(super) enum Wait {
    No,
    For(wgpu::SubmissionIndex),
    ForAll,
}

/// What wgpu has reported. Without a handler it would panic.
#[derive(Default)]
struct Failures {
    lost: OnceLock<String>,
    first: Mutex<Option<Error>>,
}

impl Failures {
    fn note(&self, device: &str, error: wgpu::Error) {
        lock(&self.first).get_or_insert(match error {
            wgpu::Error::OutOfMemory { .. } => Error::OutOfMemory(format!("{device} is full")),
            other => Error::Device(format!("{device}: {other}")),
        });
    }
}

/// A browser's compiler refuses subgroup operations in control flow that is not uniform.
fn wants_subgroups(options: Options) -> bool {
    !(options.without_subgroups || options.integer_only || cfg!(target_family = "wasm"))
}

pub(super) struct Context {
    pub device: wgpu::Device,
    pub queue: wgpu::Queue,
    pub binding_bytes: usize,
    /// The size of the pieces of a tensor that no one buffer holds.
    pub piece_bytes: usize,
    pub has_subgroups: bool,
    /// The GEMM tile shape that suits it.
    pub tiles: TileShape,
    pub pipelines: Pipelines,
    pub info: DeviceInfo,
    failures: Arc<Failures>,
    /// A device of the caller's has their handlers, so our errors are caught in scopes.
    has_our_handlers: bool,
    /// Held around calls into wgpu, so that a failure reaches the thread that caused it.
    calls: Mutex<()>,
}

impl Context {
    pub async fn open(adapter: &Adapter, options: Options) -> Result<Self> {
        let (info, offered) = (adapter.info(), adapter.inner.limits());
        let mut limits = wgpu::Limits::default().or_worse_values_from(&offered);
        // Kernels never bind more than the default, but the larger the buffers, the fewer tensors are in pieces.
        limits.max_buffer_size = offered.max_buffer_size;
        if let Some(bytes) = options.binding_bytes {
            let bytes = bytes.max(SMALLEST_BINDING_BYTES) as u64;
            limits.max_storage_buffer_binding_size =
                limits.max_storage_buffer_binding_size.min(bytes);
        }
        let mut required_features =
            adapter.inner.features() & (Features::SUBGROUP | Features::PIPELINE_CACHE);
        if !wants_subgroups(options) {
            required_features.remove(Features::SUBGROUP);
        }
        let descriptor = wgpu::DeviceDescriptor {
            required_features,
            required_limits: limits,
            ..Default::default()
        };
        let (device, queue) = adapter.inner.request_device(&descriptor).await.map_err(|error| {
            Error::Unavailable(format!("{} cannot be opened: {error}", info.description))
        })?;

        let context = Self { has_our_handlers: true, ..Self::on(adapter, device, queue, options)? };
        let (on_error, on_lost) = (Arc::clone(&context.failures), Arc::clone(&context.failures));
        let (device, name) = (&context.device, info.name.clone());
        device.on_uncaptured_error(Arc::new(move |error| on_error.note(&name, error)));
        device.set_device_lost_callback(move |reason, message| {
            on_lost
                .lost
                .get_or_init(|| if message.is_empty() { format!("{reason:?}") } else { message });
        });
        Ok(context)
    }

    /// On a device that is open already.
    pub fn on(
        adapter: &Adapter,
        device: wgpu::Device,
        queue: wgpu::Queue,
        options: Options,
    ) -> Result<Self> {
        let (info, limits) = (adapter.info().clone(), device.limits());
        let usual = wgpu::Limits::default().max_storage_buffer_binding_size;
        let binding_bytes = limits.max_storage_buffer_binding_size.min(usual) as usize;
        ensure!(
            limits.max_storage_buffers_per_shader_stage as usize >= MAX_BINDINGS
                && binding_bytes >= SMALLEST_BINDING_BYTES,
            Unavailable,
            "{} offers fewer storage bindings than WebGPU's default",
            info.description
        );
        let has_subgroups =
            wants_subgroups(options) && device.features().contains(Features::SUBGROUP);
        let largest =
            options.binding_bytes.map_or(limits.max_buffer_size, |_| binding_bytes as u64 * 3 / 2);
        let piece_bytes =
            usize::try_from(largest).unwrap_or(usize::MAX) / BINDING_ALIGNMENT * BINDING_ALIGNMENT;
        Ok(Self {
            device,
            queue,
            binding_bytes: binding_bytes.min(piece_bytes),
            piece_bytes,
            has_subgroups,
            tiles: match adapter.inner.get_info().vendor {
                _ if info.software_adapter => TileShape::Direct,
                // Others have at most 128 registers for an invocation, and the wide shape needs 192.
                AMD | NVIDIA => TileShape::Wide,
                _ => TileShape::Staged,
            },
            pipelines: Pipelines::of(&adapter.inner),
            info,
            failures: Arc::default(),
            has_our_handlers: false,
            calls: Mutex::default(),
        })
    }

    /// Calls into wgpu, and returns what it reported meanwhile.
    pub fn call<T>(&self, calls: impl FnOnce() -> T) -> Result<T> {
        let _exclusive = lock(&self.calls);
        let filters = [ErrorFilter::Validation, ErrorFilter::OutOfMemory, ErrorFilter::Internal];
        let scopes =
            (!self.has_our_handlers).then(|| filters.map(|it| self.device.push_error_scope(it)));
        let value = calls();
        for scope in scopes.into_iter().flatten().rev() {
            pollster::block_on(scope.pop())
                .into_iter()
                .for_each(|it| self.failures.note(&self.info.name, it));
        }
        let failure = lock(&self.failures.first).take();
        match self.failures.lost.get() {
            Some(reason) => Err(self.lost(reason)),
            None => failure.map_or(Ok(value), Err),
        }
    }

    pub fn lost(&self, reason: &str) -> Error {
        Error::DeviceLost(format!("{}: {reason}", self.info.name))
    }

    /// Frees what finished work held.
    pub fn poll(&self, wait: Wait) -> Result<()> {
        // A browser polls by itself, and cannot wait.
        if cfg!(target_family = "wasm") {
            return Ok(());
        }
        let kind = match wait {
            Wait::No => wgpu::PollType::Poll,
            Wait::For(index) => {
                wgpu::PollType::Wait { submission_index: Some(index), timeout: None }
            }
            Wait::ForAll => wgpu::PollType::wait_indefinitely(),
        };
        // wgpu panics here, rather than reporting, if the driver has lost the device.
        match std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| self.device.poll(kind))) {
            Ok(Ok(_)) => self.call(|| ()),
            Ok(Err(error)) => Err(Error::Device(format!("{}: {error}", self.info.name))),
            Err(_) => {
                Err(self.lost(self.failures.lost.get_or_init(|| "the driver gave up".into())))
            }
        }
    }

    pub fn ensure_room(&self, bytes: usize) -> Result<()> {
        let (name, limit) = (&self.info.name, self.info.max_tensor_bytes.unwrap_or(u64::MAX));
        ensure!(
            bytes as u64 <= limit,
            TooLarge,
            "a tensor of {bytes} bytes; the limit on {name} is {limit}"
        );
        if self.info.software_adapter { host::ensure_available(bytes) } else { Ok(()) }
    }

    pub fn create_buffer(&self, bytes: usize, usage: BufferUsages) -> Result<wgpu::Buffer> {
        let created = self.call(|| self.device.create_buffer(&buffer_descriptor(bytes, usage)));
        created.map_err(|error| match error {
            Error::OutOfMemory(_) => {
                Error::OutOfMemory(format!("{} cannot allocate {bytes} bytes", self.info.name))
            }
            other => other,
        })
    }
}

/// PCI's numbers for these vendors.
const AMD: u32 = 0x1002;
const NVIDIA: u32 = 0x10DE;

pub(super) const STORAGE: BufferUsages =
    BufferUsages::STORAGE.union(BufferUsages::COPY_SRC).union(BufferUsages::COPY_DST);

/// Buffers are whole words, and never empty.
pub(super) fn buffer_size(bytes: usize) -> u64 {
    (bytes.max(1) as u64).next_multiple_of(4)
}

fn buffer_descriptor(bytes: usize, usage: BufferUsages) -> wgpu::BufferDescriptor<'static> {
    let size = buffer_size(bytes);
    wgpu::BufferDescriptor { label: None, size, usage, mapped_at_creation: false }
}
