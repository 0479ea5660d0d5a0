//! Finds the adapters of this machine.

use samebits_core::DeviceInfo;
use samebits_shaders::OCTET;
use wgpu::{Backends, DeviceType, InstanceDescriptor, InstanceFlags};

/// More than any GPU has. Some drivers grant whatever they are asked for, and fail only when it is used.
const MAX_TENSOR_BYTES: u64 = 1 << 40;

/// A GPU, or software that stands in for one.
#[derive(Debug, Clone)]
pub struct Adapter {
    pub(super) inner: wgpu::Adapter,
    info: DeviceInfo,
}

impl Adapter {
    /// What it is.
    pub fn info(&self) -> &DeviceInfo {
        &self.info
    }

    /// With another name in its description. A browser tells scripts more than wgpu passes on.
    #[must_use]
    pub fn named(mut self, name: &str) -> Self {
        self.info.description = description(name, &self.inner.get_info());
        self
    }
}

/// Every adapter that can run compute shaders, GPUs first. `wgpu:N` names the Nth.
pub async fn adapters() -> Vec<Adapter> {
    #[cfg(target_os = "linux")]
    hush_wayland();
    // OpenGL only shows the same devices again, so it is the last resort.
    let choices =
        Backends::from_env().map_or(vec![Backends::PRIMARY, Backends::GL], |only| vec![only]);
    for backends in choices {
        let found = adapters_of(backends).await;
        if !found.is_empty() {
            return found;
        }
    }
    Vec::new()
}

/// Mesa looks for a display even for compute work, and without a desktop session libwayland then prints
/// an error. A variable would stop the search, but a library cannot safely set one.
#[cfg(target_os = "linux")]
fn hush_wayland() {
    use std::ffi::{c_char, c_void};

    type Handler = extern "C" fn(format: *const c_char, arguments: *mut c_void);
    extern "C" fn say_nothing(_: *const c_char, _: *mut c_void) {}

    let session = std::env::var_os("XDG_RUNTIME_DIR").unwrap_or_default();
    if std::path::Path::new(&session).is_absolute() {
        return;
    }
    // SAFETY: the library runs no code as it loads, and the function has this type in its stable ABI.
    unsafe {
        let Ok(library) = libloading::Library::new("libwayland-client.so.0") else { return };
        if let Ok(set) = library.get::<unsafe extern "C" fn(Handler)>("wl_log_set_handler_client") {
            set(say_nothing);
        }
        // Unloading it would forget the handler.
        std::mem::forget(library);
    }
}

async fn adapters_of(backends: Backends) -> Vec<Adapter> {
    let mut descriptor = InstanceDescriptor::new_without_display_handle_from_env();
    descriptor.backends = backends;
    // Only our own kernels write indirect arguments, and checking them costs a pass each.
    descriptor.flags = InstanceFlags::empty().with_env();
    let mut found = wgpu::Instance::new(descriptor).enumerate_adapters(backends).await;
    found.retain(|adapter| {
        adapter.get_downlevel_capabilities().flags.contains(
            wgpu::DownlevelFlags::COMPUTE_SHADERS | wgpu::DownlevelFlags::INDIRECT_EXECUTION,
        )
    });
    found.sort_by_key(|adapter| match adapter.get_info().device_type {
        DeviceType::DiscreteGpu => 0,
        DeviceType::IntegratedGpu => 1,
        DeviceType::VirtualGpu | DeviceType::Other => 2,
        DeviceType::Cpu => 3,
    });
    found.into_iter().enumerate().map(describe).collect()
}

fn description(name: &str, adapter: &wgpu::AdapterInfo) -> String {
    let software = if adapter.device_type == DeviceType::Cpu { ", software adapter" } else { "" };
    format!("{name}, {}{software}", adapter.backend)
}

pub(super) fn describe((index, inner): (usize, wgpu::Adapter)) -> Adapter {
    let adapter = inner.get_info();
    let mut info = DeviceInfo::new(
        if index == 0 { "wgpu".into() } else { format!("wgpu:{index}") },
        description(&adapter.name, &adapter),
    );
    info.software_adapter = adapter.device_type == DeviceType::Cpu;
    info.max_tensor_bytes = Some(MAX_TENSOR_BYTES);
    info.vector_bytes = Some(OCTET * size_of::<f32>());
    Adapter { inner, info }
}
