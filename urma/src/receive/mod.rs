//! Posting to the receive side of a jetty.

mod list;
mod poster;

use std::mem::ManuallyDrop;
use std::sync::Arc;

use verbs_core::provider::AnyOperand;

pub(crate) use list::Unposted;
pub(crate) use poster::Poster;

use crate::queue::Jfr;
use crate::{Refused, Result};
use list::List;
use poster::plain_receive;

/// The receive side of a jetty.
pub(crate) struct Receiver {
    /// The JFR's poster if the JFR is this jetty's own, so that posting takes no lock. Otherwise it has no
    /// room, and so leaves every receive to the slow path.
    poster: ManuallyDrop<Poster>,
    is_own: bool,
    list: List,
    pub jfr: Arc<Jfr>,
}

impl Receiver {
    pub fn new(jfr: Arc<Jfr>, is_own: bool) -> Result<Self> {
        let poster = match is_own.then(|| jfr.poster.enter().take()).flatten() {
            Some(poster) => poster,
            None => jfr.idle_poster()?,
        };
        Ok(Self { poster: ManuallyDrop::new(poster), is_own, list: List::default(), jfr })
    }

    #[inline(always)]
    pub fn post<P: AnyOperand>(&mut self, sink: P, tag: u64) -> Result<(), Refused<P>> {
        match self.poster.requests.stage_plain(sink, &mut plain_receive(tag)) {
            // SAFETY: it was just staged.
            Ok(staged) => unsafe { self.poster.ring_plain(&staged) },
            Err(sink) => {
                // Apart from the fast path's result, which then stays out of memory.
                self.post_otherwise(sink, tag)?;
                Ok(())
            }
        }
    }

    #[inline(never)]
    fn post_otherwise<P: AnyOperand>(&mut self, sink: P, tag: u64) -> Result<(), Refused<P>> {
        if self.is_own { self.poster.post_any(sink, tag) } else { self.jfr.post(sink, tag) }
    }

    pub fn in_flight(&self) -> usize {
        if self.is_own { self.poster.requests.in_flight() } else { self.jfr.in_flight() }
    }
}

impl Drop for Receiver {
    fn drop(&mut self) {
        // SAFETY: it is not used again.
        let poster = unsafe { ManuallyDrop::take(&mut self.poster) };
        if self.is_own {
            // Its receives are free only once the JFR is deleted.
            *self.jfr.poster.enter() = Some(poster);
        }
    }
}
