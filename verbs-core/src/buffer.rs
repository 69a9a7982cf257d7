//! A uniquely owned piece of a pool.

use std::ops::{Deref, DerefMut};
use std::ptr::{self, NonNull};
use std::sync::atomic::AtomicUsize;
use std::{fmt, io, slice};

use crate::memory::{DomainId, Region, Registered, Registration};
use crate::pool::Shelf;
use crate::util::out_of_range;
use crate::{FrozenBuffer, Result};

/// Bytes for a device to read or write. Laid out as `ibv_sge`, so verbs can point straight at one.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub struct Span {
    /// The first byte's address.
    pub address: u64,
    /// The length in bytes.
    pub len: u32,
    /// The low half of the registration's local key.
    pub key: u32,
}

/// The largest buffer that takes the fast path, which then need not check its length.
pub const MAX_PLAIN_LEN: u32 = 4 << 20;

/// What a pool knows of one buffer. It lives outside the registered pages.
#[repr(C, align(64))]
pub(crate) struct Header {
    /// What a send reads. Only its `len` ever changes, and only through the owning `Buffer`.
    pub filled: Span,
    /// What a receive may write.
    pub whole: Span,
    /// Its first domain, or [`DomainId::LARGE`] if it exceeds [`MAX_PLAIN_LEN`].
    pub domain: DomainId,
    pub key: u64,
    pub shelf: *const Shelf,
    /// How many `FrozenBuffer`s share it. In a `BufferStack`, the link to the next buffer.
    pub shares: AtomicUsize,
}

/// Registered bytes with one owner: a one-word handle from a [`Pool`](crate::Pool).
///
/// Like a `Vec` that never grows, it has a length and a capacity, and derefs to its first
/// [`len`](Self::len) bytes. A send or write takes those; a receive may fill the capacity and sets
/// the length. Dropping it returns it to its pool.
pub struct Buffer(NonNull<Header>);

// SAFETY: a buffer owns its bytes and header alone, and its pool is shared under a lock.
unsafe impl Send for Buffer {}
// SAFETY: a shared reference only reads.
unsafe impl Sync for Buffer {}

impl Buffer {
    /// # Safety
    ///
    /// The header must be off its shelf, holding one count on it, and have no other owner.
    #[inline]
    pub(crate) unsafe fn from_raw(header: NonNull<Header>) -> Self {
        Self(header)
    }

    #[inline]
    pub(crate) fn into_raw(self) -> NonNull<Header> {
        std::mem::ManuallyDrop::new(self).0
    }

    #[inline(always)]
    pub(crate) fn as_raw(&self) -> NonNull<Header> {
        self.0
    }

    #[inline]
    pub(crate) fn header(&self) -> &Header {
        // SAFETY: the buffer's count keeps the shelf and its headers alive.
        unsafe { self.0.as_ref() }
    }

    pub(crate) fn region(&self) -> &Region {
        self.header().region()
    }

    /// How many bytes it holds.
    #[inline]
    pub fn len(&self) -> usize {
        self.header().filled.len as usize
    }

    /// Whether it holds no bytes.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// How many bytes it can hold.
    #[inline]
    pub fn capacity(&self) -> usize {
        self.header().whole.len as usize
    }

    /// Sets the length. Bytes that come into view are zeros, or what an earlier use left there.
    #[inline]
    pub fn set_len(&mut self, len: usize) -> Result<()> {
        if len > self.capacity() {
            return Err(out_of_range("set_len", 0, len as u128, self.capacity()));
        }
        self.fill(len);
        Ok(())
    }

    /// Sets the length to `len` or to the capacity, whichever is less.
    #[inline]
    pub(crate) fn fill(&mut self, len: usize) {
        let len = len.min(self.capacity()) as u32;
        // SAFETY: `&mut self` is the only access to the header.
        unsafe { (*self.0.as_ptr()).filled.len = len };
    }

    /// Sets the length to zero.
    #[inline]
    pub fn clear(&mut self) {
        self.fill(0);
    }

    /// Appends `bytes`, or changes nothing if they do not fit.
    #[inline]
    pub fn extend_from_slice(&mut self, bytes: &[u8]) -> Result<()> {
        let (start, end) = (self.len(), self.len() + bytes.len());
        if end > self.capacity() {
            return Err(out_of_range(
                "extend_from_slice",
                start as u128,
                end as u128,
                self.capacity(),
            ));
        }
        self.fill(end);
        self[start..].copy_from_slice(bytes);
        Ok(())
    }

    /// Makes it read-only and cheap to clone, so that many requests can send it at once.
    pub fn freeze(self) -> FrozenBuffer {
        FrozenBuffer::new(self)
    }
}

impl Header {
    pub(crate) fn region(&self) -> &Region {
        // SAFETY: a header is part of its shelf, so the shelf outlives this borrow.
        unsafe { &(*self.shelf).region }
    }

    #[inline]
    pub(crate) fn start(&self) -> *mut u8 {
        ptr::with_exposed_provenance_mut(self.whole.address as usize)
    }
}

impl Deref for Buffer {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        // SAFETY: the bytes are initialised and this buffer's alone. No device writes them, because
        // posting moves the buffer and peers have no write access to a pool.
        unsafe { slice::from_raw_parts(self.header().start(), self.len()) }
    }
}

impl DerefMut for Buffer {
    #[inline]
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: as in `deref`, and `&mut self` makes the borrow unique.
        unsafe { slice::from_raw_parts_mut(self.header().start(), self.len()) }
    }
}

impl AsRef<[u8]> for Buffer {
    fn as_ref(&self) -> &[u8] {
        self
    }
}

impl AsMut<[u8]> for Buffer {
    fn as_mut(&mut self) -> &mut [u8] {
        self
    }
}

/// Appends as much as fits.
impl io::Write for Buffer {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let count = bytes.len().min(self.capacity() - self.len());
        self.extend_from_slice(&bytes[..count])?;
        Ok(count)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Registered for Buffer {
    fn find_registration(&self, domain: DomainId) -> Option<&dyn Registration> {
        self.region().find(domain)
    }
}

impl Drop for Buffer {
    #[inline]
    fn drop(&mut self) {
        // SAFETY: this was the header's only owner.
        unsafe { Shelf::put_back(self.0) }
    }
}

impl fmt::Debug for Buffer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Buffer")
            .field("len", &self.len())
            .field("capacity", &self.capacity())
            .finish()
    }
}
