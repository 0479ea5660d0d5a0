//! Ctrl-C. The first signal asks a command to stop in good order, and a later one ends it at once.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::{Duration, Instant};

use samebits_core::{Error, Result};

use super::Status;

/// `timeout` and a closing terminal send their signal twice, which is one request.
const ECHO: Duration = Duration::from_millis(500);
/// How long a stopping command waits for output that nobody reads.
const PATIENCE: Duration = Duration::from_secs(1);

static HAS_COME: AtomicBool = AtomicBool::new(false);

pub(super) fn catch() -> Result<()> {
    let mut first: Option<Instant> = None;
    let on_signal = move || {
        if !HAS_COME.swap(true, Ordering::SeqCst) {
            first = Some(Instant::now());
        } else if first.is_none_or(|first| first.elapsed() > ECHO) {
            std::process::exit(Status::Interrupted as i32);
        }
    };
    keeping_ignored_signals(|| ctrlc::set_handler(on_signal))
        .map_err(|error| Error::Io(format!("Ctrl-C cannot be caught: {error}")))
}

/// `nohup`, and a script's `&`, start a command with a signal ignored so that it outlives them.
#[cfg(unix)]
fn keeping_ignored_signals<T>(set_handlers: impl FnOnce() -> T) -> T {
    let is_ignored = |&signal: &libc::c_int| {
        // SAFETY: zeros are a valid `sigaction`, and with no new action the call only fills it in.
        unsafe {
            let mut action: libc::sigaction = std::mem::zeroed();
            libc::sigaction(signal, std::ptr::null(), &mut action);
            action.sa_sigaction == libc::SIG_IGN
        }
    };
    let ignored: Vec<_> =
        [libc::SIGHUP, libc::SIGINT, libc::SIGTERM].into_iter().filter(is_ignored).collect();
    let outcome = set_handlers();
    for signal in ignored {
        // SAFETY: ignoring a signal runs no code.
        unsafe { libc::signal(signal, libc::SIG_IGN) };
    }
    outcome
}

#[cfg(not(unix))]
fn keeping_ignored_signals<T>(set_handlers: impl FnOnce() -> T) -> T {
    set_handlers()
}

/// A file that outgrows `ulimit -f` then fails as on a full disk, where the signal would end the process.
pub(super) fn survive_file_size_limit() {
    // SAFETY: ignoring a signal runs no code.
    #[cfg(unix)]
    unsafe {
        libc::signal(libc::SIGXFSZ, libc::SIG_IGN);
    }
}

/// Does work that may block, and stops waiting for it soon after a signal has come.
pub(super) fn unless_stuck<T: Send + 'static>(
    work: impl FnOnce() -> T + Send + 'static,
) -> Option<T> {
    let (sender, done) = mpsc::channel();
    std::thread::spawn(move || sender.send(work()));
    loop {
        let is_last_wait = has_come();
        match done.recv_timeout(PATIENCE) {
            Err(RecvTimeoutError::Timeout) if !is_last_wait => {}
            outcome => return outcome.ok(),
        }
    }
}

pub(super) fn has_come() -> bool {
    HAS_COME.load(Ordering::SeqCst)
}

/// From now on, the first signal ends the process.
pub(super) fn stop_catching() {
    HAS_COME.store(true, Ordering::SeqCst);
}
