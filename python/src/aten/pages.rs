//! Faulting a new result in, 4 KiB at a time, takes longer than most kernels that fill it.

/// Asks Linux for huge pages where they fit. If it has none, nothing changes.
#[allow(unused_variables, reason = "other systems choose by themselves")]
pub fn prefer_huge(address: usize, len: usize) {
    #[cfg(target_os = "linux")]
    {
        const HUGE: usize = 2 << 20;
        let (start, end) = (address.next_multiple_of(HUGE), (address + len) / HUGE * HUGE);
        if len >= 2 * HUGE {
            // SAFETY: this advice changes no contents, and the caller's allocation covers the range.
            unsafe { libc::madvise(start as *mut _, end - start, libc::MADV_HUGEPAGE) };
        }
    }
}
