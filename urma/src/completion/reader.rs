//! Reading records from a JFC.

use std::time::Duration;

use verbs_core::provider::{BATCH, Fetched, Pass, is_on_runtime};

use super::jfc::Desk;
use super::{CompletionQueueHandle, Record};
use crate::{Error, ErrorKind, Result};

pub(super) struct Reader {
    pub handle: CompletionQueueHandle,
    /// How many records the last read wrote.
    written: usize,
    /// A read that gives fewer records than this has emptied the JFC.
    full_read: usize,
    /// A receive queue could not be refilled, because its pool was empty.
    is_hungry: bool,
}

impl Reader {
    pub fn new(handle: CompletionQueueHandle) -> Self {
        // Bonding may return after one of its members, while others have records.
        let full_read = if handle.context().is_bonding() { 1 } else { BATCH };
        Self { handle, written: 0, full_read, is_hungry: false }
    }

    /// A buffer that returns to its pool raises no event.
    pub fn max_sleep(&self) -> Option<Duration> {
        self.is_hungry.then_some(Duration::from_millis(1))
    }

    /// `records` must be the same array each time.
    #[inline(always)]
    pub fn fetch(&mut self, records: &mut [Record; BATCH]) -> Result<Fetched> {
        // Whole groups, so that the loop costs little beside its stores.
        for group in records.as_chunks_mut::<16>().0.iter_mut().take(self.written.div_ceil(16)) {
            group.iter_mut().for_each(Record::mark_unwritten);
        }
        let Some(mut desk) = self.handle.0.gate.enter_promptly(is_on_runtime) else {
            return Ok(Fetched { count: 0, drained: false });
        };
        let fetched = match desk.needs_care {
            false => self.read(&mut desk, records),
            true => {
                let fetched = self.read_with_care(&mut desk, records);
                self.is_hungry = !refill(desk);
                fetched
            }
        };
        self.written = fetched.as_ref().map_or(BATCH, |fetched| fetched.count);
        fetched
    }

    #[inline(always)]
    fn read(&self, desk: &mut Desk, records: &mut [Record; BATCH]) -> Result<Fetched> {
        let jfc = &*self.handle.0;
        // SAFETY: the JFC is live, the desk shows that its gate is held, and a record is a `urma_cr_t`.
        let count = unsafe {
            jfc.context.library().urma_poll_jfc(
                jfc.raw.get(),
                BATCH as _,
                records.as_mut_ptr().cast(),
            )
        };
        match usize::try_from(count) {
            Ok(count) => Ok(Fetched { count, drained: count < self.full_read }),
            Err(_) => salvage(desk, records),
        }
    }

    #[inline(never)]
    fn read_with_care(&self, desk: &mut Desk, records: &mut [Record; BATCH]) -> Result<Fetched> {
        let fetched = if !desk.flushed.is_empty() {
            let count = desk.flushed.len().min(BATCH);
            records.iter_mut().zip(desk.flushed.drain(..count)).for_each(|(to, from)| *to = from);
            Ok(Fetched { count, drained: false })
        } else if std::mem::take(&mut desk.has_failed) {
            Err(poll_failed())
        } else {
            self.read(desk, records)
        };
        if let (Some(peers), Ok(fetched)) = (&desk.peers, &fetched) {
            records.iter_mut().take(fetched.count).for_each(|record| peers.mark(record));
        }
        desk.needs_care = desk.peers.is_some()
            || desk.has_failed
            || !desk.flushed.is_empty()
            || !desk.refilled.is_empty();
        fetched
    }
}

/// Replaces the receives that earlier polls took, and says whether all could be.
#[inline(never)]
fn refill(mut desk: Pass<'_, Desk>) -> bool {
    if desk.refilled.iter().any(|jfr| jfr.strong_count() == 0) {
        desk.refilled =
            desk.refilled.iter().filter(|jfr| jfr.strong_count() > 0).cloned().collect();
    } else if desk.refilled.is_empty() {
        return true;
    }
    let queues = desk.refilled.clone();
    drop(desk);
    queues.iter().filter_map(|jfr| jfr.upgrade()).fold(true, |all, jfr| jfr.top_up() & all)
}

/// A failed poll does not say how many records it consumed first, but it has written them.
#[cold]
fn salvage(desk: &mut Desk, records: &[Record; BATCH]) -> Result<Fetched> {
    match records.iter().take_while(|record| record.is_written()).count() {
        0 => Err(poll_failed()),
        count => {
            (desk.has_failed, desk.needs_care) = (true, true);
            Ok(Fetched { count, drained: false })
        }
    }
}

fn poll_failed() -> Error {
    Error::new(ErrorKind::Device, "urma_poll_jfc", "the driver could not read a completion")
        .with_cure("poll again; if its request stays outstanding, close that queue")
}
