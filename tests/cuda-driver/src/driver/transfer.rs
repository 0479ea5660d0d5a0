//! Copies and memsets.

use super::context::{Context, current};
use super::memory::span;
use super::stream::using;
use super::timeline::timeline;
use super::work::Work;
use super::{Handle, Outcome, ensure, entry};
use crate::footprint::{Footprint, Touch};

/// An empty transfer looks at no pointer.
fn transfer(stream: Handle, count: usize, work: impl FnOnce() -> Outcome) -> u32 {
    entry(|| if count == 0 { using(stream, |_, _, _| Ok(())) } else { work() })
}

fn fill(to: u64, element: &[u8], count: usize, stream: Handle) -> u32 {
    transfer(stream, count, || {
        ensure(to.is_multiple_of(element.len() as u64), "a memset's address is misaligned")?;
        let bytes = count.saturating_mul(element.len());
        Work::Fill { to, element: element.into(), bytes }.queue(stream)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuMemsetD8Async(to: u64, value: u8, count: usize, stream: Handle) -> u32 {
    fill(to, &[value], count, stream)
}

#[unsafe(no_mangle)]
extern "C" fn cuMemsetD16Async(to: u64, value: u16, count: usize, stream: Handle) -> u32 {
    fill(to, &value.to_le_bytes(), count, stream)
}

#[unsafe(no_mangle)]
extern "C" fn cuMemsetD32Async(to: u64, value: u32, count: usize, stream: Handle) -> u32 {
    fill(to, &value.to_le_bytes(), count, stream)
}

/// A copy between the device and `host`. Pageable memory is touched during the call, by `stage`,
/// which gets the device's side. So only that side can race.
fn exchange(
    (device, touch): (u64, Touch),
    host: u64,
    bytes: usize,
    stream: Handle,
    stage: impl FnOnce(*mut u8),
) -> Outcome {
    ensure(host != 0, "the host pointer is null")?;
    let context: &Context = current()?;
    if context.memory.snapshot().is_pinned(host) {
        let (to, from) = if touch == Touch::Write { (device, host) } else { (host, device) };
        return Work::Copy { to, from, bytes }.queue(stream);
    }
    let waits = touch == Touch::Read;
    let key = using(stream, |timeline, _, key| {
        timeline.check_not_capturing(key, "a copy from or to pageable host memory")?;
        if waits {
            timeline.check_safe("a copy to pageable host memory")?;
            context.notice_fault()?;
        }
        Ok(key)
    })?;
    stage(span(context, device, bytes)?.start);
    let (mut timeline, footprint) =
        (timeline(), Footprint::default().with(touch, device, bytes as u64));
    timeline.append(context, key, &format!("a copy of {bytes} bytes"), footprint)?;
    if waits {
        let clock = timeline.tail(key)?;
        timeline.unfinished.finish(&clock);
        context.notice_fault()?;
    }
    Ok(())
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuMemcpyHtoDAsync_v2(
    to: u64,
    from: *const u8,
    bytes: usize,
    stream: Handle,
) -> u32 {
    // SAFETY: `exchange` vouches for the device's side, and the caller for the host's.
    let stage = |to: *mut u8| unsafe { to.copy_from(from, bytes) };
    transfer(stream, bytes, || exchange((to, Touch::Write), from as u64, bytes, stream, stage))
}

/// A copy to pageable memory waits for the stream, so it reports a fault.
#[unsafe(no_mangle)]
unsafe extern "C" fn cuMemcpyDtoHAsync_v2(
    to: *mut u8,
    from: u64,
    bytes: usize,
    stream: Handle,
) -> u32 {
    // SAFETY: `exchange` vouches for the device's side, and the caller for the host's.
    let stage = |from: *mut u8| unsafe { to.copy_from(from, bytes) };
    transfer(stream, bytes, || exchange((from, Touch::Read), to as u64, bytes, stream, stage))
}

#[unsafe(no_mangle)]
extern "C" fn cuMemcpyDtoDAsync_v2(to: u64, from: u64, bytes: usize, stream: Handle) -> u32 {
    transfer(stream, bytes, || {
        ensure(to.abs_diff(from) >= bytes as u64, "the source and destination of a copy overlap")?;
        Work::Copy { to, from, bytes }.queue(stream)
    })
}
