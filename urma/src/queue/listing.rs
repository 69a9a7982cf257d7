//! Keeping a new receiver in the table where a poll looks it up.
//!
//! udma gives a deleted queue's number back to the kernel, and only then clears that number's entry in the
//! context's table. A queue that is created with the number in between loses its entry, and every poll of a
//! message for it fails. So a queue is passed over if its creation overlapped a deletion of its number.
//!
//! A bonded queue does not show its members' numbers, so there creations and deletions take turns.

use std::collections::HashMap;
use std::sync::{Mutex, PoisonError, RwLock};

use verbs_core::provider::lock;

use crate::{Context, Result};

/// A place in udma's tables. Jetties and receive queues are numbered apart.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Listing {
    Jetty(u32),
    ReceiveQueue(u32),
}

#[derive(Default)]
pub(crate) struct Listings {
    under_way: Mutex<UnderWay>,
    /// Deletions share it, and a creation has it alone.
    bonded_turn: RwLock<()>,
}

#[derive(Default)]
struct UnderWay {
    deletions: Vec<Listing>,
    /// The deletions that each creation has overlapped so far.
    creations: HashMap<u64, Vec<Listing>>,
    next_creation: u64,
}

impl Context {
    /// Makes a C call that creates a queue, and says whether the queue is sure to be listed.
    pub(crate) fn create_listed<T>(
        &self,
        is_receiver: bool,
        create: impl FnOnce() -> Result<(T, Option<Listing>)>,
    ) -> Result<(T, bool)> {
        let listings = &self.0.listings;
        if self.is_bonding() {
            let take_turn = || listings.bonded_turn.write().unwrap_or_else(PoisonError::into_inner);
            let _turn = is_receiver.then(take_turn);
            return create().map(|(queue, _)| (queue, true));
        }
        let mut under_way = lock(&listings.under_way);
        let (key, overlapped) = (under_way.next_creation, under_way.deletions.clone());
        under_way.next_creation += 1;
        under_way.creations.insert(key, overlapped);
        drop(under_way);

        let created = create();
        let overlapped = lock(&listings.under_way).creations.remove(&key).unwrap_or_default();
        let (queue, listing) = created?;
        Ok((queue, listing.is_none_or(|listing| !overlapped.contains(&listing))))
    }

    /// Runs `delete`, which may delete the queue that has `listing`, and no other.
    pub(crate) fn delete_listed<T>(
        &self,
        listing: Option<Listing>,
        delete: impl FnOnce() -> T,
    ) -> T {
        let listings = &self.0.listings;
        let Some(listing) = listing else { return delete() };
        if self.is_bonding() {
            let _turn = listings.bonded_turn.read().unwrap_or_else(PoisonError::into_inner);
            return delete();
        }
        let mut under_way = lock(&listings.under_way);
        under_way.deletions.push(listing);
        under_way.creations.values_mut().for_each(|overlapped| overlapped.push(listing));
        drop(under_way);

        let outcome = delete();
        let deletions = &mut lock(&listings.under_way).deletions;
        if let Some(index) = deletions.iter().position(|&deleted| deleted == listing) {
            deletions.swap_remove(index);
        }
        outcome
    }
}
