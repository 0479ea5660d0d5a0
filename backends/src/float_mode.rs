//! Other libraries switch on flush-to-zero, which would change our bits.

#[cfg(target_arch = "x86_64")]
mod register {
    use std::arch::asm;

    /// All exceptions masked, rounding to nearest, and subnormals kept.
    pub const DEFAULT: u32 = 0x1F80;

    pub fn replace(mode: u32) -> u32 {
        let mut old = 0u32;
        // SAFETY: both addresses are of live locals, and the mode is the default or one that was read here.
        unsafe {
            asm!("stmxcsr [{}]", "ldmxcsr [{}]", in(reg) &mut old, in(reg) &mode, options(nostack))
        };
        old
    }
}

#[cfg(target_arch = "aarch64")]
mod register {
    use std::arch::asm;

    pub const DEFAULT: u32 = 0;

    pub fn replace(mode: u32) -> u32 {
        let old: u64;
        // SAFETY: it touches only FPCR, and the mode is the default or one that was read here.
        unsafe {
            asm!("mrs {}, fpcr", "msr fpcr, {}", out(reg) old, in(reg) u64::from(mode), options(nostack))
        };
        old as u32
    }
}

#[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
mod register {
    pub const DEFAULT: u32 = 0;

    pub fn replace(mode: u32) -> u32 {
        mode
    }
}

/// Runs `work` in the mode that Rust assumes, and then restores the caller's. Threads that `work` starts
/// inherit that mode.
pub fn with_default<T>(work: impl FnOnce() -> T) -> T {
    struct Restore(u32);
    impl Drop for Restore {
        fn drop(&mut self) {
            register::replace(self.0);
        }
    }
    let _restore = Restore(register::replace(register::DEFAULT));
    // Opaque, so that no arithmetic moves out from between the two switches.
    std::hint::black_box(std::hint::black_box(work)())
}
