//! Raw bindings to libfabric and its EFA extensions, loaded at run time.
//!
//! Building needs no header and no RDMA package. Names and contracts are those of the C API, so its
//! man pages apply. One build runs on libfabric 1.17 and on every later release.
//!
//! | In C | Here |
//! |---|---|
//! | An exported function | A method of [`Library`]. Where a library may lack it, the result is wrapped in a `Result` |
//! | An inline function | A free function, or a method if it calls an exported one |
//! | A named enum | An integer newtype with constants, because a provider may write any value |
//! | An unnamed enum, a macro | A constant with the type of the field or argument that takes it |
//!
//! Ask `fi_getinfo` for no higher an API version than [`Library::fi_version`], and at most 1.20:
//! beyond that, providers expect fields that [`fi_domain_attr`] lacks here.
//!
//! ```no_run
//! use efa_sys::*;
//! use std::ptr::{null, null_mut};
//!
//! let library = Library::load()?;
//! let mut list = null_mut();
//! // SAFETY: null hints are allowed, and the list is freed once.
//! unsafe {
//!     if library.fi_getinfo(FI_VERSION(1, 17), null(), null(), 0, null(), &mut list) == 0 {
//!         library.fi_freeinfo(list);
//!     }
//! }
//! # Ok::<(), LoadError>(())
//! ```

mod efa;
mod generated;
mod grown;
mod inline;
mod library;
mod recent;
#[cfg(all(test, feature = "verify-headers"))]
mod verify;

use std::ffi::c_int;

pub use efa::*;
pub use generated::types::*;
pub use grown::*;
pub use inline::*;
pub use libc::iovec;
pub use library::{Functions, Library, keeping_signal_handlers};
pub use rdma_sys_support::LoadError;
pub use recent::*;

/// Any peer, in a receive.
pub const FI_ADDR_UNSPEC: fi_addr_t = u64::MAX;
/// A sender that is not in the address vector, or a failed insertion.
pub const FI_ADDR_NOTAVAIL: fi_addr_t = u64::MAX;
/// A region that has no key.
pub const FI_KEY_NOTAVAIL: u64 = u64::MAX;
/// The context count of an endpoint that shares a context.
pub const FI_SHARED_CONTEXT: usize = usize::MAX;

/// C converts an unnamed enum's constants freely, so these shadow the unsigned ones from bindgen.
macro_rules! retype {
    ($($type:ty: $($name:ident)*;)*) => {$($(
        #[allow(missing_docs)]
        pub const $name: $type = generated::types::$name as $type;
    )*)*};
}

retype! {
    c_int: FI_EOTHER FI_ETOOSMALL FI_EOPBADSTATE FI_EAVAIL FI_EBADFLAGS FI_ENOEQ FI_EDOMAIN FI_ENOCQ
        FI_ECRC FI_ETRUNC FI_ENOKEY FI_ENOAV FI_EOVERRUN FI_ENORX FI_ERRNO_MAX;
    c_int: FI_GETFIDFLAG FI_SETFIDFLAG FI_GETOPSFLAG FI_SETOPSFLAG FI_ALIAS FI_GETWAIT FI_ENABLE
        FI_BACKLOG FI_GET_RAW_MR FI_MAP_RAW_MR FI_UNMAP_KEY FI_QUEUE_WORK FI_CANCEL_WORK
        FI_FLUSH_WORK FI_REFRESH FI_DUP FI_GETWAITOBJ FI_GET_VAL FI_SET_VAL FI_EXPORT_FID;
    c_int: FI_OPT_ENDPOINT FI_OPT_MIN_MULTI_RECV FI_OPT_CM_DATA_SIZE FI_OPT_BUFFERED_MIN
        FI_OPT_BUFFERED_LIMIT FI_OPT_SEND_BUF_SIZE FI_OPT_RECV_BUF_SIZE FI_OPT_TX_SIZE FI_OPT_RX_SIZE
        FI_OPT_FI_HMEM_P2P FI_OPT_XPU_TRIGGER;
    c_int: FI_HMEM_P2P_ENABLED FI_HMEM_P2P_REQUIRED FI_HMEM_P2P_PREFERRED FI_HMEM_P2P_DISABLED;
    usize: FI_CLASS_UNSPEC FI_CLASS_FABRIC FI_CLASS_DOMAIN FI_CLASS_EP FI_CLASS_SEP FI_CLASS_RX_CTX
        FI_CLASS_SRX_CTX FI_CLASS_TX_CTX FI_CLASS_STX_CTX FI_CLASS_PEP FI_CLASS_INTERFACE
        FI_CLASS_AV FI_CLASS_MR FI_CLASS_EQ FI_CLASS_CQ FI_CLASS_CNTR FI_CLASS_WAIT FI_CLASS_POLL
        FI_CLASS_CONNREQ FI_CLASS_MC FI_CLASS_NIC FI_CLASS_AV_SET FI_CLASS_MR_CACHE
        FI_CLASS_MEM_MONITOR FI_CLASS_PEER_CQ FI_CLASS_PEER_SRX FI_CLASS_LOG FI_CLASS_PEER_AV
        FI_CLASS_PEER_AV_SET;
    usize: FI_PATH_MAX FI_NAME_MAX FI_VERSION_MAX;
}
