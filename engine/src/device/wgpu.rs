//! Lists and opens wgpu adapters.

use pollster::block_on;
use samebits_backends::webgpu::{self, Options, WebGpu};
use samebits_core::{DeviceInfo, Error, Result};

use super::{Device, Internals};

const NO_ADAPTER: &str = "wgpu found no adapter; install your GPU's Vulkan driver, or a software one \
    (Debian: mesa-vulkan-drivers), and check WGPU_BACKEND if it is set";

pub(super) fn adapters() -> Vec<DeviceInfo> {
    block_on(webgpu::adapters()).iter().map(|adapter| adapter.info().clone()).collect()
}

pub(super) fn open(index: usize) -> Result<Device> {
    let (options, adapters) = (Options::from_env()?, block_on(webgpu::adapters()));
    let adapter = adapters.get(index).ok_or_else(|| {
        Error::Unavailable(match adapters.len() {
            0 => NO_ADAPTER.into(),
            count => format!("wgpu:{index}; the last adapter is wgpu:{}", count - 1),
        })
    })?;
    block_on(WebGpu::open(adapter, options)).map(Device::from_backend)
}
