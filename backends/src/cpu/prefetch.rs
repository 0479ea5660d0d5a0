//! Asks the cache for memory ahead of its use, so that arithmetic hides the wait. No address need be valid.

const LINE: usize = 64;
/// How far ahead a stream is fetched, in bytes. At a quarter of this, Zen 5 waits for a third of the time.
pub(super) const LEAD: usize = 16 << 10;

#[inline(always)]
#[allow(unused_variables, reason = "some targets cannot prefetch")]
pub(super) fn prefetch(address: *const u8) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: SSE is part of x86-64, and a prefetch never faults or reads.
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T1 }>(address.cast());
    }
    #[cfg(target_arch = "aarch64")]
    // SAFETY: a prefetch never faults or reads.
    unsafe {
        std::arch::asm!("prfm pldl2keep, [{}]", in(reg) address, options(nostack, readonly, preserves_flags));
    }
}

/// Memory that will be read soon.
#[derive(Clone, Copy)]
pub(super) struct Lookahead(pub *const u8);

impl Lookahead {
    /// Asks the cache for the next `T`, and moves past it.
    #[inline(always)]
    pub fn fetch<T>(&mut self) {
        self.fetch_bytes(size_of::<T>());
    }

    /// The same for a constant `count` of f32, or else of 16-bit elements, without a loop.
    #[inline(always)]
    pub fn fetch_step(&mut self, count: usize, size: usize) {
        self.fetch_bytes(2 * count);
        if size > 2 {
            self.fetch_bytes(2 * count);
        }
    }

    #[inline(always)]
    pub fn fetch_bytes(&mut self, bytes: usize) {
        (0..bytes.div_ceil(LINE)).for_each(|line| prefetch(self.0.wrapping_add(line * LINE)));
        self.0 = self.0.wrapping_add(bytes);
    }
}

/// Equally spaced runs of bytes, which are fetched a share at a time. By default there are none.
#[derive(Clone, Copy, Default)]
pub(super) struct Region {
    /// The start of the current run, and the next line in it.
    run: *const u8,
    offset: usize,
    len: usize,
    stride: usize,
    lines_left: usize,
    share: usize,
}

impl Region {
    pub fn new(start: *const u8, [count, len]: [usize; 2], stride: usize) -> Self {
        let (count, len) = if stride == len { (1, count * len) } else { (count, len) };
        // A run that does not start a line may end in one more.
        let len = len + if (start.addr() | stride).is_multiple_of(LINE) { 0 } else { LINE };
        Self {
            run: start,
            offset: 0,
            len,
            stride,
            lines_left: count * len.div_ceil(LINE),
            share: 0,
        }
    }

    /// Divided into so many shares.
    pub fn over(self, shares: usize) -> Self {
        Self { share: self.lines_left.div_ceil(shares.max(1)), ..self }
    }

    #[inline(always)]
    pub fn fetch_share(&mut self) {
        let lines = self.share.min(self.lines_left);
        self.lines_left -= lines;
        for _ in 0..lines {
            prefetch(self.run.wrapping_add(self.offset));
            self.offset += LINE;
            if self.offset >= self.len {
                (self.run, self.offset) = (self.run.wrapping_add(self.stride), 0);
            }
        }
    }
}

/// Tensors that several loops go through side by side. Each loop fetches an equal share of what follows.
#[derive(Default)]
pub(super) struct Streams {
    /// Each with the bytes that a loop fetches for 64 elements.
    streams: Vec<(Lookahead, usize)>,
    loops: usize,
}

impl Streams {
    pub fn begin(&mut self, loops: usize) {
        self.streams.clear();
        self.loops = loops;
    }

    /// One whose elements have this size.
    pub fn add(&mut self, start: *const u8, size: usize) {
        self.streams.push((Lookahead(start), (64 * size).div_ceil(self.loops)));
    }

    /// For so many more elements of a loop.
    #[inline(always)]
    pub fn fetch(&mut self, elements: usize) {
        self.streams
            .iter_mut()
            .for_each(|(stream, bytes)| stream.fetch_bytes(elements * *bytes / 64));
    }
}
