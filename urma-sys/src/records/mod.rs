//! The structs and unions.

pub(crate) mod device;
pub(crate) mod jetty;
pub(crate) mod memory;
pub(crate) mod queue;
pub(crate) mod request;
pub(crate) mod transport;

pub use device::*;
pub use jetty::*;
pub use memory::*;
pub use queue::*;
pub use request::*;
pub use transport::*;

/// Room for glibc's mutex, which is larger on aarch64.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct pthread_mutex_t([u64; per_arch!(5 | 6)]);

/// Room for glibc's condition variable.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct pthread_cond_t([u64; 6]);

macro_rules! opaque {
    ($($type:ident),*) => {$(
        /// Private to liburma and its providers.
        #[derive(Debug)]
        #[repr(C)]
        pub struct $type([u8; 0], std::marker::PhantomData<(*mut u8, std::marker::PhantomPinned)>);
    )*};
}

opaque!(urma_ops, urma_provider_ops, urma_sysfs_dev);

impl urma_eid_t {
    /// The EID with these bytes, in network order.
    #[inline]
    pub const fn from_bytes(raw: [u8; 16]) -> Self {
        Self { raw }
    }

    /// The bytes, in network order.
    #[inline]
    pub const fn to_bytes(self) -> [u8; 16] {
        // SAFETY: every member fills the union with plain integers.
        unsafe { self.raw }
    }
}
