//! Streams and events.

use super::context::{Context, current};
use super::order::Clock;
use super::timeline::{Event, Recorded, Stream, Timeline, timeline};
use super::{Handle, Out, Outcome, Status, ensure, entry, give, new_handle};

const NON_BLOCKING: u32 = 1;

/// Runs `work` on the state of a stream of the current context, which it is about to use.
pub fn using<T>(
    stream: Handle,
    work: impl FnOnce(&mut Timeline, &'static Context, Handle) -> Outcome<T>,
) -> Outcome<T> {
    let (context, mut timeline) = (current()?, timeline());
    let key = timeline.resolve(context, stream)?;
    timeline.check_usable(key)?;
    work(&mut timeline, context, key)
}

fn answer(context: &Context, has_finished: bool) -> Outcome {
    if has_finished { context.notice_fault() } else { Err(Status::NotReady) }
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamCreate(stream: Out<Handle>, flags: u32) -> u32 {
    entry(|| {
        ensure(flags <= NON_BLOCKING, "unknown stream flags")?;
        let (context, handle) = (current()?.handle, new_handle());
        give(stream, handle)?;
        let stream = Stream { context, is_blocking: flags != NON_BLOCKING, ..Stream::default() };
        timeline().streams.insert(handle, stream);
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamDestroy_v2(stream: Handle) -> u32 {
    entry(|| {
        let (context, mut timeline) = (current()?, timeline());
        if timeline.resolve(context, stream)? != stream {
            return Err(Status::InvalidHandle);
        }
        timeline.abandon_capture_of(stream);
        timeline.streams.remove(&stream);
        Ok(())
    })
}

impl Timeline {
    /// The point that the host is about to wait for, or ask about.
    fn awaited_stream(&mut self, key: Handle, call: &str) -> Outcome<Clock> {
        self.check_not_capturing(key, call)?;
        self.check_safe(call)?;
        self.tail(key)
    }

    fn awaited_event(&mut self, event: Handle, call: &str) -> Outcome<Clock> {
        match self.event(event)?.recorded.clone() {
            Recorded::Captured(branch) => {
                let reason = format!("{call} on an event that was last recorded in a capture");
                Err(self.invalidate([branch.capture], Status::CapturedEvent, reason))
            }
            Recorded::At(clock) => self.check_safe(call).map(|()| clock),
            Recorded::Never => self.check_safe(call).map(|()| Clock::default()),
        }
    }
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamSynchronize(stream: Handle) -> u32 {
    entry(|| {
        using(stream, |timeline, context, key| {
            let clock = timeline.awaited_stream(key, "cuStreamSynchronize")?;
            timeline.unfinished.finish(&clock);
            context.notice_fault()
        })
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamQuery(stream: Handle) -> u32 {
    entry(|| {
        using(stream, |timeline, context, key| {
            let clock = timeline.awaited_stream(key, "cuStreamQuery")?;
            let stream = timeline.streams.get_mut(&key).ok_or(Status::InvalidHandle)?;
            answer(context, timeline.unfinished.poll(&clock, &mut stream.last_asked))
        })
    })
}

/// The event may be another device's.
#[unsafe(no_mangle)]
extern "C" fn cuStreamWaitEvent(stream: Handle, event: Handle, flags: u32) -> u32 {
    entry(|| {
        using(stream, |timeline, _, key| {
            ensure(flags == 0, "external events are not emulated")?;
            match (timeline.event(event)?.recorded.clone(), timeline.capture_of(key)) {
                (Recorded::Never, _) => Ok(()),
                (Recorded::Captured(branch), _) => timeline.join_capture(key, branch),
                (Recorded::At(_), Some(capture)) => {
                    let reason = "a capturing stream waits for work outside its capture";
                    Err(timeline.invalidate([capture], Status::CaptureIsolation, reason))
                }
                (Recorded::At(mut clock), None) => {
                    clock.join(&timeline.tail(key)?);
                    timeline.stream(key).map(|stream| stream.clock = clock)
                }
            }
        })
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuEventCreate(event: Out<Handle>, flags: u32) -> u32 {
    entry(|| {
        ensure(flags < 8, "unknown event flags")?;
        let (context, handle) = (current()?.handle, new_handle());
        give(event, handle)?;
        timeline().events.insert(handle, Event { context, ..Event::default() });
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuEventRecord(event: Handle, stream: Handle) -> u32 {
    entry(|| {
        using(stream, |timeline, context, key| {
            let recorded = match timeline.stream(key)?.branch.clone() {
                Some(branch) => Recorded::Captured(branch),
                None => Recorded::At(timeline.tail(key)?),
            };
            let event =
                Some(timeline.event(event)?).filter(|event| event.context == context.handle);
            event.map(|event| event.recorded = recorded).ok_or(Status::InvalidHandle)
        })
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuEventSynchronize(event: Handle) -> u32 {
    entry(|| {
        let (context, mut timeline) = (current()?, timeline());
        let clock = timeline.awaited_event(event, "cuEventSynchronize")?;
        timeline.unfinished.finish(&clock);
        context.notice_fault()
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuEventQuery(event: Handle) -> u32 {
    entry(|| {
        let (context, timeline) = (current()?, &mut *timeline());
        let clock = timeline.awaited_event(event, "cuEventQuery")?;
        let event = timeline.events.get_mut(&event).ok_or(Status::InvalidHandle)?;
        answer(context, timeline.unfinished.poll(&clock, &mut event.last_asked))
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuEventDestroy_v2(event: Handle) -> u32 {
    entry(|| {
        current()
            .and_then(|_| timeline().events.remove(&event).map(drop).ok_or(Status::InvalidHandle))
    })
}
