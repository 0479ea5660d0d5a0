//! The host memory behind one device allocation.

use std::alloc::{self, Layout};
use std::fs::File;
use std::io::Write;
use std::os::fd::{AsRawFd, FromRawFd};
use std::ptr::{self, NonNull};
use std::sync::OnceLock;

/// Fresh memory holds this byte, which is a NaN in every float format.
pub const POISON: u8 = 0xFF;

/// Larger allocations are copy-on-write views of one poisoned file, so only touched pages cost.
const TILE: usize = 16 << 20;

pub struct Pages {
    start: NonNull<u8>,
    len: usize,
}

// SAFETY: `Pages` owns its memory and hands out only a raw pointer, so it is tied to no thread.
unsafe impl Send for Pages {}
// SAFETY: as above; those who use the pointer answer for their accesses.
unsafe impl Sync for Pages {}

fn poisoned_tile() -> Option<&'static File> {
    static FILE: OnceLock<Option<File>> = OnceLock::new();
    let create = || {
        // SAFETY: the name is a C string.
        let descriptor = unsafe { libc::memfd_create(c"poison".as_ptr(), libc::MFD_CLOEXEC) };
        // SAFETY: the descriptor is open and nothing else owns it.
        let mut file = (descriptor >= 0).then(|| unsafe { File::from_raw_fd(descriptor) })?;
        file.write_all(&vec![POISON; TILE]).ok()?;
        Some(file)
    };
    FILE.get_or_init(create).as_ref()
}

fn heap_layout(len: usize) -> Layout {
    Layout::from_size_align(len.max(1), 256).expect("at most one tile")
}

impl Pages {
    /// `None` when the host has no room.
    pub fn poisoned(len: usize) -> Option<Self> {
        if len > TILE {
            return Self::mapped(len);
        }
        // SAFETY: the layout is not empty.
        let start = NonNull::new(unsafe { alloc::alloc(heap_layout(len)) })?;
        // SAFETY: `len` bytes were just allocated.
        unsafe { start.write_bytes(POISON, len) };
        Some(Self { start, len })
    }

    fn mapped(len: usize) -> Option<Self> {
        let tile = poisoned_tile()?.as_raw_fd();
        let private = libc::MAP_PRIVATE | libc::MAP_NORESERVE;
        let anonymous = private | libc::MAP_ANONYMOUS;
        // SAFETY: the kernel picks an unused range.
        let start = unsafe { libc::mmap(ptr::null_mut(), len, libc::PROT_NONE, anonymous, -1, 0) };
        if start == libc::MAP_FAILED {
            return None;
        }
        let pages = Self { start: NonNull::new(start.cast())?, len };
        for offset in (0..len).step_by(TILE) {
            let (at, size) = (start.wrapping_byte_add(offset), TILE.min(len - offset));
            let access = libc::PROT_READ | libc::PROT_WRITE;
            // SAFETY: this replaces part of the range reserved above, which nothing uses yet.
            if unsafe { libc::mmap(at, size, access, private | libc::MAP_FIXED, tile, 0) } != at {
                return None;
            }
        }
        Some(pages)
    }

    pub fn start(&self) -> *mut u8 {
        self.start.as_ptr()
    }
}

/// Repeats an element. In `Pages`, a long run of zeros gets fresh ones, which cost nothing until they
/// are written.
///
/// # Safety
///
/// The bytes may be written, and are whole elements. With `is_in_pages`, one live `Pages` holds them.
pub unsafe fn fill(start: *mut u8, element: &[u8], len: usize, is_in_pages: bool) {
    /// A multiple of every page size.
    const BLOCK: usize = 64 << 10;
    let head = start.align_offset(BLOCK);
    if is_in_pages && len > TILE && element.iter().all(|&byte| byte == 0) {
        let (middle, size) = (start.wrapping_add(head), (len - head) / BLOCK * BLOCK);
        let flags = libc::MAP_PRIVATE | libc::MAP_NORESERVE | libc::MAP_ANONYMOUS | libc::MAP_FIXED;
        let access = libc::PROT_READ | libc::PROT_WRITE;
        // SAFETY: only `mapped` makes anything this long, so whole pages of its range are replaced,
        // and the two ends are the caller's too.
        unsafe {
            if libc::mmap(middle.cast(), size, access, flags, -1, 0) == middle.cast() {
                start.write_bytes(0, head);
                return middle.add(size).write_bytes(0, len - head - size);
            }
        }
    }
    // SAFETY: the caller vouches for the bytes.
    unsafe {
        match *element {
            [byte] => start.write_bytes(byte, len),
            _ => (0..len)
                .step_by(element.len())
                .for_each(|at| start.add(at).copy_from(element.as_ptr(), element.len())),
        }
    }
}

impl Drop for Pages {
    fn drop(&mut self) {
        if self.len > TILE {
            // SAFETY: `mapped` reserved exactly this range, and its owner is going.
            unsafe { libc::munmap(self.start().cast(), self.len) };
        } else {
            // SAFETY: `poisoned` allocated it with this layout.
            unsafe { alloc::dealloc(self.start(), heap_layout(self.len)) };
        }
    }
}
