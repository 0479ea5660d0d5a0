//! The threads of another library's OpenMP. They spin for a while after each of its ops, on the cores that
//! a pool of our own would need. Working on them costs no wake-up, and leaves no core contested.

use std::any::Any;
use std::cell::Cell;
use std::ffi::{c_int, c_uint, c_void};
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::Mutex;

use samebits_core::host::{lock, process_id};

use crate::float_mode;
use crate::fork::Published;

/// Entry points that the runtimes of GCC, LLVM and Intel all have.
#[derive(Clone, Copy)]
pub struct Entries {
    /// `GOMP_parallel`.
    pub parallel: unsafe extern "C" fn(extern "C" fn(*mut c_void), *mut c_void, c_uint, c_uint),
    /// `omp_get_max_threads`.
    pub max_threads: extern "C" fn() -> c_int,
    /// `omp_get_thread_num`.
    pub thread_number: extern "C" fn() -> c_int,
    /// `omp_pause_resource_all`.
    pub pause: extern "C" fn(c_int) -> c_int,
}

pub(super) struct OpenMp {
    entries: Entries,
    /// A forked child would wait for ever for its parent's threads.
    process: u32,
    /// What `RAYON_NUM_THREADS` asks for.
    wanted: Option<usize>,
}

static SHARED: Published<OpenMp> = Published::empty();

thread_local! {
    /// The size of this thread's team while the other library is held to one thread, or else 0.
    static KEPT: Cell<usize> = const { Cell::new(0) };
    static HAS_TEAM: Cell<bool> = const { Cell::new(false) };
}

/// Makes this thread's team so large, whatever the runtime has been told. 0 ends that.
pub fn keep(size: usize) {
    KEPT.set(size);
}

/// Before a fork: ends the team that we may have started for this thread. A child would wait for it for ever,
/// also in the other library's ops. The next op starts a new one.
pub fn dismiss() {
    const SOFTLY: c_int = 1;
    if let Some(runtime) = SHARED.get().filter(|_| HAS_TEAM.take()) {
        (runtime.entries.pause)(SOFTLY);
    }
}

/// From now on, `cpu` works on this runtime's threads wherever it has more than one.
pub fn share(entries: Entries) {
    let wanted = std::env::var("RAYON_NUM_THREADS").ok().and_then(|count| count.parse().ok());
    let wanted = wanted.filter(|&count| count > 0);
    SHARED.replace(SHARED.get(), OpenMp { entries, process: process_id(), wanted });
}

struct Region<'a> {
    entries: Entries,
    member: &'a (dyn Fn(usize) + Sync),
    panic: Mutex<Option<Box<dyn Any + Send>>>,
}

extern "C" fn enter(region: *mut c_void) {
    // SAFETY: `run` passes its region, and keeps that until all threads have returned from here.
    let region = unsafe { &*region.cast::<Region<'_>>() };
    let work = || (region.member)((region.entries.thread_number)() as usize);
    if let Err(panic) = catch_unwind(AssertUnwindSafe(|| float_mode::with_default(work))) {
        *lock(&region.panic) = Some(panic);
    }
}

impl OpenMp {
    /// With the size of this thread's team. A team of another size would end or start threads each time.
    pub fn shared() -> Option<(&'static Self, usize)> {
        let runtime = SHARED.get().filter(|runtime| runtime.process == process_id())?;
        let size = match (runtime.entries.max_threads)() {
            ..=1 => KEPT.get(),
            size => size as usize,
        };
        (size > 1 && runtime.wanted.is_none_or(|wanted| wanted == size)).then_some((runtime, size))
    }

    /// Calls `member` on each thread of the team, with its number.
    pub fn run(&self, size: usize, member: &(dyn Fn(usize) + Sync)) {
        HAS_TEAM.set(true);
        let region = Region { entries: self.entries, member, panic: Mutex::default() };
        // SAFETY: `enter` takes a `Region`, which threads may share, and this returns after they all have.
        unsafe {
            (self.entries.parallel)(enter, (&raw const region).cast_mut().cast(), size as c_uint, 0)
        };
        if let Ok(Some(panic)) = region.panic.into_inner() {
            resume_unwind(panic);
        }
    }
}
