//! Threads of our own. They are rayon's global pool where that works. It can be started only once, and a
//! forked child lacks its threads, so after a failure or a fork they are a pool of our own.

use std::error::Error as _;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Mutex, OnceLock};

use rayon::{ThreadPool, ThreadPoolBuilder};
use samebits_core::host::lock;
use samebits_core::{Error, Result};

use crate::fork::PerProcess;

#[derive(Default)]
struct Threads {
    starting: Mutex<()>,
    /// `None` stands for the global pool.
    started: OnceLock<Option<ThreadPool>>,
}

/// Left to itself, rayon panics if it cannot start them.
fn start() -> Result<Option<ThreadPool>> {
    static HAS_TRIED_GLOBAL: AtomicBool = AtomicBool::new(false);
    let started = match HAS_TRIED_GLOBAL.swap(true, Ordering::Relaxed) {
        true => ThreadPoolBuilder::new().build().map(Some),
        false => ThreadPoolBuilder::new().build_global().map(|()| None),
    };
    // A refusal without a cause means that the global pool exists.
    started.or_else(|refusal| match refusal.source() {
        None => Ok(None),
        Some(cause) => Err(Error::Unavailable(format!(
            "cpu cannot start its threads: {cause}; set RAYON_NUM_THREADS lower"
        ))),
    })
}

fn own_pool() -> Result<Option<&'static ThreadPool>> {
    static THREADS: PerProcess<Threads> = PerProcess::unused();
    let Threads { starting, started } = THREADS.get();
    if started.get().is_none() {
        let _turn = lock(starting);
        if started.get().is_none() {
            let pool = start()?;
            started.get_or_init(|| pool);
        }
    }
    Ok(started.get().and_then(Option::as_ref))
}

/// The pool that the caller is in, or else the process's.
#[derive(Clone, Copy)]
pub(crate) struct Pool(Option<&'static ThreadPool>);

impl Pool {
    pub fn started() -> Result<Self> {
        // A browser has no threads to give, and there rayon works on the caller's by itself.
        if cfg!(target_family = "wasm") || rayon::current_thread_index().is_some() {
            return Ok(Self(None));
        }
        own_pool().map(Self)
    }

    pub fn size(self) -> usize {
        self.0.map_or_else(rayon::current_num_threads, ThreadPool::current_num_threads)
    }

    /// Calls `member` with each number below `seats`, and with 0 on this thread.
    pub(super) fn run<'a>(self, seats: usize, member: &'a (dyn Fn(usize) + Sync)) {
        let work = |scope: &rayon::Scope<'a>| {
            (1..seats).for_each(|seat| scope.spawn(move |_| member(seat)));
            member(0);
        };
        match self.0 {
            Some(pool) => pool.in_place_scope(work),
            None => rayon::in_place_scope(work),
        }
    }
}
