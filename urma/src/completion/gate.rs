//! The lock that keeps polling apart from posting and deletion.
//!
//! liburma's own locks leave gaps: a poll moves a send queue's index and reads the table of jetties
//! outside them. A gate is held for one C call, so it spins as liburma's locks do, and an uncontended
//! pass costs one swap and one store. Waiters back off to sleep, since a deletion can be slow.

use std::cell::UnsafeCell;
use std::ops::{Deref, DerefMut};
use std::sync::atomic::{AtomicBool, Ordering};

use verbs_core::provider::{Backoff, Deadline};

#[derive(Default)]
pub(crate) struct Gate<T> {
    is_shut: AtomicBool,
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
