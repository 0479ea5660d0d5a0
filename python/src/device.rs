//! Devices, each opened once.

use std::sync::Mutex;

use dlpark::python::from_dlpack;
use pyo3::prelude::*;
use samebits::{Error, Result};
use samebits_backends::cuda::{Cuda, cards};
use samebits_core::host::lock;

use crate::import;
use crate::run::run;
use crate::tensor::{Tensor, dtype_named};

/// Whether its buffers are the host's memory.
pub fn is_host(device: &samebits::Device) -> bool {
    matches!(&*device.info().name, "cpu" | "reference")
}

pub fn open(name: &str) -> Result<samebits::Device> {
    open_once(name, || samebits::Device::open(name))
}

/// Other names of a device that is open, such as `auto`, give the same one.
fn open_once(
    name: &str,
    open: impl FnOnce() -> Result<samebits::Device>,
) -> Result<samebits::Device> {
    static OPENED: Mutex<Vec<(String, samebits::Device, u32)>> = Mutex::new(Vec::new());
    let mut opened = lock(&OPENED);
    let find = |opened: &[(String, samebits::Device, u32)], name: &str| {
        opened
            .iter()
            .find(|(alias, device, _)| alias == name || device.info().name == name)
            .map(|(_, device, process)| (device.clone(), *process))
    };
    let (device, process) = match find(&opened, name) {
        Some(known) => known,
        None => {
            let new = open()?;
            let (device, process) =
                find(&opened, &new.info().name).unwrap_or((new, std::process::id()));
            opened.push((name.into(), device.clone(), process));
            (device, process)
        }
    };
    if process != std::process::id() && !is_host(&device) {
        return Err(Error::Unavailable(format!(
            "{name} was opened before this process was forked; start it with spawn"
        )));
    }
    Ok(device)
}

#[pyfunction]
pub fn device_names(py: Python<'_>) -> PyResult<Vec<String>> {
    run(py, || Ok(samebits::Device::names()))
}

/// Fails if `name` is no backend of this machine. It opens no card: which one a call needs is not
/// known before its input is.
#[pyfunction]
pub fn ensure_available(py: Python<'_>, name: &str) -> PyResult<()> {
    run(py, || {
        let number = if name == "cuda" { Some("0") } else { name.strip_prefix("cuda:") };
        let card =
            number.and_then(|number| cards().ok()?.get(number.parse::<usize>().ok()?).cloned());
        match card {
            Some(card) => Cuda::ensure_supports(&card),
            None if name == "auto" => Ok(()),
            None => open(name).map(drop),
        }
    })
}

#[pyclass(frozen)]
pub struct Device(pub samebits::Device);

#[pymethods]
impl Device {
    #[new]
    fn new(py: Python<'_>, name: &str) -> PyResult<Self> {
        run(py, || open(name).map(Self))
    }

    /// `auto`, which tries this CUDA card before the others.
    #[staticmethod]
    fn auto(py: Python<'_>, first_card: usize) -> PyResult<Self> {
        let name = format!("auto for cuda:{first_card}");
        run(py, || open_once(&name, || samebits::Device::auto(first_card)).map(Self))
    }

    #[getter]
    fn name(&self) -> &str {
        &self.0.info().name
    }

    #[getter]
    fn stream(&self) -> Option<usize> {
        self.0.backend_as::<Cuda>().map(Cuda::stream)
    }

    /// The array in a DLPack capsule, on this device. `dtype` gives its bits another type.
    fn take(
        &self,
        py: Python<'_>,
        capsule: &Bound<'_, PyAny>,
        dtype: Option<&str>,
    ) -> PyResult<Tensor> {
        let lent = from_dlpack(capsule.as_borrowed(), None, None)?;
        run(py, || import::tensor(lent, dtype.map(dtype_named).transpose()?, &self.0).map(Tensor))
    }
}
