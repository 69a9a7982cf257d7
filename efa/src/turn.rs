//! Taking turns to call into a domain.

use std::cell::UnsafeCell;
use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};
use std::sync::Arc;

use verbs_core::provider::{Gate, Pass};

/// A value behind a lock that it shares with the rest of its domain.
///
/// EFA loses completions and crashes under concurrent calls even when it claims to be thread-safe,
/// so every call into a domain is made with this lock held: that is the domain's turn. Nothing that
/// may run a user's code or take the turn again (a payload, a hold, a peer) is dropped meanwhile.
pub(crate) struct Serial<T> {
    gate: Arc<Gate<()>>,
    value: UnsafeCell<T>,
}

// SAFETY: the gate gives one thread at a time access to the value.
unsafe impl<T: Send> Sync for Serial<T> {}
// A panic leaves the value as consistent as it would behind a mutex whose poison is ignored.
impl<T> std::panic::RefUnwindSafe for Serial<T> {}
impl<T> std::panic::UnwindSafe for Serial<T> {}

pub(crate) struct Turn<'a, T> {
    /// A `&mut T` would claim the value until `drop(turn)` returns, which is after the release.
    value: &'a UnsafeCell<T>,
    _pass: Pass<'a, ()>,
    borrow: PhantomData<&'a mut T>,
}

impl<T> Serial<T> {
    pub fn new(value: T) -> Self {
        Self { gate: Arc::default(), value: UnsafeCell::new(value) }
    }

    /// Another value behind the same lock.
    pub fn beside<U>(&self, value: U) -> Serial<U> {
        Serial { gate: self.gate.clone(), value: UnsafeCell::new(value) }
    }

    /// For control calls, which may be slow.
    pub fn lock(&self) -> Turn<'_, T> {
        self.turn(self.gate.enter_for_control())
    }

    /// For a post, unless somebody has the turn.
    #[inline(always)]
    pub fn try_enter(&self) -> Option<Turn<'_, T>> {
        self.gate.try_enter().map(|pass| self.turn(pass))
    }

    /// For a post or a poll. During a slow control call it gives `None`, if `must_not_block`.
    #[inline(always)]
    pub fn enter_promptly(&self, must_not_block: impl Fn() -> bool) -> Option<Turn<'_, T>> {
        self.gate.enter_promptly(must_not_block).map(|pass| self.turn(pass))
    }

    /// For a poll whose caller has chosen to wait.
    pub fn enter(&self) -> Turn<'_, T> {
        self.turn(self.gate.enter())
    }

    #[inline(always)]
    fn turn<'a>(&'a self, pass: Pass<'a, ()>) -> Turn<'a, T> {
        Turn { value: &self.value, _pass: pass, borrow: PhantomData }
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
