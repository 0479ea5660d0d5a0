//! Buffers in host memory, for the backends that compute there.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use bytemuck::Pod;

use crate::{Buffer, DeviceId, Error, Input, Output, Result, ensure};

/// Smaller requests are not worth asking the operating system about.
const CHECKED_FROM_BYTES: usize = 256 << 20;
/// The allocator recycles smaller blocks by itself. Larger ones it unmaps, and faulting their pages
/// back in costs more than the kernel that fills them.
const POOLED_FROM_BYTES: usize = 128 << 10;
const POOL_BYTES: usize = 512 << 20;

/// Refuses what plainly cannot fit. An overcommitting system would grant it, then kill the process.
pub fn ensure_available(bytes: usize) -> Result<()> {
    if bytes < CHECKED_FROM_BYTES {
        return Ok(());
    }
    let mut system = sysinfo::System::new();
    system.refresh_memory();
    if system.total_memory() == 0 {
        return Ok(());
    }
    let in_container = system.cgroup_limits().map_or(u64::MAX, |limits| {
        limits.total_memory.saturating_sub(limits.rss).saturating_add(limits.free_swap)
    });
    let available = (system.available_memory() + system.free_swap()).min(in_container);
    ensure!(
        bytes as u64 <= available,
        OutOfMemory,
        "{bytes} bytes are needed, and the host has {available} available"
    );
    Ok(())
}

/// `len` zeros, or an error where `vec!` would abort.
pub fn zeroed<T: Pod>(len: usize) -> Result<Vec<T>> {
    zeroed_for(len.saturating_mul(size_of::<T>()), len)
}

/// Errors speak of the `bytes` that were asked for.
fn zeroed_for<T: Pod>(bytes: usize, len: usize) -> Result<Vec<T>> {
    ensure_available(bytes)?;
    bytemuck::try_zeroed_vec(len)
        .map_err(|()| Error::OutOfMemory(format!("the host cannot allocate {bytes} bytes")))
}

/// Locks a mutex whose contents stay valid even if a holder panicked.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Tells a forked child from its parent. A browser has no processes.
pub fn process_id() -> u32 {
    if cfg!(target_family = "wasm") { 0 } else { std::process::id() }
}

/// Nobody waits for it: its holder may be a thread that a fork has left behind.
type Pool = Mutex<Vec<Vec<u64>>>;

/// In a cache line.
const LINE_WORDS: usize = 8;

/// It has spare words, since only an allocation of ordinary alignment comes zeroed for free.
struct Storage {
    words: Vec<u64>,
    pool: Arc<Pool>,
}

impl Storage {
    /// The first word that starts a cache line. A vector that lies across two takes twice as long.
    fn start(&self) -> usize {
        (self.words.as_ptr().addr() / size_of::<u64>()).wrapping_neg() % LINE_WORDS
    }
}

impl Drop for Storage {
    fn drop(&mut self) {
        if !(POOLED_FROM_BYTES..=POOL_BYTES).contains(&size_of_val(&self.words[..])) {
            return;
        }
        let Ok(mut pool) = self.pool.try_lock() else { return };
        pool.push(std::mem::take(&mut self.words));
        while pool.iter().map(|words| size_of_val(&words[..])).sum::<usize>() > POOL_BYTES {
            pool.remove(0);
        }
    }
}

/// The memory half of a host backend, and its record of bad labels and scales.
#[derive(Default)]
pub struct HostMemory {
    pool: Arc<Pool>,
    fault: Mutex<Option<Error>>,
    /// Until then a read takes no lock, so a forked child inherits none.
    has_had_fault: AtomicBool,
}

impl HostMemory {
    /// A buffer with unspecified contents.
    pub fn allocate(&self, device: DeviceId, bytes: usize) -> Result<Buffer> {
        let len = bytes.div_ceil(size_of::<u64>()) + LINE_WORDS - 1;
        let recycled = self.pool.try_lock().ok().and_then(|mut pool| {
            pool.iter().rposition(|words| words.len() == len).map(|index| pool.remove(index))
        });
        let words = match recycled {
            Some(words) => words,
            None => zeroed_for(bytes, len).or_else(|_| {
                self.pool.try_lock().iter_mut().for_each(|pool| pool.clear());
                zeroed_for(bytes, len)
            })?,
        };
        Ok(Buffer::new(device, bytes, Storage { words, pool: Arc::clone(&self.pool) }))
    }

    /// Keeps the first bad label or scale for the next read, as a GPU must.
    pub fn record(&self, fault: Option<Error>) {
        let Some(fault) = fault else { return };
        lock(&self.fault).get_or_insert(fault);
        self.has_had_fault.store(true, Ordering::Release);
    }

    /// Copies out, unless a fault is waiting.
    pub fn read(&self, source: Input<'_>, destination: &mut [u8]) -> Result<()> {
        if self.has_had_fault.load(Ordering::Acquire)
            && let Some(fault) = lock(&self.fault).take()
        {
            return Err(fault);
        }
        destination.copy_from_slice(slice(source)?);
        Ok(())
    }
}

/// Bytes that another library keeps alive.
pub type LentBytes = Box<dyn AsRef<[u8]> + Send + Sync>;

/// Bytes that another library has allocated for a result. They are aligned for every type.
pub trait Granted: Send + Sync + AsRef<[u8]> + AsMut<[u8]> {}

/// The elements of a host buffer.
pub fn slice<'a, T: Pod>(input: Input<'a>) -> Result<&'a [T]> {
    let bytes: &[u8] = if input.buffer.is_lent() {
        (**input.buffer.storage::<LentBytes>()?).as_ref()
    } else if let Some(granted) = input.buffer.storage_as::<Box<dyn Granted>>() {
        (**granted).as_ref()
    } else {
        let storage = input.buffer.storage::<Storage>()?;
        bytemuck::cast_slice(&storage.words[storage.start()..])
    };
    Ok(bytemuck::cast_slice(&bytes[input.byte_range()]))
}

/// The elements of a host buffer, to write.
pub fn slice_mut<'a, T: Pod>(output: Output<'a>) -> Result<&'a mut [T]> {
    let range = output.as_input().byte_range();
    let bytes: &mut [u8] = if output.buffer.storage_as::<Storage>().is_some() {
        let storage = output.buffer.storage_mut::<Storage>()?;
        let start = storage.start();
        bytemuck::cast_slice_mut(&mut storage.words[start..])
    } else {
        (**output.buffer.storage_mut::<Box<dyn Granted>>()?).as_mut()
    };
    Ok(bytemuck::cast_slice_mut(&mut bytes[range]))
}
