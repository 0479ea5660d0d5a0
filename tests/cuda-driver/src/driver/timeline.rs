//! The state of every stream and event. There is one for all devices, which events connect.

use std::collections::HashMap;
use std::sync::{LazyLock, Mutex, MutexGuard};

use super::capture::{Branch, Capture};
use super::order::{Clock, Unfinished};
use super::{Context, Handle, Outcome, Status, new_handle};
use crate::fault::Kind;
use crate::footprint::Footprint;
use crate::memory::lock;

const NULL_STREAM: Handle = 0;
const LEGACY_STREAM: Handle = 1;
const PER_THREAD_STREAM: Handle = 2;

#[derive(Default)]
pub struct Stream {
    /// Work of several threads runs one at a time.
    pub turn: std::sync::Arc<Mutex<()>>,
    /// The legacy stream of a context has that context's handle.
    pub context: Handle,
    /// Whether it takes turns with the legacy stream.
    pub is_blocking: bool,
    pub clock: Clock,
    pub last_asked: Clock,
    pub branch: Option<Branch>,
}

#[derive(Clone, Default)]
pub enum Recorded {
    #[default]
    Never,
    At(Clock),
    Captured(Branch),
}

#[derive(Default)]
pub struct Event {
    pub context: Handle,
    pub recorded: Recorded,
    pub last_asked: Clock,
}

#[derive(Default)]
pub struct Timeline {
    pub streams: HashMap<Handle, Stream>,
    pub events: HashMap<Handle, Event>,
    pub captures: HashMap<Handle, Capture>,
    pub unfinished: Unfinished,
    /// The handles of the per-thread streams, by context and thread.
    per_thread: HashMap<(Handle, Handle), Handle>,
    /// For each context, the point after all its work, on destroyed streams too.
    ends: HashMap<Handle, Clock>,
}

/// No work runs while this is held.
pub fn timeline() -> MutexGuard<'static, Timeline> {
    static TIMELINE: LazyLock<Mutex<Timeline>> = LazyLock::new(Mutex::default);
    lock(&TIMELINE)
}

pub fn this_thread() -> Handle {
    thread_local!(static THREAD: Handle = new_handle());
    THREAD.with(|&thread| thread)
}

impl Timeline {
    /// The key in `streams` of a stream that the caller names, which must be the context's.
    pub fn resolve(&mut self, context: &Context, stream: Handle) -> Outcome<Handle> {
        let context = context.handle;
        let key = match stream {
            NULL_STREAM | LEGACY_STREAM => context,
            PER_THREAD_STREAM => {
                *self.per_thread.entry((context, this_thread())).or_insert_with(new_handle)
            }
            _ => {
                let found = self.streams.get(&stream).filter(|found| found.context == context);
                return found.map(|_| stream).ok_or(Status::InvalidHandle);
            }
        };
        let fresh = Stream { context, is_blocking: key != context, ..Stream::default() };
        self.streams.entry(key).or_insert(fresh);
        Ok(key)
    }

    pub fn stream(&mut self, key: Handle) -> Outcome<&mut Stream> {
        self.streams.get_mut(&key).ok_or(Status::InvalidHandle)
    }

    pub fn event(&mut self, event: Handle) -> Outcome<&mut Event> {
        self.events.get_mut(&event).ok_or(Status::InvalidHandle)
    }

    /// The point that the next thing in a stream comes after.
    pub fn tail(&mut self, key: Handle) -> Outcome<Clock> {
        let Stream { context, is_blocking, ref clock, .. } = *self.stream(key)?;
        let mut clock = clock.clone();
        if key == context {
            let own = self.streams.values().filter(|other| other.context == context);
            own.filter(|other| other.is_blocking).for_each(|other| clock.join(&other.clock));
        } else if let Some(legacy) = self.streams.get(&context).filter(|_| is_blocking) {
            clock.join(&legacy.clock);
        }
        Ok(clock)
    }

    /// Notes an operation that has run at `clock`, and reports its race if it has one.
    pub fn add(
        &mut self,
        context: &Context,
        queue: Handle,
        clock: &mut Clock,
        name: String,
        footprint: Footprint,
    ) {
        if let Some(race) = self.unfinished.add(queue, clock, name, footprint) {
            context.report(Kind::MissingDependency, &race);
        }
        self.ends.entry(context.handle).or_default().join(clock);
    }

    /// As `add`, at the end of a stream.
    pub fn append(
        &mut self,
        context: &Context,
        key: Handle,
        name: &str,
        footprint: Footprint,
    ) -> Outcome {
        let name = match key == context.handle {
            true => format!("{name} on the legacy stream"),
            false => format!("{name} on stream {key:#x}"),
        };
        let mut clock = self.tail(key)?;
        self.add(context, key, &mut clock, name, footprint);
        self.stream(key).map(|stream| stream.clock = clock)
    }

    /// The host has waited for all work of a context.
    pub fn finish_all(&mut self, context: &Context) {
        self.unfinished.finish(&self.ends.remove(&context.handle).unwrap_or_default());
    }

    pub fn forget(&mut self, context: &Context) {
        self.finish_all(context);
        self.streams.retain(|_, stream| stream.context != context.handle);
        self.events.retain(|_, event| event.context != context.handle);
        self.captures.retain(|_, capture| self.streams.contains_key(&capture.origin));
    }
}
