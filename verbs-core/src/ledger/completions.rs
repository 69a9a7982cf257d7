//! Giving out the completions of one poll.

use std::marker::PhantomData;
use std::mem::ManuallyDrop;
use std::{fmt, ptr, slice};

use super::Record;
use super::plain::Plain;
use super::settle::Clerk;
use super::slot::Finder;
use crate::{Completion, ConnectionId, Operation};

/// The completions of one poll.
///
/// A blank follows its records. That misses the fast path, which so need not look for the end.
pub struct Completions<'a, R: Record> {
    /// A copy of the clerk's, which can stay in registers.
    finder: Finder,
    /// The first record that is not settled. While there is a backlog, it is the blank.
    next: *const R,
    blank: *const R,
    clerk: &'a mut Clerk<R>,
    records: PhantomData<&'a mut [R]>,
}

// SAFETY: the pointers stand for a borrowed slice of records, which are `Send` and `Sync`.
unsafe impl<R: Record> Send for Completions<'_, R> {}
// SAFETY: as for `Send`.
unsafe impl<R: Record> Sync for Completions<'_, R> {}

impl<'a, R: Record> Completions<'a, R> {
    /// # Safety
    ///
    /// The first `count` of `records` must be true and not settled, and there must be one more.
    /// `count` must be zero if the clerk has a backlog.
    #[inline(always)]
    pub(super) unsafe fn new(clerk: &'a mut Clerk<R>, records: &'a mut [R], count: usize) -> Self {
        records[count].erase();
        let next = records.as_mut_ptr().cast_const();
        let blank = next.wrapping_add(count);
        Self { finder: clerk.finder, next, blank, clerk, records: PhantomData }
    }
}

impl<R: Record> Clerk<R> {
    /// # Safety
    ///
    /// The record must be true.
    #[inline(never)]
    unsafe fn try_shared(&mut self, record: &R) -> Option<Plain> {
        // SAFETY: passed on from the caller.
        unsafe { self.settle_shared(record) }
    }

    /// # Safety
    ///
    /// The record must be true.
    #[inline(never)]
    unsafe fn try_anchored(&self, record: &R) -> Option<(Plain, Operation)> {
        // SAFETY: passed on from the caller.
        unsafe { self.settle_anchored(record) }
    }

    /// Settles records until there is a completion in the backlog, and gives the first that is left.
    /// If there are several completions, none is left, so that no record can overtake them.
    ///
    /// # Safety
    ///
    /// `next..blank` must be true records that are not settled, and the caller's to overwrite.
    #[inline(never)]
    unsafe fn settle_some(&mut self, mut next: *const R, blank: *const R) -> *const R {
        while next != blank {
            // SAFETY: passed on from the caller.
            unsafe {
                if Self::ADDRESSED {
                    // An anchor's drop may unwind, and the poll's end then reads the record again. By
                    // then its id may be another request's.
                    self.settle(&next.cast_mut().replace(R::blank()));
                } else {
                    self.settle(&*next);
                }
                next = next.add(1);
            }
            match self.backlog.len() {
                0 => {}
                1 => break,
                _ => self.is_busy = true,
            }
        }
        next
    }

    /// Keeps what was not taken for the next poll, and refills the shared queues.
    ///
    /// # Safety
    ///
    /// As for `settle_some`, but a settled record may remain if its id cannot recur.
    #[inline(never)]
    unsafe fn end_poll(&mut self, next: *const R, blank: *const R) {
        let was_busy = std::mem::replace(&mut self.is_busy, true);
        // SAFETY: passed on from the caller.
        unsafe { self.settle_all(slice::from_raw_parts(next, blank.offset_from_unsigned(next))) };
        self.is_busy = was_busy || !self.backlog.is_empty() || !self.hungry.is_empty();
    }
}

