//! The library's functions. Every `unsafe fn` here has the contract of the C function it serves.

mod addrinfo;
mod connect;
mod events;
mod identifiers;
mod multicast;
mod queues;
mod table;

use std::net::SocketAddr;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, MutexGuard};

use ibverbs_sys::{Library, rdma_cm_id, socket_address};
use libc::{EINVAL, sockaddr};
pub(super) use table::functions;

use super::state::State;
use super::{Key, Manager, Misuse, Outcome, handle};

/// A call under way.
#[derive(Clone, Copy)]
struct Call<'a> {
    manager: &'a Arc<Manager>,
    name: &'static str,
}

/// A call under way on a live identifier.
#[derive(Clone, Copy)]
struct IdCall<'a> {
    call: Call<'a>,
    key: Key,
    raw: *mut rdma_cm_id,
}

impl<'a> std::ops::Deref for IdCall<'a> {
    type Target = Call<'a>;

    fn deref(&self) -> &Call<'a> {
        &self.call
    }
}

impl<'a> Call<'a> {
    /// Counts the call, fails it if the test has asked for that, and keeps a panic out of C.
    fn run<T>(
        manager: &'a Arc<Manager>,
        name: &'static str,
        body: impl FnOnce(Self) -> Outcome<T>,
    ) -> Outcome<T> {
        let attempt = || manager.host.enter(name).and_then(|()| body(Self { manager, name }));
        catch_unwind(AssertUnwindSafe(attempt)).unwrap_or(Err(libc::EIO))
    }

    /// As `run`, in the manager that gave out `record`.
    fn on<R, T>(
        record: *mut R,
        name: &'static str,
        body: impl FnOnce(Call, Key) -> Outcome<T>,
    ) -> Outcome<T> {
        let Some((manager, key)) = handle::owner(record) else {
            eprintln!("rdma-mock: {name}: {record:p} is not an object of the library's");
            return Err(EINVAL);
        };
        Call::run(&manager, name, |call| body(call, key))
    }

    fn state(&self) -> MutexGuard<'a, State> {
        self.manager.state()
    }

    fn verbs(&self) -> Outcome<Library> {
        self.manager.host.verbs().ok_or(libc::ENODEV)
    }

    fn report(&self, misuse: Misuse, what: impl Into<String>) {
        self.manager.host.report(misuse, self.name, what.into());
    }

    fn refuse<T>(&self, misuse: Misuse, what: impl Into<String>) -> Outcome<T> {
        self.report(misuse, what);
        Err(EINVAL)
    }

    fn required<T>(&self, pointer: *mut T, what: &str) -> Outcome<*mut T> {
        match pointer.is_null() {
            true => self.refuse(Misuse::WouldCrash, format!("{what} is null")),
            false => Ok(pointer),
        }
    }

    fn id(self, key: Key) -> Outcome<IdCall<'a>> {
        let raw = self.state().id(key).map(|id| id.raw());
        match raw {
            Ok(raw) => Ok(IdCall { call: self, key, raw }),
            Err(_) => {
                self.refuse(Misuse::DeadHandle, format!("rdma_cm_id {key} has been destroyed"))
            }
        }
    }
}

impl IdCall<'_> {
    /// For the calls in which the real library follows `id->verbs` unchecked.
    fn require_device(&self) -> Outcome {
        // SAFETY: the identifier is live.
        if unsafe { (*self.raw).verbs }.is_null() {
            let key = self.key;
            return self.refuse(Misuse::WouldCrash, format!("rdma_cm_id {key} has no device yet"));
        }
        Ok(())
    }
}

unsafe fn ip_address(address: *const sockaddr) -> Outcome<SocketAddr> {
    // SAFETY: the caller keeps the C contract.
    unsafe { socket_address::from_c(address) }.ok_or(EINVAL)
}
