//! The EFA provider's options, statuses and extension tables.

#![allow(missing_docs, non_camel_case_types)]

use std::ffi::{CStr, c_char, c_int, c_void};

use crate::*;

pub const FI_OPT_EFA_EMULATED_READ: c_int = FI_OPT_EFA_RNR_RETRY + 1;
pub const FI_OPT_EFA_EMULATED_WRITE: c_int = FI_OPT_EFA_RNR_RETRY + 2;
pub const FI_OPT_EFA_EMULATED_ATOMICS: c_int = FI_OPT_EFA_RNR_RETRY + 3;
pub const FI_OPT_EFA_USE_DEVICE_RDMA: c_int = FI_OPT_EFA_RNR_RETRY + 4;
pub const FI_OPT_EFA_SENDRECV_IN_ORDER_ALIGNED_128_BYTES: c_int = FI_OPT_EFA_RNR_RETRY + 5;
pub const FI_OPT_EFA_WRITE_IN_ORDER_ALIGNED_128_BYTES: c_int = FI_OPT_EFA_RNR_RETRY + 6;
pub const FI_OPT_EFA_HOMOGENEOUS_PEERS: c_int = FI_OPT_EFA_RNR_RETRY + 7;
pub const FI_OPT_EFA_USE_UNSOLICITED_WRITE_RECV: c_int = FI_OPT_EFA_RNR_RETRY + 8;

/// The `prov_errno` values of the EFA provider. No public header has them.
pub mod efa_errno {
    use std::ffi::c_int;

    pub const FLUSHED: c_int = 1;
    pub const LOCAL_QP_INTERNAL_ERROR: c_int = 2;
    pub const LOCAL_UNSUPPORTED_OP: c_int = 3;
    pub const LOCAL_INVALID_AH: c_int = 4;
    pub const LOCAL_INVALID_LKEY: c_int = 5;
    pub const LOCAL_BAD_LENGTH: c_int = 6;
    pub const REMOTE_BAD_ADDRESS: c_int = 7;
    pub const REMOTE_ABORT: c_int = 8;
    pub const REMOTE_BAD_DEST_QPN: c_int = 9;
    pub const REMOTE_RNR: c_int = 10;
    pub const REMOTE_BAD_LENGTH: c_int = 11;
    pub const REMOTE_BAD_STATUS: c_int = 12;
    pub const LOCAL_UNRESP_REMOTE: c_int = 13;
    pub const REMOTE_UNKNOWN_PEER: c_int = 14;
    pub const LOCAL_UNREACH_REMOTE: c_int = 15;
    /// On the target's event queue: an emulated RMA named a bad key or range.
    pub const RMA_ADDR: c_int = 4111;
}

/// An address of format [`FI_ADDR_EFA`].
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct efa_ep_addr {
    /// The NIC's GID.
    pub raw: [u8; 16],
    pub qpn: u16,
    pub pad: u16,
    /// Random, so that a restarted peer has a new address.
    pub qkey: u32,
    pub reserved: u64,
}

/// For [`fi_open_ops`] on a domain, which gives [`fi_efa_ops_domain`].
pub const FI_EFA_DOMAIN_OPS: &CStr = c"efa domain ops";
/// For [`fi_open_ops`] on an `efa-direct` domain, which gives [`fi_efa_ops_gda`].
pub const FI_EFA_GDA_OPS: &CStr = c"efa gda ops";
/// For [`fi_open_ops`], which gives [`fi_efa_feature_ops`].
pub const FI_EFA_FEATURE_OPS: &CStr = c"efa feature ops";

pub const FI_EFA_MR_ATTR_RECV_IC_ID: u16 = 1;
pub const FI_EFA_MR_ATTR_RDMA_READ_IC_ID: u16 = 2;
pub const FI_EFA_MR_ATTR_RDMA_RECV_IC_ID: u16 = 4;
pub const FI_EFA_CQ_INIT_FLAGS_EXT_MEM_DMABUF: u64 = 1;
pub const FI_EFA_WR_HIGH_PPS: u64 = 1 << 60;