impl<R: Record> Completions<'_, R> {
    /// The owner of the next completion, if it may be plain.
    #[inline(always)]
    pub fn peek_plain(&self) -> Option<ConnectionId> {
        // SAFETY: `next` is a true record that is not settled, or the blank, which names no request.
        unsafe { Clerk::peek_plain(self.finder, &*self.next) }
    }

    /// Lends `work` a local copy. Behind a reference, the cursor would be read again after each atomic.
    #[inline(always)]
    pub fn in_registers<T>(&mut self, work: impl FnOnce(&mut Self) -> T) -> T {
        struct Loan<'a, T>(ManuallyDrop<T>, &'a mut T);

        impl<T> Drop for Loan<'_, T> {
            #[inline(always)]
            fn drop(&mut self) {
                // SAFETY: the copy takes the place of its original, which is not dropped.
                unsafe { ptr::write(self.1, ManuallyDrop::take(&mut self.0)) }
            }
        }

        // SAFETY: the original is out of reach until the loan has overwritten it.
        let mut loan = Loan(ManuallyDrop::new(unsafe { ptr::read(self) }), self);
        work(&mut loan.0)
    }

    /// Passes the next completion to `then`, if it is plain: a success with one buffer.
    #[inline(always)]
    pub fn next_plain<T>(&mut self, then: impl FnOnce(Completion<R::Details>) -> T) -> Option<T> {
        self.next_plain_if(
            |_, _, _| Some(()),
            #[inline(always)]
            |(), completion| then(completion),
        )
    }

    /// Like `next_plain`, if `wanted` says so from its owner, its tag and whether it is a receive.
    #[inline(always)]
    pub fn next_plain_if<K, T>(
        &mut self,
        wanted: impl FnOnce(ConnectionId, u64, bool) -> Option<K>,
        then: impl FnOnce(K, Completion<R::Details>) -> T,
    ) -> Option<T> {
        let next = &mut self.next;
        // SAFETY: `next` is a true record that is not settled, or the blank, which names no request.
        unsafe {
            self.clerk.settle_plain(
                self.finder,
                &**next,
                wanted,
                #[inline(always)]
                |key, completion| {
                    *next = next.add(1);
                    then(key, completion)
                },
            )
        }
    }

    #[inline(always)]
    fn next_other(&mut self) -> Option<Completion<R::Details>> {
        if self.next != self.blank {
            // SAFETY: these records are true, and none of them was settled.
            unsafe {
                let record = &*self.next;
                if !Clerk::<R>::IN_ORDER
                    && !Clerk::<R>::ADDRESSED
                    && let Some((plain, operation)) = self.clerk.try_anchored(record)
                {
                    self.next = self.next.add(1);
                    return Some(plain.complete(operation, record));
                }
                if let Some(plain) = self.clerk.try_shared(record) {
                    self.next = self.next.add(1);
                    return Some(plain.complete(Operation::Receive, record));
                }
                self.next = self.clerk.settle_some(self.next, self.blank);
            }
        }
        self.clerk.backlog.pop_front()
    }

    /// Gives each completion to `each` until that fails, and says how many there were.
    ///
    /// Plain requests get a loop of their own, which makes no call and so keeps its variables in
    /// registers.
    #[inline(always)]
    #[allow(clippy::redundant_closure, reason = "a call through `&mut each` is not inlined")]
    pub fn each<E>(
        mut self,
        mut each: impl FnMut(Completion<R::Details>) -> Result<(), E>,
    ) -> Result<usize, E> {
        // One for each record, which only the slow path has to correct.
        let mut count = self.records_left();
        loop {
            if !Clerk::<R>::IN_ORDER {
                // Keeps the two loops from being merged, so that the inner one, which needs more registers
                // here, can use those that calls clobber.
                std::hint::black_box(());
                self.finder = self.clerk.finder;
            }
            while let Some(result) = self.next_plain(
                #[inline(always)]
                |completion| each(completion),
            ) {
                result?;
            }
            if self.next == self.blank && self.clerk.backlog.is_empty() {
                return Ok(count);
            }
            count -= self.records_left();
            let Some(completion) = self.next_other() else { return Ok(count) };
            count += 1 + self.records_left();
            each(completion)?;
        }
    }

    #[inline(always)]
    fn records_left(&self) -> usize {
        // SAFETY: both are within the records, and `next` stops at the blank.
        unsafe { self.blank.offset_from_unsigned(self.next) }
    }
}

impl<R: Record> Iterator for Completions<'_, R> {
    type Item = Completion<R::Details>;

    #[inline(always)]
    fn next(&mut self) -> Option<Self::Item> {
        match self.next_plain(std::convert::identity) {
            Some(completion) => Some(completion),
            None => self.next_other(),
        }
    }
}

impl<R: Record> Drop for Completions<'_, R> {
    #[inline(always)]
    fn drop(&mut self) {
        if self.next != self.blank || !self.clerk.hungry.is_empty() {
            // SAFETY: these records are true. After a panic some may be settled, but then they are
            // blank or their generation is over.
            unsafe { self.clerk.end_poll(self.next, self.blank) };
        }
    }
}

impl<R: Record> fmt::Debug for Completions<'_, R> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Completions").finish_non_exhaustive()
    }
}
