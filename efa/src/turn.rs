//! Taking turns to call into a domain.

use std::cell::UnsafeCell;
use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};

const FREE: u32 = 0;
const HELD: u32 = 1;
/// Held, and another thread may be asleep on it.
const WANTED: u32 = 2;

/// A futex lock. Every post takes it, and the poisoning of `std`'s would double its cost.
#[derive(Default)]
struct Lock(AtomicU32);

impl Lock {
    #[inline(always)]
    fn acquire(&self) {
        if self.0.swap(HELD, Ordering::Acquire) != FREE {
            self.wait();
        }
    }

    /// The swap in `acquire` may have erased `WANTED`, so every way out of here sets it again.
    #[cold]
    #[inline(never)]
    fn wait(&self) {
        const SPINS: usize = 100;
        for _ in (0..SPINS).take_while(|_| self.0.load(Ordering::Relaxed) != FREE) {
            std::hint::spin_loop();
        }
        while self.0.swap(WANTED, Ordering::Acquire) != FREE {
            self.futex(libc::FUTEX_WAIT, WANTED);
        }
    }

    #[inline(always)]
    fn release(&self) {
        if self.0.swap(FREE, Ordering::Release) == WANTED {
            self.futex(libc::FUTEX_WAKE, 1);
        }
    }

    #[cold]
    #[inline(never)]
    fn futex(&self, operation: libc::c_int, value: u32) {
        let (operation, for_ever) = (operation | libc::FUTEX_PRIVATE_FLAG, std::ptr::null::<()>());
        // SAFETY: the word is valid, and neither operation writes to it.
        unsafe { libc::syscall(libc::SYS_futex, self.0.as_ptr(), operation, value, for_ever) };
    }
}

/// A value behind a lock that it shares with the rest of its domain.
///
/// EFA loses completions and crashes under concurrent calls even when it claims to be thread-safe,
/// so every call into a domain is made with this lock held: that is the domain's turn. Nothing that
/// may run a user's code or take the turn again (a payload, a hold, a peer) is dropped meanwhile.
pub(crate) struct Serial<T> {
    lock: Arc<Lock>,
    value: UnsafeCell<T>,
}

// SAFETY: the lock gives one thread at a time access to the value.
unsafe impl<T: Send> Sync for Serial<T> {}
// A panic leaves the value as consistent as it would behind a mutex whose poison is ignored.
impl<T> std::panic::RefUnwindSafe for Serial<T> {}

pub(crate) struct Turn<'a, T> {
    /// A `&mut T` would claim the value until `drop(turn)` returns, which is after the release.
    value: &'a UnsafeCell<T>,
    lock: &'a Lock,
    borrow: PhantomData<&'a mut T>,
}

impl<T> Serial<T> {
    pub fn new(value: T) -> Self {
        Self { lock: Arc::default(), value: UnsafeCell::new(value) }
    }

    /// Another value behind the same lock.
    pub fn beside<U>(&self, value: U) -> Serial<U> {
        Serial { lock: self.lock.clone(), value: UnsafeCell::new(value) }
    }

    #[inline(always)]
    pub fn lock(&self) -> Turn<'_, T> {
        let lock = &*self.lock;
        lock.acquire();
        Turn { value: &self.value, lock, borrow: PhantomData }
    }
}

impl<T> Drop for Turn<'_, T> {
    #[inline(always)]
    fn drop(&mut self) {
        self.lock.release();
    }
}

impl<T> Deref for Turn<'_, T> {
    type Target = T;

    #[inline(always)]
    fn deref(&self) -> &T {
        // SAFETY: the lock is held for as long as the borrow lasts.
        unsafe { &*self.value.get() }
    }
}

impl<T> DerefMut for Turn<'_, T> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut T {
        // SAFETY: the lock is held, and this borrow of its one holder is unique.
        unsafe { &mut *self.value.get() }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn threads_take_turns_and_none_sleeps_for_ever() {
        let total = Serial::new(0);
        std::thread::scope(|scope| {
            for _ in 0..6 {
                scope.spawn(|| {
                    for round in 0..20_000 {
                        let mut total = total.lock();
                        let before = *total;
                        if round % 500 == 0 {
                            std::thread::yield_now();
                        }
                        *total = before + 1;
                    }
                });
            }
        });
        assert_eq!(*total.lock(), 120_000);
    }
}
