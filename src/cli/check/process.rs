//! A child process whose output is read against a deadline. It is killed when it is dropped.

use std::fmt;
use std::io::{self, BufRead, BufReader};
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::time::{Duration, Instant};

const POLL: Duration = Duration::from_millis(10);
/// A process that is stuck in a driver may outlast even a kill.
const TIME_TO_DIE: Duration = Duration::from_secs(2);

pub(super) struct Process {
    child: Child,
    lines: Receiver<String>,
}

/// Why there is no more output.
pub(super) enum End {
    NotStarted(io::Error),
    Exited(ExitStatus),
    Late,
}

impl fmt::Display for End {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::NotStarted(error) => write!(f, "its process did not start: {error}"),
            Self::Exited(status) => write!(f, "its process ended with {status}"),
            Self::Late => f.write_str("it did not end in its share of the time limit"),
        }
    }
}

impl Process {
    /// Its standard input stays open as long as we live.
    pub fn start(command: &mut Command) -> Result<Self, End> {
        let child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn();
        let (sender, lines) = mpsc::channel();
        let mut process = Self { child: child.map_err(End::NotStarted)?, lines };
        let output = process.child.stdout.take().map(BufReader::new);
        let forward = move || {
            let lines = output.into_iter().flat_map(|output| output.split(b'\n'));
            let mut lines = lines.map_while(Result::ok);
            lines.try_for_each(|line| sender.send(String::from_utf8_lossy(&line).trim_end().into()))
        };
        std::thread::Builder::new().spawn(forward).map_err(End::NotStarted)?;
        Ok(process)
    }

    pub fn next_line(&mut self, deadline: Instant) -> Result<String, End> {
        // Checked first, so that endless output meets the deadline too.
        let left = deadline.checked_duration_since(Instant::now()).ok_or(End::Late)?;
        self.lines.recv_timeout(left).map_err(|error| match error {
            RecvTimeoutError::Timeout => End::Late,
            RecvTimeoutError::Disconnected => self.wait(deadline),
        })
    }

    fn wait(&mut self, deadline: Instant) -> End {
        loop {
            match self.child.try_wait() {
                Ok(Some(status)) => return End::Exited(status),
                _ if Instant::now() >= deadline => return End::Late,
                _ => std::thread::sleep(POLL),
            }
        }
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        // It may have ended already.
        let _ = self.child.kill();
        self.wait(Instant::now() + TIME_TO_DIE);
    }
}
