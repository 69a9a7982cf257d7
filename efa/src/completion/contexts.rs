//! The memory that each request lends to the provider.

use std::ffi::c_void;
use std::ptr::with_exposed_provenance_mut;

use efa_sys::fi_context2;
use verbs_core::provider::slot_index;

use crate::device::INLINE_ROOM;
use crate::{Pages, Result};

/// One for each slot of the ledger, so it is in use exactly as long as its request.
#[repr(C, align(256))]
struct Context {
    /// `efa-direct` writes here when a request is posted, and reads it at completion.
    providers: fi_context2,
    id: u64,
    inline: [u8; INLINE_ROOM],
}

/// Finds contexts in pages that must outlive it.
#[derive(Clone, Copy)]
pub(crate) struct Contexts {
    base: usize,
    size: usize,
}

impl Contexts {
    /// Pages cost nothing until they are used.
    pub fn allocate(slots: usize) -> Result<(Self, Pages)> {
        let size = slots * size_of::<Context>();
        let mut pages = Pages::new(size)?;
        Ok((Self { base: pages.as_mut_ptr().expose_provenance(), size }, pages))
    }

    #[inline(always)]
    fn at(self, id: u64) -> *mut Context {
        with_exposed_provenance_mut(self.base + slot_index(id) * size_of::<Context>())
    }

    /// The context that request `id` was posted with.
    pub fn of(self, id: u64) -> *mut c_void {
        self.at(id).cast()
    }

    /// Prepares the context of request `id`.
    ///
    /// # Safety
    ///
    /// The request must be staged in this table's ledger, and not posted yet.
    #[inline(always)]
    pub unsafe fn claim(self, id: u64) -> *mut c_void {
        let context = self.at(id);
        // SAFETY: the slot, and so its context, is this request's alone.
        unsafe { (*context).id = id };
        context.cast()
    }

    /// Copies up to [`INLINE_ROOM`] bytes to where they last until request `id` completes.
    ///
    /// # Safety
    ///
    /// As for [`claim`](Self::claim).
    pub unsafe fn keep_inline(self, id: u64, bytes: &[u8]) -> *mut c_void {
        // SAFETY: as in `claim`, and the copy is cut to the room.
        unsafe {
            let room = (&raw mut (*self.at(id)).inline).cast::<u8>();
            room.copy_from_nonoverlapping(bytes.as_ptr(), bytes.len().min(INLINE_ROOM));
            room.cast()
        }
    }

    /// The id of the request that a record names, unless the context is not one of these.
    ///
    /// # Safety
    ///
    /// `context` must come from a record that has not been settled yet.
    #[inline(always)]
    pub unsafe fn id_of(self, context: usize) -> Option<u64> {
        // SAFETY: the provider gives back what `claim` gave, and the slot is busy until it is settled.
        (context.wrapping_sub(self.base) < self.size)
            .then(|| unsafe { (*with_exposed_provenance_mut::<Context>(context)).id })
    }
}
