//! The receives of a batch.
//!
//! Plain ones for a jetty's own receive queue are staged at once, and posted as one list. Any other
//! waits as it is, because staging it would let other users of the queue get in between.

use std::mem::ManuallyDrop;
use std::ptr;

use verbs_core::provider::{AnyOperand, AnyOrder, Cursor, Request, WorkQueue};

use super::{post_error, update_piece};
use crate::queue::Jfr;
use crate::{Error, Operation, Payload, Refused, Result, sys};

pub(super) type Unposted = Vec<(u64, Payload)>;

/// A receive of one piece, linked to the next frame. Only the id and the piece change.
#[derive(Clone, Copy, Default)]
#[repr(C)]
struct Frame {
    request: sys::urma_jfr_wr_t,
    piece: sys::urma_sge_t,
}

/// Its methods need the jetty's JFR, and the jetty borrowed uniquely since `restart`.
#[derive(Default)]
pub(super) struct Receives {
    /// Empty, or one for each receive that the queue can hold.
    frames: Vec<Frame>,
    staged: usize,
    waiting: Unposted,
}

/// Keeps the fast loop's state in registers, and stores it however the loop ends.
struct Staging<'a> {
    queue: &'a mut WorkQueue<AnyOrder>,
    cursor: Cursor,
    next: *mut Frame,
    list: &'a mut Receives,
}

impl Drop for Staging<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        // SAFETY: only this cursor has changed the queue, and `next` is within the frames.
        unsafe {
            self.queue.advance_to(self.cursor);
            self.list.staged = self.next.offset_from_unsigned(self.list.frames.as_ptr());
        }
    }
}

impl Receives {
    #[inline]
    pub fn restart(&mut self) {
        self.staged = 0;
        if !self.waiting.is_empty() {
            self.waiting.clear();
        }
    }

    #[inline]
    pub fn len(&self) -> usize {
        self.staged + self.waiting.len()
    }

    #[cold]
    fn make_frames(&mut self, depth: usize) {
        self.frames = vec![Frame::default(); depth];
        let first = self.frames.as_mut_ptr();
        // SAFETY: each frame is in the vector, which never grows.
        (0..depth).map(|index| first.wrapping_add(index)).for_each(|frame| unsafe {
            (*frame).request.src = sys::urma_sg_t { sge: &raw mut (*frame).piece, num_sge: 1 };
            (*frame).request.next = frame.add(1).cast();
        });
    }

    #[inline(always)]
    pub unsafe fn add<P: AnyOperand>(
        &mut self,
        jfr: Option<&Jfr>,
        mut sinks: impl Iterator<Item = (P, u64)>,
    ) -> Result<(), Refused<P>> {
        // SAFETY: the caller has the jetty to itself.
        let own =
            jfr.filter(|_| self.waiting.is_empty()).and_then(|jfr| unsafe { jfr.own_ledger() });
        if let Some(queue) = own {
            if self.frames.is_empty() {
                self.make_frames(queue.config().depth);
            }
            let next = self.frames.as_mut_ptr().wrapping_add(self.staged);
            let mut staging = Staging { cursor: queue.cursor(), queue, next, list: self };
            let (sink, tag) = loop {
                let Some((sink, tag)) = sinks.next() else { return Ok(()) };
                let mut request = ManuallyDrop::new(Request::new(Operation::Receive, tag));
                // SAFETY: nothing else changes the queue, which is full before the frames run out.
                unsafe {
                    match staging.queue.stage_plain_at(&mut staging.cursor, sink, &mut request) {
                        Ok(staged) => {
                            (*staging.next).request.user_ctx = staged.id;
                            update_piece(&staged, &raw mut (*staging.next).piece);
                            staging.next = staging.next.add(1);
                        }
                        Err(sink) => break (sink, tag),
                    }
                }
            };
            drop(staging);
            self.keep(jfr, sink, tag)?;
        }
        for (sink, tag) in sinks {
            self.keep(jfr, sink, tag)?;
        }
        Ok(())
    }

    #[inline(never)]
    fn keep<P: AnyOperand>(
        &mut self,
        jfr: Option<&Jfr>,
        sink: P,
        tag: u64,
    ) -> Result<(), Refused<P>> {
        let error = match jfr.map(Jfr::depth_and_posted) {
            None => Error::invalid("post", "a send queue cannot receive"),
            Some((depth, posted)) if posted + self.waiting.len() >= depth => Error::queue_full(),
            Some(_) => {
                self.waiting.push((tag, sink.into()));
                return Ok(());
            }
        };
        Err(Refused::new(error, Some(sink)))
    }

    /// Posts them all, or gives those that were not posted.
    #[inline]
    pub unsafe fn submit(&mut self, jfr: &Jfr) -> Result<(), (Error, Unposted)> {
        if let Some(last) = self.staged.checked_sub(1) {
            let first = self.frames.as_mut_ptr();
            // SAFETY: the frames up to the last are staged, and linked in order.
            unsafe {
                let next = ptr::replace(&raw mut (*first.add(last)).request.next, ptr::null_mut());
                let posted = jfr.ring(first.cast());
                (*first.add(last)).request.next = next;
                posted.map_err(|(code, bad)| self.refusal(jfr, code, bad))?;
            }
            self.staged = 0;
        }
        // SAFETY: passed on from the caller.
        if self.waiting.is_empty() { Ok(()) } else { unsafe { self.post_waiting(jfr) } }
    }

    #[cold]
    unsafe fn refusal(
        &mut self,
        jfr: &Jfr,
        code: i32,
        bad: *mut sys::urma_jfr_wr_t,
    ) -> (Error, Unposted) {
        let first = self.frames.as_ptr();
        let named = (0..self.staged).find(|&index| ptr::addr_eq(first.wrapping_add(index), bad));
        // SAFETY: the device has nothing from the rejected receive on. If it names none, all stay.
        let unposted = unsafe { self.withdraw(jfr, named.unwrap_or(self.staged)) };
        (post_error("urma_post_jfr_wr", code), unposted)
    }

    #[inline(never)]
    unsafe fn post_waiting(&mut self, jfr: &Jfr) -> Result<(), (Error, Unposted)> {
        let mut waiting = self.waiting.drain(..);
        while let Some((tag, sink)) = waiting.next() {
            // SAFETY: a jetty's JFR is open.
            if let Err((error, sink)) = unsafe { jfr.post(sink, tag) }.map_err(Refused::into_parts)
            {
                return Err((
                    error,
                    sink.map(|sink| (tag, sink)).into_iter().chain(waiting).collect(),
                ));
            }
        }
        Ok(())
    }

    /// Takes back the staged receives from `first` on, which the device must not have, and all that
    /// wait.
    pub unsafe fn withdraw(&mut self, jfr: &Jfr, first: usize) -> Unposted {
        let (staged, mut withdrawn) = (std::mem::take(&mut self.staged), Vec::new());
        // SAFETY: the caller has the jetty to itself, and they are taken back newest first.
        unsafe {
            if let Some(queue) = jfr.own_ledger() {
                let ids =
                    self.frames[first..staged].iter().rev().map(|frame| frame.request.user_ctx);
                withdrawn.extend(ids.map(|id| queue.withdraw(id)));
            }
        }
        withdrawn.reverse();
        withdrawn.append(&mut self.waiting);
        withdrawn
    }
}
