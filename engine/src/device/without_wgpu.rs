//! What a build without the `wgpu` feature answers.

use samebits_core::{DeviceInfo, Error, Result};

use super::Device;

pub(super) fn adapters() -> Vec<DeviceInfo> {
    Vec::new()
}

pub(super) fn open(_index: usize) -> Result<Device> {
    Err(Error::Unavailable(
        "this build has no wgpu backend; build samebits with its `wgpu` feature".into(),
    ))
}
