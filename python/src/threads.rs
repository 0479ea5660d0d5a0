//! Finds the OpenMP runtime that PyTorch has loaded.

use pyo3::prelude::*;
use samebits_backends::threads::openmp;

/// Lets `cpu` work on its threads, if there is one.
#[pyfunction]
pub fn share_threads() {
    #[cfg(unix)]
    entries().into_iter().for_each(openmp::share);
}

#[pyfunction]
pub fn keep_threads(count: usize) {
    openmp::keep(count);
}

#[pyfunction]
pub fn dismiss_threads() {
    openmp::dismiss();
}

#[cfg(unix)]
fn entries() -> Option<openmp::Entries> {
    let process = libloading::os::unix::Library::this();
    // SAFETY: OpenMP's ABI gives these names the types of the fields, and Python unloads no library.
    unsafe {
        Some(openmp::Entries {
            parallel: *process.get("GOMP_parallel").ok()?,
            max_threads: *process.get("omp_get_max_threads").ok()?,
            thread_number: *process.get("omp_get_thread_num").ok()?,
            pause: *process.get("omp_pause_resource_all").ok()?,
        })
    }
}
