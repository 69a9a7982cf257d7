//! A staged request in libfabric's terms.

use std::ffi::c_void;
use std::ptr::{null_mut, with_exposed_provenance_mut};

use efa_sys::*;
use verbs_core::provider::Staged;

use crate::device::MAX_PIECES;
use crate::region::Grant;

#[derive(Clone, Copy, Debug)]
pub(super) enum Verb {
    Send,
    TaggedSend { bits: u64 },
    Receive,
    TaggedReceive { bits: u64, ignore: u64 },
    Write(Grant),
    Read(Grant),
}

impl Verb {
    pub fn call(self) -> &'static str {
        match self {
            Self::Send => "fi_sendmsg",
            Self::TaggedSend { .. } => "fi_tsendmsg",
            Self::Receive => "fi_recvmsg",
            Self::TaggedReceive { .. } => "fi_trecvmsg",
            Self::Write(_) => "fi_writemsg",
            Self::Read(_) => "fi_readmsg",
        }
    }

    pub fn is_receive(self) -> bool {
        matches!(self, Self::Receive | Self::TaggedReceive { .. })
    }
}

/// What to ask of the provider, apart from the local memory.
#[derive(Clone, Copy, Debug)]
pub(super) struct Order {
    pub verb: Verb,
    pub peer: fi_addr_t,
    pub flags: u64,
    pub data: u64,
}

/// A request that the ledger owns and the provider has not seen yet.
#[derive(Debug)]
pub(super) struct Work {
    pub id: u64,
    pub order: Order,
    pieces: [iovec; MAX_PIECES],
    descriptors: [*mut c_void; MAX_PIECES],
    count: usize,
    len: usize,
}

// SAFETY: the pointers are into memory that the ledger or the domain owns.
unsafe impl Send for Work {}
// SAFETY: a shared reference only reads the addresses.
unsafe impl Sync for Work {}

impl Work {
    /// A request of one piece.
    #[inline(always)]
    pub fn single(id: u64, order: Order, piece: iovec, descriptor: *mut c_void) -> Self {
        let mut pieces = [iovec { iov_base: null_mut(), iov_len: 0 }; MAX_PIECES];
        let mut descriptors = [null_mut(); MAX_PIECES];
        (pieces[0], descriptors[0]) = (piece, descriptor);
        Self { id, order, pieces, descriptors, count: 1, len: piece.iov_len }
    }

    /// Replaces the pieces with those of `staged`, if it has any.
    ///
    /// # Safety
    ///
    /// `staged` must be the last request that its queue staged.
    #[inline(always)]
    pub unsafe fn gather(mut self, staged: &Staged) -> Self {
        for index in 0..staged.count.min(MAX_PIECES) {
            // SAFETY: both arrays have `count` entries until the queue stages again.
            let (span, key) = unsafe { (*staged.spans.add(index), *staged.keys.add(index)) };
            let iov_base = with_exposed_provenance_mut(span.address as usize);
            self.pieces[index] = iovec { iov_base, iov_len: span.len as usize };
            self.descriptors[index] = with_exposed_provenance_mut(key as usize);
            self.count = index + 1;
        }
        self.len = staged.len as usize;
        self
    }

    /// Makes the C call.
    ///
    /// # Safety
    ///
    /// It needs the domain's turn, the endpoint whose ledger has the request, and the request's context.
    #[inline(always)]
    pub unsafe fn post(
        &mut self,
        endpoint: *mut fid_ep,
        context: *mut c_void,
        more: bool,
    ) -> isize {
        let Order { verb, peer: addr, flags, data } = self.order;
        let flags = flags | FI_COMPLETION | if more { FI_MORE } else { 0 };
        let (msg_iov, desc, iov_count) =
            (self.pieces.as_ptr(), self.descriptors.as_mut_ptr(), self.count);
        let plain = || fi_msg { msg_iov, desc, iov_count, addr, context, data };
        let tagged = |tag, ignore| fi_msg_tagged {
            msg_iov,
            desc,
            iov_count,
            addr,
            tag,
            ignore,
            context,
            data,
        };
        let target = |Grant { address, key }| fi_rma_iov { addr: address, len: self.len, key };
        let rma = |rma_iov: &fi_rma_iov| fi_msg_rma {
            msg_iov,
            desc,
            iov_count,
            addr,
            rma_iov,
            rma_iov_count: 1,
            context,
            data,
        };
        // SAFETY: the ledger keeps the memory and the peer until the request completes, and staging
        // has checked the lengths and counts, which the provider does not.
        unsafe {
            match verb {
                Verb::Send => fi_sendmsg(endpoint, &plain(), flags),
                Verb::TaggedSend { bits } => fi_tsendmsg(endpoint, &tagged(bits, 0), flags),
                Verb::Receive => fi_recvmsg(endpoint, &plain(), flags),
                Verb::TaggedReceive { bits, ignore } => {
                    fi_trecvmsg(endpoint, &tagged(bits, ignore), flags)
                }
                Verb::Write(start) => fi_writemsg(endpoint, &rma(&target(start)), flags),
                Verb::Read(start) => fi_readmsg(endpoint, &rma(&target(start)), flags),
            }
        }
    }
}
