//! The event channel (JFCE) of one completion queue.

use std::os::fd::BorrowedFd;
use std::ptr;

use rdma_sys_support::errno;
use verbs_core::provider::set_nonblocking;

use crate::call::{Raw, pointer, status};
use crate::{Context, Error, Result, sys};

/// The kernel's own code for an interrupted call, which the driver lets through.
const ERESTARTSYS: i32 = 512;

pub(crate) struct Channel {
    pub raw: Raw<sys::urma_jfce_t>,
    context: Context,
}

impl Channel {
    pub fn new(context: &Context) -> Result<Self> {
        // SAFETY: the context is live.
        let raw = pointer("urma_create_jfce", || unsafe {
            context.library().urma_create_jfce(context.as_raw())
        })?;
        let channel = Self { raw, context: context.clone() };
        set_nonblocking(channel.fd())?;
        Ok(channel)
    }

    pub fn fd(&self) -> BorrowedFd<'_> {
        // SAFETY: a JFCE's descriptor is set once, and stays open as long as the JFCE.
        unsafe { BorrowedFd::borrow_raw((*self.raw.get()).fd) }
    }

    /// Takes every pending event. None is left unacknowledged, so no deletion can block on one.
    pub fn acknowledge_all(&self) -> Result<()> {
        let library = self.context.library();
        loop {
            let mut jfc = ptr::null_mut();
            // SAFETY: the JFCE is live, and there is room for the one event asked for.
            match errno::capture(|| unsafe {
                library.urma_wait_jfc(self.raw.get(), 1, 0, &mut jfc)
            }) {
                (0, _) | (..0, libc::EAGAIN) => return Ok(()),
                (..0, libc::EINTR | ERESTARTSYS) => {}
                (..0, errno) => return Err(Error::os("urma_wait_jfc", errno)),
                // The driver counts calls, not events, so each event gets a call of its own.
                // SAFETY: the event names the channel's one JFC, which outlives this borrow.
                _ => unsafe { library.urma_ack_jfc(&mut jfc, &mut 1, 1) },
            }
        }
    }
}

impl Drop for Channel {
    fn drop(&mut self) {
        // SAFETY: its JFC is deleted or was never made.
        let code = unsafe { self.context.library().urma_delete_jfce(self.raw.get()) };
        self.context.leak_unless("an event channel", status("urma_delete_jfce", code));
    }
}