#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct fi_efa_mr_attr {
    pub ic_id_validity: u16,
    pub recv_ic_id: u16,
    pub rdma_read_ic_id: u16,
    pub rdma_recv_ic_id: u16,
}

#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct fi_efa_wq_attr {
    pub buffer: *mut u8,
    pub entry_size: u32,
    pub num_entries: u32,
    pub doorbell: *mut u32,
    pub max_batch: u32,
    pub caps: u16,
}

#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct fi_efa_cq_attr {
    pub buffer: *mut u8,
    pub entry_size: u32,
    pub num_entries: u32,
}

#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct fi_efa_cq_init_attr {
    pub flags: u64,
    pub ext_mem_dmabuf: fi_efa_cq_dmabuf,
}

#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct fi_efa_cq_dmabuf {
    pub buffer: *mut u8,
    pub length: u64,
    pub offset: u64,
    pub fd: u32,
}

#[repr(C)]
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct fi_efa_ops_domain {
    pub query_mr: Option<unsafe extern "C" fn(*mut fid_mr, *mut fi_efa_mr_attr) -> c_int>,
}

/// Queues for a GPU to drive. The table has no size, so check the library's version first.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
#[allow(clippy::type_complexity)]
#[non_exhaustive]
pub struct fi_efa_ops_gda {
    pub query_addr:
        Option<unsafe extern "C" fn(*mut fid_ep, fi_addr_t, *mut u16, *mut u16, *mut u32) -> c_int>,
    pub query_qp_wqs: Option<
        unsafe extern "C" fn(*mut fid_ep, *mut fi_efa_wq_attr, *mut fi_efa_wq_attr) -> c_int,
    >,
    pub query_cq: Option<unsafe extern "C" fn(*mut fid_cq, *mut fi_efa_cq_attr) -> c_int>,
    pub cq_open_ext: Option<
        unsafe extern "C" fn(
            *mut fid_domain,
            *mut fi_cq_attr,
            *mut fi_efa_cq_init_attr,
            *mut *mut fid_cq,
            *mut c_void,
        ) -> c_int,
    >,
    pub get_mr_lkey: Option<unsafe extern "C" fn(*mut fid_mr) -> u64>,
}

#[repr(C)]
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct fi_efa_feature_ops {
    pub query: Option<unsafe extern "C" fn(*const c_char) -> bool>,
}

rdma_sys_support::layouts! {
    efa_ep_addr = "struct efa_ep_addr", size 32, align 8 {
        raw: 0, qpn: 16, pad: 18, qkey: 20, reserved: 24,
    }
    fi_efa_mr_attr = "struct fi_efa_mr_attr", size 8, align 2 {
        ic_id_validity: 0, recv_ic_id: 2, rdma_read_ic_id: 4, rdma_recv_ic_id: 6,
    }
    fi_efa_wq_attr = "struct fi_efa_wq_attr", size 32, align 8 {
        buffer: 0, entry_size: 8, num_entries: 12, doorbell: 16, max_batch: 24, caps: 28,
    }
    fi_efa_cq_attr = "struct fi_efa_cq_attr", size 16, align 8 {
        buffer: 0, entry_size: 8, num_entries: 12,
    }
    fi_efa_cq_init_attr = "struct fi_efa_cq_init_attr", size 40, align 8 {
        flags: 0, ext_mem_dmabuf.buffer: 8, ext_mem_dmabuf.length: 16, ext_mem_dmabuf.offset: 24,
        ext_mem_dmabuf.fd: 32,
    }
    fi_efa_ops_domain = "struct fi_efa_ops_domain", size 8, align 8 { query_mr: 0 }
    fi_efa_ops_gda = "struct fi_efa_ops_gda", size 40, align 8 {
        query_addr: 0, query_qp_wqs: 8, query_cq: 16, cq_open_ext: 24, get_mr_lkey: 32,
    }
    fi_efa_feature_ops = "struct fi_efa_feature_ops", size 8, align 8 { query: 0 }
}
