//! A staged request in libfabric's terms.

use std::ffi::c_void;
use std::mem::MaybeUninit;
use std::ptr::with_exposed_provenance_mut;

use efa_sys::*;
use verbs_core::provider::Staged;

use crate::device::MAX_PIECES;
use crate::region::Grant;

/// What the provider may use while request `id` is in flight, and gives back in its record.
#[inline(always)]
pub(super) fn context_of(id: u64) -> *mut c_void {
    with_exposed_provenance_mut(id as usize)
}

/// The C function that posts a request.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Verb {
    Send,
    Receive,
    TaggedSend,
    TaggedReceive,
    Write,
    Read,
}

impl Verb {
    pub fn call(self) -> &'static str {
        match self {
            Self::Send => "fi_sendmsg",
            Self::TaggedSend => "fi_tsendmsg",
            Self::Receive => "fi_recvmsg",
            Self::TaggedReceive => "fi_trecvmsg",
            Self::Write => "fi_writemsg",
            Self::Read => "fi_readmsg",
        }
    }

    #[inline(always)]
    pub fn is_receive(self) -> bool {
        matches!(self, Self::Receive | Self::TaggedReceive)
    }
}

/// What to ask of the provider, apart from the local memory.
#[derive(Clone, Copy, Debug)]
pub(super) struct Order {
    pub verb: Verb,
    pub peer: fi_addr_t,
    pub flags: u64,
    pub data: u64,
    /// For a tagged message, its bits and those to ignore.
    pub matching: (u64, u64),
    /// For a write or a read.
    pub remote: Grant,
}

impl Order {
    #[inline(always)]
    pub fn new(verb: Verb, peer: fi_addr_t) -> Self {
        let remote = Grant { address: 0, key: 0 };
        Self { verb, peer, flags: FI_COMPLETION, data: 0, matching: (0, 0), remote }
    }
}

/// Local bytes, and the descriptor of their region.
#[derive(Clone, Copy)]
pub(super) struct Piece {
    pub start: *mut c_void,
    pub len: usize,
    pub descriptor: *mut c_void,
}

impl Piece {
    /// # Safety
    ///
    /// `staged` must be the last request that its queue staged, and have such a piece.
    #[inline(always)]
    pub unsafe fn of(staged: &Staged, index: usize) -> Self {
        // SAFETY: both arrays have `count` entries until the queue stages again.
        let (span, key) = unsafe { (*staged.spans.add(index), *staged.keys.add(index)) };
        let pointer = |address: u64| with_exposed_provenance_mut(address as usize);
        Self { start: pointer(span.address), len: span.len as usize, descriptor: pointer(key) }
    }

    /// # Safety
    ///
    /// `staged` must be a plain request that is in flight.
    #[inline(always)]
    pub unsafe fn only(staged: &Staged) -> Self {
        // SAFETY: passed on from the caller.
        Self { len: staged.len as usize, ..unsafe { Self::of(staged, 0) } }
    }
}

#[repr(C)]
union Message {
    plain: fi_msg,
    tagged: fi_msg_tagged,
    rma: fi_msg_rma,
}

/// A request that the ledger owns and the provider has not seen yet. It points into itself, so it
/// is posted where it was written.
pub(super) struct Work {
    pub verb: Verb,
    pub flags: u64,
    message: Message,
    remote: MaybeUninit<fi_rma_iov>,
    pieces: [MaybeUninit<iovec>; MAX_PIECES],
    descriptors: [MaybeUninit<*mut c_void>; MAX_PIECES],
}

// SAFETY: the pointers are into itself, or into memory that the ledger or the domain owns.
unsafe impl Send for Work {}
// SAFETY: a shared reference only reads.
unsafe impl Sync for Work {}

