//! Finding calls that overlap where a `lock_free` queue leaves it to the program to keep them apart.
//!
//! The engine's lock would hide such a race, so each call counts itself in before it takes the lock.
//! The count is in the record's `handle`, which only the real kernel has a use for.

use std::sync::atomic::{AtomicU64, Ordering};

use urma_sys::*;

use super::enter;
use crate::Rule;
use crate::engine::{Handle, Object, Owner, Result, State};

const SHARED: u64 = 1;
const EXCLUSIVE: u64 = 1 << 32;

/// A call's claim on one lock-free object.
#[derive(Default)]
struct Claim {
    held: Option<(*mut u64, u64)>,
    clashed: bool,
}

impl Claim {
    unsafe fn new(lock_free: u32, count: *mut u64, weight: u64) -> Self {
        if lock_free == 0 {
            return Self::default();
        }
        let others = AtomicU64::from_ptr(count).fetch_add(weight, Ordering::Relaxed);
        let clashed = others >= EXCLUSIVE || (weight == EXCLUSIVE && others > 0);
        Self { held: Some((count, weight)), clashed }
    }

    unsafe fn of_jfc(jfc: *mut urma_jfc_t, weight: u64) -> Self {
        Self::new((*jfc).jfc_cfg.flag.lock_free(), &raw mut (*jfc).handle, weight)
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        if let Some((count, weight)) = self.held {
            // SAFETY: even a deleted object stays allocated.
            unsafe { AtomicU64::from_ptr(count) }.fetch_sub(weight, Ordering::Relaxed);
        }
    }
}

/// A C record that says whether it is lock-free, and which JFC it completes on.
pub(super) trait Queue {
    unsafe fn parts(this: *mut Self) -> (u32, *mut u64, *mut urma_jfc_t);
}

macro_rules! queues {
    ($($record:ty: $($config:ident).+;)*) => {$(
        impl Queue for $record {
            unsafe fn parts(this: *mut Self) -> (u32, *mut u64, *mut urma_jfc_t) {
                let config = &raw const (*this)$(.$config)+;
                ((*config).flag.lock_free(), &raw mut (*this).handle, (*config).jfc)
            }
        }
    )*};
}

queues! {
    urma_jetty_t: jetty_cfg.jfs_cfg;
    urma_jfs_t: jfs_cfg;
    urma_jfr_t: jfr_cfg;
}

/// The claims of one call.
#[derive(Default)]
pub(super) struct Section([Claim; 2]);

impl Section {
    /// Polling moves the JFC's index, and those of its queues.
    #[inline]
    pub unsafe fn poll(jfc: *mut urma_jfc_t) -> Self {
        Owner::of(jfc)
            .map_or_else(Self::default, |_| Self([Claim::of_jfc(jfc, EXCLUSIVE), Claim::default()]))
    }

    #[inline]
    pub unsafe fn post<Q: Queue>(queue: *mut Q) -> Self {
        let Some((1, count, jfc)) = Owner::of(queue).map(|_| Q::parts(queue)) else {
            return Self::default();
        };
        Self([Claim::new(1, count, EXCLUSIVE), Claim::of_jfc(jfc, SHARED)])
    }

    /// Deletion rewrites the JFC's ring.
    pub unsafe fn delete<Q: Queue>(queue: *mut Q) -> Self {
        Owner::of(queue).map_or_else(Self::default, |_| Self::poll(Q::parts(queue).2))
    }

    #[inline]
    pub fn check(&self, state: &mut State, object: Owner) {
        if self.0.iter().any(|claim| claim.clashed) {
            let detail = "it is lock_free, and another thread is using it or its JFC";
            state.violation(Rule::Crash, object, detail);
        }
    }

    /// Runs a C function within the section.
    #[inline]
    pub unsafe fn enter<T: Object, R>(
        self,
        name: &'static str,
        pointer: *const T::C,
        body: impl FnOnce(&mut State, Handle<T>) -> Result<R>,
    ) -> Result<R> {
        enter(name, pointer, |state, object: Handle<T>| {
            self.check(state, object.owner());
            body(state, object)
        })
    }
}
