//! What a build without the `cuda` feature answers.

use samebits_core::{DeviceInfo, Error, Result};

use super::Device;

pub(super) fn cards() -> Result<Vec<DeviceInfo>> {
    Ok(Vec::new())
}

pub(super) fn open(_index: usize) -> Result<Device> {
    Err(Error::Unavailable(
        "this build has no CUDA backend; build samebits with its `cuda` feature".into(),
    ))
}
