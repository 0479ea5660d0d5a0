//! The cards on which PyTorch has tensors. There our work goes to its current stream, in its memory.

use std::cell::Cell;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};

use pyo3::intern;
use pyo3::prelude::*;
use samebits_backends::cuda::{Allocator, Caller, Owner};
use samebits_backends::fork::PerProcess;
use samebits_core::host::lock;
use samebits_engine::Error;

#[derive(Clone)]
struct Followed {
    card: i32,
    stream: Arc<Py<PyAny>>,
    allocator: Allocator,
}

static FOLLOWED: PerProcess<Mutex<Vec<Followed>>> = PerProcess::unused();
/// Until then, a call need not ask which process it is in.
static HAS_FOLLOWED: AtomicBool = AtomicBool::new(false);

thread_local! {
    static RAISED: Cell<Option<PyErr>> = const { Cell::new(None) };
}

/// What the allocator has raised in this thread's call: PyTorch's own error, or a Ctrl-C.
pub fn raised() -> PyResult<()> {
    RAISED.take().map_or(Ok(()), Err)
}

/// `stream()` gives the handle of this thread's stream on the card, which is never destroyed.
/// `storage(bytes)` gives memory for that stream, which has a `data_ptr()`.
#[pyfunction]
pub fn follow(card: i32, stream: Py<PyAny>, storage: Py<PyAny>) {
    let allocator = Arc::new(move |bytes: usize| {
        let allocate = |py: Python<'_>| -> PyResult<(u64, Owner)> {
            let storage = storage.call1(py, (bytes,))?;
            Ok((storage.call_method0(py, intern!(py, "data_ptr"))?.extract(py)?, Box::new(storage)))
        };
        Python::attach(|py| {
            allocate(py).map_err(|error| {
                let text = error.to_string();
                RAISED.set(Some(error));
                Error::OutOfMemory(text)
            })
        })
    });
    let mut followed = lock(FOLLOWED.get());
    followed.push(Followed { card, stream: Arc::new(stream), allocator });
    HAS_FOLLOWED.store(true, Ordering::Relaxed);
}

/// For one call, if there are any.
pub fn callers(py: Python<'_>) -> PyResult<Option<Vec<Caller>>> {
    if !HAS_FOLLOWED.load(Ordering::Relaxed) {
        return Ok(None);
    }
    let followed = lock(FOLLOWED.get()).clone();
    let each = followed.into_iter().map(|Followed { card, stream, allocator }| {
        // SAFETY: `follow` asks just this of its two functions.
        Ok(unsafe { Caller::new(card, stream.call0(py)?.extract(py)?, allocator) })
    });
    each.collect::<PyResult<_>>().map(Some)
}
