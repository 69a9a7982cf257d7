//! A lock for sections as short as one post.

use std::cell::UnsafeCell;
use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};
use std::sync::atomic::{AtomicBool, Ordering};

use crate::wait::{Backoff, Deadline};

/// Uncontended, it costs one swap and one store, where a `Mutex` would cost as much as the post.
/// A waiter spins, then yields, then sleeps.
#[repr(C)]
pub(super) struct Latch<T> {
    is_held: AtomicBool,
    value: UnsafeCell<T>,
}

// SAFETY: the value is reached only through the one `Held`.
unsafe impl<T: Send> Sync for Latch<T> {}

impl<T> Latch<T> {
    pub fn new(value: T) -> Self {
        Self { is_held: AtomicBool::new(false), value: UnsafeCell::new(value) }
    }

    #[inline(always)]
    pub fn lock(&self) -> Held<'_, T> {
        if self.is_held.swap(true, Ordering::Acquire) {
            wait(&self.is_held);
        }
        Held(self, PhantomData)
    }
}

#[cold]
#[inline(never)]
fn wait(is_held: &AtomicBool) {
    let mut backoff = Backoff::default();
    while is_held.load(Ordering::Relaxed) || is_held.swap(true, Ordering::Acquire) {
        backoff.pause(Deadline::after(None));
    }
}

pub(super) struct Held<'a, T>(&'a Latch<T>, PhantomData<&'a mut T>);

impl<'a, T> Held<'a, T> {
    #[inline(always)]
    pub fn latch(&self) -> &'a Latch<T> {
        self.0
    }
}

impl<T> Deref for Held<'_, T> {
    type Target = T;

    #[inline(always)]
    fn deref(&self) -> &T {
        // SAFETY: there is one holder at a time.
        unsafe { &*self.0.value.get() }
    }
}

impl<T> DerefMut for Held<'_, T> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut T {
        // SAFETY: there is one holder at a time, and it is borrowed uniquely.
        unsafe { &mut *self.0.value.get() }
    }
}

impl<T> Drop for Held<'_, T> {
    #[inline(always)]
    fn drop(&mut self) {
        self.0.is_held.store(false, Ordering::Release);
    }
}
