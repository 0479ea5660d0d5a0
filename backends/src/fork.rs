//! Statics that survive a fork. A forked child has only one of its parent's threads, so it would wait
//! for ever on a lock that another held.

use std::ptr;
use std::sync::atomic::{AtomicPtr, Ordering};

use samebits_core::host::process_id;

/// A value that is read without a lock. Those that it had before are never freed.
pub struct Published<T>(AtomicPtr<T>);

impl<T: Send + Sync + 'static> Published<T> {
    /// Without a value.
    pub const fn empty() -> Self {
        Self(AtomicPtr::new(ptr::null_mut()))
    }

    /// The latest value.
    pub fn get(&self) -> Option<&'static T> {
        // SAFETY: the pointer is null, or `replace` has leaked its target, which is never written again.
        unsafe { self.0.load(Ordering::Acquire).as_ref() }
    }

    /// Publishes `new`, unless another thread has replaced `old` first.
    pub fn replace(&self, old: Option<&'static T>, new: T) {
        let (old, new) = (old.map_or(ptr::null(), ptr::from_ref), Box::into_raw(Box::new(new)));
        let _ = self.0.compare_exchange(old.cast_mut(), new, Ordering::AcqRel, Ordering::Acquire);
    }
}

/// A value that starts as its default in each process.
pub struct PerProcess<T>(Published<(u32, T)>);

impl<T: Default + Send + Sync + 'static> PerProcess<T> {
    /// Before any process has used it.
    pub const fn unused() -> Self {
        Self(Published::empty())
    }

    /// This process's value.
    pub fn get(&self) -> &'static T {
        loop {
            match self.0.get() {
                Some((process, value)) if *process == process_id() => return value,
                inherited => self.0.replace(inherited, (process_id(), T::default())),
            }
        }
    }
}
