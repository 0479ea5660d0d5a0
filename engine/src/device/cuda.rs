//! Lists and opens CUDA cards.

use samebits_backends::cuda::{self, Cuda, Options};
use samebits_core::{DeviceInfo, Error, Result};

use super::{Device, Internals};

/// It fails if a driver is there and does not work.
pub(super) fn cards() -> Result<Vec<DeviceInfo>> {
    if cuda::is_absent() {
        return Ok(Vec::new());
    }
    Ok(cuda::cards()?.iter().map(|card| card.info().clone()).collect())
}

pub(super) fn open(index: usize) -> Result<Device> {
    let (options, cards) = (Options::from_env()?, cuda::cards()?);
    let card = cards.get(index).ok_or_else(|| {
        Error::Unavailable(format!("cuda:{index}; the last CUDA card is cuda:{}", cards.len() - 1))
    })?;
    Cuda::open(card, options).map(Device::from_backend)
}
