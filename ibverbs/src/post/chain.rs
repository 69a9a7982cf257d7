//! Lists of C requests.

use std::ffi::c_int;
use std::ptr::{self, null_mut};

use verbs_core::provider::{Discipline, Span, Staged};

use super::{Head, Poster, WorkRequest, point};
use crate::{Payload, Refused, Result};

/// Room for a whole queue's requests, each linked to the next. It is allocated on first use.
#[derive(Default)]
pub(super) struct Chain<W> {
    requests: Vec<W>,
    /// The queue's limit on pieces, for each request.
    spans: Vec<Span>,
}

impl<Q, W: WorkRequest, D: Discipline> Poster<Q, W, D> {
    /// Starts a list.
    #[inline(always)]
    pub fn start_list(&mut self) -> Pending<'_, Q, W, D> {
        if self.chain.requests.is_empty() {
            self.allocate_chain();
        }
        Pending { end: self.chain.requests.as_mut_ptr(), poster: self }
    }

    #[cold]
    fn allocate_chain(&mut self) {
        let config = self.requests.config();
        self.chain.requests = vec![W::default(); config.depth];
        self.chain.spans = vec![Span::default(); config.depth * config.max_pieces];
        let first = self.chain.requests.as_mut_ptr();
        for index in 0..config.depth {
            // SAFETY: both are within the vector, or one past its end.
            unsafe { (*first.add(index).cast::<Head>()).next = first.add(index + 1).cast() };
        }
    }

    /// Copies pieces that the next `stage` would overwrite, and points `entry` at the copy.
    ///
    /// # Safety
    ///
    /// `entry` must be in the chain, and `staged` the last request staged.
    pub(super) unsafe fn keep_pieces(&mut self, entry: *mut W, staged: Staged) {
        // SAFETY: passed on from the caller. The ledger keeps a request within `max_pieces`.
        unsafe {
            let index = entry.offset_from_unsigned(self.chain.requests.as_ptr());
            let spans =
                self.chain.spans.as_mut_ptr().add(index * self.requests.config().max_pieces);
            ptr::copy_nonoverlapping(staged.spans, spans, staged.count);
            point(entry, &Staged { spans, ..staged });
        }
    }

    /// Takes the requests in `start..end` back, and gives them in order.
    ///
    /// # Safety
    ///
    /// They must be in the chain and be the last ones staged, and the device must have none of them.
    #[cold]
    #[inline(never)]
    unsafe fn withdraw(&mut self, start: *mut W, mut end: *mut W) -> Vec<(u64, Payload)> {
        let mut withdrawn = Vec::new();
        while end != start {
            // SAFETY: passed on from the caller, and the newest goes first.
            unsafe {
                end = end.sub(1);
                withdrawn.push(self.requests.withdraw((*end.cast::<Head>()).id));
            }
        }
        withdrawn.reverse();
        withdrawn
    }

    /// # Safety
    ///
    /// Posting the chain's requests up to `end`, the last ones staged, must have given `code` and `bad`.
    #[cold]
    #[inline(never)]
    unsafe fn list_refusal(&mut self, end: *mut W, code: c_int, bad: *mut W) -> Unposted {
        let first = self.chain.requests.as_mut_ptr();
        let mut entries =
            (0..).map(|index| first.wrapping_add(index)).take_while(|&entry| entry != end);
        let unposted = match entries.find(|&entry| entry == bad) {
            // SAFETY: the driver has nothing from the request that it names on.
            Some(named) => unsafe { self.withdraw(named, end) },
            None => {
                self.requests.hold();
                Vec::new()
            }
        };
        Refused::new(self.error(code), Some(unposted))
    }
}

/// The tags and payloads of the requests that a list did not post.
pub(crate) type Unposted = Refused<Vec<(u64, Payload)>>;

/// Requests that are staged and not yet posted. Dropping it withdraws them.
///
/// None of them can complete yet, so the ledger is full before the chain is.
pub(crate) struct Pending<'a, Q, W: WorkRequest, D: Discipline> {
    pub(super) poster: &'a mut Poster<Q, W, D>,
    /// The entry for the next request that is staged.
    pub(super) end: *mut W,
}

impl<Q, W: WorkRequest, D: Discipline> Pending<'_, Q, W, D> {
    #[inline(always)]
    pub fn len(&self) -> usize {
        (self.end.addr() - self.poster.chain.requests.as_ptr().addr()) / size_of::<W>()
    }

    /// Empties the list, and gives where it began and ended.
    #[inline(always)]
    fn take(&mut self) -> (*mut W, *mut W) {
        let first = self.poster.chain.requests.as_mut_ptr();
        (first, std::mem::replace(&mut self.end, first))
    }

    #[inline(always)]
    pub fn submit(&mut self) -> Result<(), Unposted> {
        let (first, end) = self.take();
        if first == end {
            return Ok(());
        }
        let mut bad = null_mut();
        // SAFETY: each entry before `end` describes a staged request, and the last one ends the list.
        unsafe {
            let last = end.sub(1).cast::<Head>();
            (*last).next = null_mut();
            let code = (self.poster.post)(self.poster.raw.get(), first, &mut bad);
            (*last).next = end.cast();
            if code == 0 { Ok(()) } else { Err(self.poster.list_refusal(end, code, bad)) }
        }
    }

    #[inline(always)]
    pub fn withdraw(&mut self) -> Vec<(u64, Payload)> {
        let (first, end) = self.take();
        // SAFETY: the list borrows the poster, so these were staged last, and none was posted.
        if first == end { Vec::new() } else { unsafe { self.poster.withdraw(first, end) } }
    }
}

impl<Q, W: WorkRequest, D: Discipline> Drop for Pending<'_, Q, W, D> {
    #[inline(always)]
    fn drop(&mut self) {
        self.withdraw();
    }
}
