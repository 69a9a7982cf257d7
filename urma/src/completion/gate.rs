//! The lock that keeps polling apart from posting and deletion.
//!
//! liburma's own locks leave gaps: a poll moves a send queue's index and reads the table of jetties
//! outside them. A gate is held for one C call, so it spins as liburma's locks do, and an uncontended
//! pass costs one swap and one store. Waiters back off to sleep, since a deletion can be slow.
//! An async task does not wait a slow deletion out: its poll finds nothing, and its post is refused as
//! back-pressure.

use std::cell::UnsafeCell;
use std::ops::{Deref, DerefMut};
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use verbs_core::provider::{Backoff, Deadline, is_on_runtime};

/// How long a task waits for a deletion before it counts as slow, and how often it then looks again.
pub(super) const RECHECK: Duration = Duration::from_millis(1);

#[derive(Default)]
pub(crate) struct Gate<T> {
    is_shut: AtomicBool,
    is_deleting: AtomicBool,
    is_slow: AtomicBool,
    value: UnsafeCell<T>,
}

// SAFETY: the value is reached only through the one `Pass`.
unsafe impl<T: Send> Sync for Gate<T> {}

impl<T> Gate<T> {
    #[inline(always)]
    pub fn enter(&self) -> Pass<'_, T> {
        if self.is_shut.swap(true, Ordering::Acquire) {
            self.wait();
        }
        Pass(self, std::marker::PhantomData)
    }

    /// Like `enter`, but an async task gets `None` during a slow deletion.
    #[inline(always)]
    pub fn enter_promptly(&self) -> Option<Pass<'_, T>> {
        let is_in = !self.is_shut.swap(true, Ordering::Acquire) || self.wait_briefly();
        is_in.then(|| Pass(self, std::marker::PhantomData))
    }

    /// Marks the holder's next call as one that may be slow, or with `false` as over.
    pub fn set_deleting(&self, is_deleting: bool) {
        self.is_slow.store(false, Ordering::Relaxed);
        self.is_deleting.store(is_deleting, Ordering::Relaxed);
    }

    #[cold]
    #[inline(never)]
    fn wait_briefly(&self) -> bool {
        let (mut backoff, mut patience) = (Backoff::default(), None);
        while self.is_shut.load(Ordering::Relaxed) || self.is_shut.swap(true, Ordering::Acquire) {
            if self.is_deleting.load(Ordering::Relaxed) && is_on_runtime() {
                let patience = patience.get_or_insert_with(|| Deadline::after(Some(RECHECK)));
                if self.is_slow.load(Ordering::Relaxed) || patience.has_passed() {
                    self.is_slow.store(true, Ordering::Relaxed);
                    return false;
                }
            }
            backoff.pause(Deadline::after(None));
        }
        true
    }

    #[cold]
    #[inline(never)]
    fn wait(&self) {
        let mut backoff = Backoff::default();
        while self.is_shut.load(Ordering::Relaxed) || self.is_shut.swap(true, Ordering::Acquire) {
            backoff.pause(Deadline::after(None));
        }
    }
}

pub(crate) struct Pass<'a, T>(&'a Gate<T>, std::marker::PhantomData<&'a mut T>);

impl<T> Deref for Pass<'_, T> {
    type Target = T;

    #[inline(always)]
    fn deref(&self) -> &T {
        // SAFETY: there is one pass at a time.
        unsafe { &*self.0.value.get() }
    }
}

impl<T> DerefMut for Pass<'_, T> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut T {
        // SAFETY: there is one pass at a time, and it is borrowed uniquely.
        unsafe { &mut *self.0.value.get() }
    }
}

impl<T> Drop for Pass<'_, T> {
    #[inline(always)]
    fn drop(&mut self) {
        self.0.is_shut.store(false, Ordering::Release);
    }
}