impl Work {
    /// Writes a request of up to [`MAX_PIECES`] pieces.
    ///
    /// # Safety
    ///
    /// `place` must be valid for writes.
    #[inline(always)]
    pub unsafe fn write(
        place: *mut Self,
        id: u64,
        order: Order,
        pieces: impl Iterator<Item = Piece>,
    ) {
        let context = context_of(id);
        let Order { verb, peer: addr, flags, data, matching: (tag, ignore), remote } = order;
        // SAFETY: passed on from the caller, and the count is cut to the room.
        unsafe {
            let msg_iov = (&raw mut (*place).pieces).cast::<iovec>();
            let desc = (&raw mut (*place).descriptors).cast::<*mut c_void>();
            let (mut iov_count, mut len) = (0, 0);
            for piece in pieces.take(MAX_PIECES) {
                msg_iov.add(iov_count).write(iovec { iov_base: piece.start, iov_len: piece.len });
                desc.add(iov_count).write(piece.descriptor);
                (iov_count, len) = (iov_count + 1, len + piece.len);
            }
            ((*place).verb, (*place).flags) = (verb, flags);
            match verb {
                Verb::Send | Verb::Receive => {
                    (*place).message.plain =
                        fi_msg { msg_iov, desc, iov_count, addr, context, data };
                }
                Verb::TaggedSend | Verb::TaggedReceive => {
                    (*place).message.tagged = fi_msg_tagged {
                        msg_iov,
                        desc,
                        iov_count,
                        addr,
                        tag,
                        ignore,
                        context,
                        data,
                    };
                }
                Verb::Write | Verb::Read => {
                    let rma_iov = (&raw mut (*place).remote).cast::<fi_rma_iov>();
                    rma_iov.write(fi_rma_iov { addr: remote.address, len, key: remote.key });
                    let rma_iov_count = 1;
                    (*place).message.rma = fi_msg_rma {
                        msg_iov,
                        desc,
                        iov_count,
                        addr,
                        rma_iov,
                        rma_iov_count,
                        context,
                        data,
                    };
                }
            }
        }
    }

    /// Makes a written send or receive of one piece stand for another request with the same options.
    ///
    /// # Safety
    ///
    /// `work` must be such a request, where it was written. `staged` must be plain and in flight.
    #[inline(always)]
    pub unsafe fn reuse(work: *mut Self, staged: &Staged, peer: Option<fi_addr_t>) {
        // SAFETY: passed on from the caller.
        unsafe {
            let Piece { start, len, descriptor } = Piece::only(staged);
            (*work).pieces[0] = MaybeUninit::new(iovec { iov_base: start, iov_len: len });
            (*work).descriptors[0] = MaybeUninit::new(descriptor);
            (*work).message.plain.context = context_of(staged.id);
            if let Some(peer) = peer {
                (*work).message.plain.addr = peer;
            }
        }
    }

    /// # Safety
    ///
    /// `work` must have been written.
    #[inline(always)]
    pub unsafe fn id(work: *const Self) -> u64 {
        // SAFETY: the verb says which message was written.
        let context = unsafe {
            match (*work).verb {
                Verb::Send | Verb::Receive => (*work).message.plain.context,
                Verb::TaggedSend | Verb::TaggedReceive => (*work).message.tagged.context,
                Verb::Write | Verb::Read => (*work).message.rma.context,
            }
        };
        context.addr() as u64
    }

    /// Makes the C call, with the flags that `mask` keeps. A caller that knows the verb saves the dispatch.
    ///
    /// # Safety
    ///
    /// It needs the domain's turn, and the endpoint whose ledger has the request. The request must be
    /// where it was written, be of that verb, and not be posted yet.
    #[inline(always)]
    pub unsafe fn post(work: *const Self, verb: Verb, endpoint: *mut fid_ep, mask: u64) -> isize {
        // SAFETY: the ledger keeps the memory and the peer until the request completes, and staging
        // has checked the lengths and counts, which the provider does not.
        unsafe {
            let (message, flags) = (&raw const (*work).message, (*work).flags & mask);
            match verb {
                Verb::Send => fi_sendmsg(endpoint, message.cast(), flags),
                Verb::Receive => fi_recvmsg(endpoint, message.cast(), flags),
                Verb::TaggedSend => fi_tsendmsg(endpoint, message.cast(), flags),
                Verb::TaggedReceive => fi_trecvmsg(endpoint, message.cast(), flags),
                Verb::Write => fi_writemsg(endpoint, message.cast(), flags),
                Verb::Read => fi_readmsg(endpoint, message.cast(), flags),
            }
        }
    }
}
