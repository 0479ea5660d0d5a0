//! Allocation, on the device and of pinned host memory.

use std::ffi::c_void;
use std::sync::Arc;

use super::context::{Context, Object, current};
use super::device::primary_context;
use super::stream::using;
use super::timeline::timeline;
use super::work::{Refusal, Work};
use super::{Handle, Out, Outcome, Status, driver, ensure, entry, give};
use crate::memory::Snapshot;
use crate::pages::Pages;

fn check_request(address: &Out<u64>, bytes: usize) -> Outcome {
    ensure(
        address.is_some() && bytes > 0,
        "an allocation needs a size above zero and a result pointer",
    )
}

/// The current context, for a call that no capture records.
fn outside_capture(call: &str) -> Outcome<&'static Context> {
    let context = current()?;
    timeline().check_safe(call).map(|()| context)
}

/// Whether a stream-ordered allocation or free becomes a node. If not, it is potentially unsafe.
fn is_captured(stream: Handle, call: &str) -> Outcome<bool> {
    using(stream, |timeline, _, key| match timeline.capture_of(key) {
        Some(_) => Ok(true),
        None => timeline.check_safe(call).map(|()| false),
    })
}

fn allocate_on(stream: Handle, out: Out<u64>, bytes: usize) -> Outcome {
    let is_captured = is_captured(stream, "an allocation on a stream that is not capturing")?;
    check_request(&out, bytes)?;
    let bytes = bytes as u64;
    let address = current()?.memory.reserve(bytes, is_captured).ok_or(Status::OutOfMemory)?;
    Work::Allocate { address, bytes }.queue(stream)?;
    give(out, address)
}

fn needs_pools() -> Outcome {
    if driver()?.config.pools { Ok(()) } else { Err(Status::NotSupported) }
}

