//! Lists and opens wgpu adapters, and shares a device with the caller.

use pollster::block_on;
use samebits_backends::webgpu::{self, Options, WebGpu, wgpu};
use samebits_core::{DType, DeviceInfo, Error, Result};

use super::{Device, Internals};
use crate::Tensor;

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

impl Device {
    /// Runs on a wgpu device of yours, which needs WebGPU's default limits. Its handlers for errors stay
    /// as they are, and get none of ours. This is not for browsers, where a call may not block.
    #[cfg(not(target_family = "wasm"))]
    pub fn from_wgpu(
        adapter: &wgpu::Adapter,
        device: &wgpu::Device,
        queue: &wgpu::Queue,
    ) -> Result<Self> {
        WebGpu::borrowing(adapter, device, queue, Options::from_env()?).map(Self::from_backend)
    }

    /// Copies row-major elements from byte `offset` of a buffer with `COPY_SRC`, on the GPU. The copy
    /// comes after all that you have submitted, and before all that you submit later.
    pub fn tensor_from_wgpu(
        &self,
        buffer: &wgpu::Buffer,
        offset: u64,
        dtype: DType,
        shape: &[usize],
    ) -> Result<Tensor> {
        let gpu = self.webgpu()?;
        let mut own = self.backend().allocate(crate::tensor::byte_size(dtype, shape)?)?;
        gpu.import(buffer, offset, &mut own)?;
        Ok(self.wrap(own, 0, dtype, shape))
    }

    fn webgpu(&self) -> Result<&WebGpu> {
        let other = || Error::WrongDevice(format!("{} has no wgpu buffers", self.info().name));
        self.backend_as().ok_or_else(other)
    }
}

impl Tensor {
    /// Submits its pending work, and then a copy of its elements to byte `offset` of a buffer with
    /// `COPY_DST`. It does not wait, so only [`Device::synchronize`] tells of a fault in that work.
    pub fn copy_to_wgpu(&self, buffer: &wgpu::Buffer, offset: u64) -> Result<()> {
        self.device().webgpu()?.export(self.input()?, buffer, offset)
    }
}
