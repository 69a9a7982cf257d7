//! Buffers that are registered as they turn out to be needed.

use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};

use verbs_core::{Buffer, Pool};

/// Each pool doubles what there is for its purpose, so this is never reached.
const MAX_POOLS: usize = 64;

pub(super) struct Stock {
    pools: [OnceLock<Pool>; MAX_POOLS],
    /// The pool that last had a buffer.
    latest: AtomicUsize,
    /// How many buffers it has to give, and may have.
    count: AtomicUsize,
    limit: usize,
    is_short: AtomicBool,
}

impl Stock {
    /// The size of the first pool.
    const LEAST: usize = 16;

    pub fn new(limit: usize) -> Self {
        let (latest, count, is_short) = Default::default();
        Self { pools: [const { OnceLock::new() }; MAX_POOLS], latest, count, limit, is_short }
    }

    /// Asking a pool takes its lock, so it stays with one until that is empty. Then the oldest come
    /// first, so a light load keeps to few cache lines.
    #[inline]
    pub fn take(&self) -> Option<Buffer> {
        let latest = self.pools[self.latest.load(Ordering::Relaxed)].get()?;
        latest.try_take().or_else(|| {
            let mut pools = self.pools.iter().map_while(OnceLock::get).enumerate();
            let (index, buffer) =
                pools.find_map(|(index, pool)| Some((index, pool.try_take()?)))?;
            self.latest.store(index, Ordering::Relaxed);
            Some(buffer)
        })
    }

    pub fn available(&self) -> usize {
        self.pools.iter().map_while(OnceLock::get).map(Pool::available).sum()
    }

    /// Notes that it ran out, and says whether that is a new reason to grow.
    pub fn note_shortage(&self) -> bool {
        self.count.load(Ordering::Relaxed) < self.limit
            && !self.is_short.swap(true, Ordering::AcqRel)
    }

    /// How many buffers to add now.
    pub fn shortfall(&self) -> usize {
        let count = self.count.load(Ordering::Relaxed);
        let growth = count.max(Self::LEAST).min(self.limit - count);
        if self.is_short.load(Ordering::Acquire) { growth } else { 0 }
    }

    /// Makes up for the shortfall.
    pub fn grow(&self, pool: Pool) {
        self.count.fetch_add(pool.count(), Ordering::Relaxed);
        self.adopt(pool);
        self.is_short.store(false, Ordering::Release);
    }

    /// Takes a pool whose buffers are all out, and which gets one back only in exchange for another.
    pub fn adopt(&self, pool: Pool) {
        self.pools.iter().try_fold(pool, |pool, place| place.set(pool).err());
    }
}