#[unsafe(no_mangle)]
extern "C" fn cuMemGetInfo_v2(available: Out<usize>, total: Out<usize>) -> u32 {
    entry(|| {
        let memory = &current()?.memory;
        give(available, memory.available() as usize)?;
        give(total, memory.capacity as usize)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuMemAlloc_v2(address: Out<u64>, bytes: usize) -> u32 {
    entry(|| {
        let context = outside_capture("cuMemAlloc")?;
        check_request(&address, bytes)?;
        give(address, context.memory.allocate(bytes as u64).ok_or(Status::OutOfMemory)?)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuMemFree_v2(address: u64) -> u32 {
    entry(|| {
        let context = outside_capture("cuMemFree")?;
        context.synchronise()?;
        if address != 0 {
            Work::Free { address }.run(context)?;
        }
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuMemAllocAsync(address: Out<u64>, bytes: usize, stream: Handle) -> u32 {
    entry(|| needs_pools().and_then(|()| allocate_on(stream, address, bytes)))
}

#[unsafe(no_mangle)]
extern "C" fn cuMemFreeAsync(address: u64, stream: Handle) -> u32 {
    entry(|| {
        needs_pools()?;
        let is_captured = is_captured(stream, "a free on a stream that is not capturing")?;
        if address == 0 {
            return Ok(());
        }
        ensure(
            !is_captured || current()?.memory.is_of_a_graph(address),
            "a capture can free only what a capture has allocated",
        )?;
        Work::Free { address }.queue(stream)
    })
}

/// Every device can reach it, whatever the flags say.
#[unsafe(no_mangle)]
extern "C" fn cuMemHostAlloc(address: Out<u64>, bytes: usize, flags: u32) -> u32 {
    entry(|| {
        outside_capture("cuMemHostAlloc")?;
        check_request(&address, bytes)?;
        ensure(flags < 8, "unknown flags for pinned memory")?;
        let pages = Arc::new(Pages::poisoned(bytes).ok_or(Status::OutOfMemory)?);
        driver()?.contexts.iter().for_each(|context| context.memory.pin(&pages, bytes as u64));
        give(address, pages.start() as u64)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuMemFreeHost(address: u64) -> u32 {
    entry(|| {
        outside_capture("cuMemFreeHost")?.synchronise()?;
        let contexts = driver()?.contexts.iter();
        let unpinned = contexts.filter(|context| context.memory.unpin(address)).count();
        ensure(
            address == 0 || unpinned > 0,
            format_args!("{address:#x} is not a pinned allocation"),
        )
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuMemHostGetDevicePointer_v2(address: Out<u64>, host: u64, flags: u32) -> u32 {
    entry(|| {
        let is_pinned = current()?.memory.snapshot().is_pinned(host);
        ensure(
            flags == 0 && is_pinned,
            "only pinned memory has a device pointer, and there are no flags",
        )?;
        give(address, host)
    })
}

/// `CUmemPoolProps`
#[repr(C)]
struct PoolProperties {
    allocation_type: u32,
    handle_types: u32,
    location_type: u32,
    device: i32,
    security_attributes: usize,
    max_size: usize,
    usage: u16,
    reserved: [u8; 54],
}

#[unsafe(no_mangle)]
extern "C" fn cuMemPoolCreate(pool: Out<Handle>, properties: Option<&PoolProperties>) -> u32 {
    const PINNED: u32 = 1;
    const ON_DEVICE: u32 = 1;
    entry(|| {
        needs_pools()?;
        current()?;
        let wanted = properties.ok_or(Status::InvalidValue)?;
        ensure(
            (wanted.allocation_type, wanted.location_type) == (PINNED, ON_DEVICE),
            "a pool is pinned memory on a device",
        )?;
        ensure(
            wanted.security_attributes == 0 && wanted.reserved == [0; 54],
            "reserved pool properties must be zero",
        )?;
        if (wanted.handle_types, wanted.max_size, wanted.usage) != (0, 0, 0) {
            return Err(Status::NotSupported
                .because("exported, capped and special-purpose pools are not emulated"));
        }
        give(pool, primary_context(wanted.device)?.add(Object::Pool))
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuMemPoolDestroy(pool: Handle) -> u32 {
    entry(|| {
        let context = current()?;
        context.check(pool, &Object::Pool).map(|()| context.remove(pool))
    })
}

/// A pool keeps no freed memory here, so its settings change nothing.
#[unsafe(no_mangle)]
extern "C" fn cuMemPoolSetAttribute(pool: Handle, attribute: u32, value: *const c_void) -> u32 {
    entry(|| {
        current()?.check(pool, &Object::Pool)?;
        // The three reuse policies, the release threshold and the two high-water marks.
        ensure(
            matches!(attribute, 1..=4 | 6 | 8) && !value.is_null(),
            "not a pool attribute that can be set",
        )
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuMemPoolTrimTo(pool: Handle, _bytes_to_keep: usize) -> u32 {
    entry(|| current()?.check(pool, &Object::Pool))
}

#[unsafe(no_mangle)]
extern "C" fn cuMemAllocFromPoolAsync(
    address: Out<u64>,
    bytes: usize,
    pool: Handle,
    stream: Handle,
) -> u32 {
    entry(|| {
        current()?.check(pool, &Object::Pool)?;
        allocate_on(stream, address, bytes)
    })
}

/// Device bytes, which stay valid while this lives.
pub struct Span {
    pub start: *mut u8,
    _keeps_alive: Snapshot,
}

pub fn locate(context: &Context, address: u64, bytes: usize) -> Result<Span, Refusal> {
    let snapshot = context.memory.snapshot();
    let start = snapshot.find(address, bytes as u64).ok_or_else(|| {
        let (kind, detail) = context.memory.explain(address, bytes as u64);
        Refusal::Fault(kind, detail)
    })?;
    Ok(Span { start, _keeps_alive: snapshot })
}

/// As `locate`, for a call from the host.
pub fn span(context: &Context, address: u64, bytes: usize) -> Outcome<Span> {
    Ok(locate(context, address, bytes)?)
}
