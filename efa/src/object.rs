//! Owning a libfabric object, and taking turns to call into its domain.

use std::cell::UnsafeCell;
use std::ffi::c_int;
use std::ops::{Deref, DerefMut};
use std::ptr::{NonNull, null_mut};
use std::sync::{Arc, Mutex, MutexGuard};

use efa_sys::fi_close;
use verbs_core::provider::lock;

use crate::error::check;
use crate::{Error, Result};

/// An object whose record starts with a `fid`. Its owner closes it, or leaks its parents.
pub(crate) struct Object<T>(*mut T);

// SAFETY: libfabric objects belong to no thread, and calls on them take the domain's turn.
unsafe impl<T> Send for Object<T> {}
// SAFETY: a shared reference only gives the address.
unsafe impl<T> Sync for Object<T> {}

impl<T> Object<T> {
    pub const CLOSED: Self = Self(null_mut());

    /// Runs a call that gives a status and, through its argument, a new object.
    pub fn open(call: &'static str, open: impl FnOnce(&mut *mut T) -> c_int) -> Result<Self> {
        let mut raw = null_mut();
        check(call, open(&mut raw))?;
        NonNull::new(raw).map(|raw| Self(raw.as_ptr())).ok_or_else(|| Error::os(call, 0))
    }

    /// A second name for an object that something else closes.
    pub fn alias(raw: *mut T) -> Self {
        Self(raw)
    }

    /// Null once it is closed.
    #[inline(always)]
    pub fn as_ptr(&self) -> *mut T {
        self.0
    }

    /// Closes it, unless it is closed already.
    ///
    /// # Safety
    ///
    /// The caller must have the domain's turn, and nothing may use the object afterwards.
    pub unsafe fn close(&mut self) -> Result<()> {
        if !self.0.is_null() {
            // SAFETY: the object is open, and starts with its `fid`.
            check("fi_close", unsafe { fi_close(self.0.cast()) })?;
            self.0 = null_mut();
        }
        Ok(())
    }
}

/// A value behind a lock that it shares with the rest of its domain.
///
/// EFA loses completions and crashes under concurrent calls even when it claims to be thread-safe,
/// so every call into a domain is made with this lock held: that is the domain's turn. Nothing that
/// may run a user's code or take the turn again (a payload, a hold, a peer) is dropped meanwhile.
pub(crate) struct Serial<T> {
    turn: Arc<Mutex<()>>,
    value: UnsafeCell<T>,
}

// SAFETY: the lock gives one thread at a time access to the value.
unsafe impl<T: Send> Sync for Serial<T> {}

pub(crate) struct Turn<'a, T> {
    value: &'a mut T,
    _guard: MutexGuard<'a, ()>,
}

impl<T> Serial<T> {
    pub fn new(value: T) -> Self {
        Self { turn: Arc::default(), value: UnsafeCell::new(value) }
    }

    /// Another value behind the same lock.
    pub fn beside<U>(&self, value: U) -> Serial<U> {
        Serial { turn: self.turn.clone(), value: UnsafeCell::new(value) }
    }

    #[inline(always)]
    pub fn lock(&self) -> Turn<'_, T> {
        let guard = lock(&self.turn);
        // SAFETY: the lock is held for as long as the borrow lasts.
        Turn { value: unsafe { &mut *self.value.get() }, _guard: guard }
    }
}

impl<T> Deref for Turn<'_, T> {
    type Target = T;

    #[inline(always)]
    fn deref(&self) -> &T {
        self.value
    }
}

impl<T> DerefMut for Turn<'_, T> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut T {
        self.value
    }
}
