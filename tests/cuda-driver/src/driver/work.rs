//! What a stream can be given. It runs at once, or becomes a node if the stream is capturing.

use std::ffi::c_void;
use std::fmt;

use super::launch::KernelCall;
use super::memory::locate;
use super::stream::using;
use super::timeline::timeline;
use super::{Context, Handle, Outcome, Status, entry};
use crate::fault::Kind;
use crate::footprint::{Footprint, Touch};
use crate::pages;

type HostFunction = unsafe extern "C" fn(*mut c_void);

pub enum Work {
    Kernel(KernelCall),
    /// Between memory that the device can reach.
    Copy {
        to: u64,
        from: u64,
        bytes: usize,
    },
    /// Repeats an element of one, two or four bytes.
    Fill {
        to: u64,
        element: Vec<u8>,
        bytes: usize,
    },
    Host {
        function: HostFunction,
        argument: usize,
    },
    /// At an address that `Memory::reserve` gave.
    Allocate {
        address: u64,
        bytes: u64,
    },
    Free {
        address: u64,
    },
}

pub enum Refusal {
    Status(Status),
    /// A bad address. It is the caller's error in a call, and the context's fault in a replay.
    Fault(Kind, String),
}

impl From<Refusal> for Status {
    fn from(refusal: Refusal) -> Self {
        match refusal {
            Refusal::Status(status) => status,
            Refusal::Fault(kind, detail) => Self::InvalidValue
                .because(format!("{} in a call from the host: {detail}", kind.name())),
        }
    }
}

impl fmt::Display for Work {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Kernel(call) => write!(out, "kernel {}", call.name()),
            Self::Copy { bytes, .. } => write!(out, "a copy of {bytes} bytes"),
            Self::Fill { bytes, .. } => write!(out, "a memset of {bytes} bytes"),
            Self::Host { .. } => write!(out, "a host function"),
            Self::Allocate { bytes, .. } => write!(out, "the allocation of {bytes} bytes"),
            Self::Free { .. } => write!(out, "a free"),
        }
    }
}

impl Work {
    /// The caller holds no lock, since a host function may do anything.
    pub fn run(&self, context: &Context) -> Result<Footprint, Refusal> {
        let nothing = Footprint::default();
        match *self {
            Self::Kernel(ref call) => call.run(context),
            Self::Copy { to, from, bytes } => {
                let (target, source) = (locate(context, to, bytes)?, locate(context, from, bytes)?);
                // SAFETY: `locate` vouches for both sides.
                unsafe { target.start.copy_from(source.start, bytes) };
                Ok(nothing.with(Touch::Read, from, bytes as u64).with(
                    Touch::Write,
                    to,
                    bytes as u64,
                ))
            }
            Self::Fill { to, ref element, bytes } => {
                let target = locate(context, to, bytes)?;
                // SAFETY: `locate` vouches for the bytes. Those at another address than their own
                // are a device allocation's.
                unsafe { pages::fill(target.start, element, bytes, target.start as u64 != to) };
                Ok(nothing.with(Touch::Write, to, bytes as u64))
            }
            Self::Host { function, argument } => {
                if !context.has_faulted() {
                    // SAFETY: whoever queued the function vouches for it and its argument.
                    unsafe { function(argument as *mut c_void) };
                }
                Ok(nothing)
            }
            Self::Allocate { address, bytes } => match context.memory.place(address, bytes) {
                Some(()) => Ok(nothing.with(Touch::Write, address, bytes)),
                None => Err(Refusal::Status(Status::OutOfMemory)),
            },
            Self::Free { address } => match context.memory.free(address) {
                Some(bytes) => Ok(nothing.with(Touch::Write, address, bytes)),
                None => Err(Refusal::Fault(
                    Kind::UseAfterFree,
                    format!("{address:#x} is not a live allocation"),
                )),
            },
        }
    }

    pub fn queue(self, stream: Handle) -> Outcome {
        let now = using(stream, |timeline, context, key| match timeline.capture_of(key) {
            Some(_) => timeline.capture(key, self).map(|()| None),
            None => Ok(Some((self, context, key, timeline.stream(key)?.turn.clone()))),
        })?;
        let Some((work, context, key, turn)) = now else { return Ok(()) };
        // A host function could wait for a thread that waits for its turn.
        let _turn = (!matches!(work, Self::Host { .. })).then(|| turn.lock());
        let footprint = work.run(context)?;
        timeline().append(context, key, &work.to_string(), footprint)
    }
}

/// For another library's work, which cannot become a node.
pub fn run_uncaptured<E>(
    stream: Handle,
    name: &str,
    work: impl FnOnce(&Context) -> Result<Footprint, E>,
) -> Outcome<Result<(), E>> {
    let (context, key) = using(stream, |timeline, context, key| {
        timeline.check_not_capturing(key, name).map(|()| (context, key))
    })?;
    match work(context) {
        Ok(footprint) => timeline().append(context, key, name, footprint).map(Ok),
        Err(error) => Ok(Err(error)),
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuLaunchHostFunc(
    stream: Handle,
    function: Option<HostFunction>,
    argument: usize,
) -> u32 {
    entry(|| Work::Host { function: function.ok_or(Status::InvalidValue)?, argument }.queue(stream))
}
