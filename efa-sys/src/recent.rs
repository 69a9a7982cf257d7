//! What releases up to 2.6 added to the 1.17 headers from which the rest is generated.

#![allow(missing_docs, non_camel_case_types)]

use std::ffi::{c_int, c_void};

use crate::*;

pub const FI_RESCAN: u64 = 1 << 35;
pub const FI_MR_DMABUF: u64 = 1 << 40;
pub const FI_MR_SINGLE_USE: u64 = 1 << 41;
pub const FI_FIREWALL_ADDR: u64 = 1 << 42;
pub const FI_TAGGED_DIRECTED_RECV: u64 = 1 << 45;
pub const FI_TAGGED_MULTI_RECV: u64 = 1 << 46;
/// Since 2.0. The bit was [`FI_VARIABLE_MSG`].
pub const FI_EXACT_DIRECTED_RECV: u64 = 1 << 48;
pub const FI_AUTH_KEY: u64 = 1 << 57;
pub const FI_AV_AUTH_KEY: usize = usize::MAX;

pub const FI_ENOMR: c_int = 270;
pub const FI_EFIREWALLADDR: c_int = 271;
pub const FI_EPROTO: c_int = libc::EPROTO;

pub const FI_OPT_CUDA_API_PERMITTED: c_int = 10;
pub const FI_OPT_SHARED_MEMORY_PERMITTED: c_int = 11;
pub const FI_OPT_MAX_MSG_SIZE: c_int = 12;
pub const FI_OPT_MAX_TAGGED_SIZE: c_int = 13;
pub const FI_OPT_MAX_RMA_SIZE: c_int = 14;
pub const FI_OPT_MAX_ATOMIC_SIZE: c_int = 15;
pub const FI_OPT_INJECT_MSG_SIZE: c_int = 16;
pub const FI_OPT_INJECT_TAGGED_SIZE: c_int = 17;
pub const FI_OPT_INJECT_RMA_SIZE: c_int = 18;
pub const FI_OPT_INJECT_ATOMIC_SIZE: c_int = 19;
pub const FI_OPT_FIREWALL_ADDR: c_int = 20;

pub const FI_GET_FD: c_int = FI_EXPORT_FID + 1;

impl fi_progress {
    pub const FI_PROGRESS_CONTROL_UNIFIED: Self = Self(3);
}

impl fi_cntr_events {
    pub const FI_CNTR_EVENTS_BYTES: Self = Self(1);
}

impl fi_datatype {
    pub const FI_FLOAT16: Self = Self(16);
    pub const FI_BFLOAT16: Self = Self(17);
    pub const FI_FLOAT8_E4M3: Self = Self(18);
    pub const FI_FLOAT8_E5M2: Self = Self(19);
}

impl fi_op {
    pub const FI_DIFF: Self = Self(19);
}

/// Since API 1.20.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct fi_mr_dmabuf {
    pub fd: c_int,
    /// Where the region starts within the dmabuf.
    pub offset: u64,
    pub len: usize,
    /// The address of the dmabuf's first byte.
    pub base_addr: *mut c_void,
}

/// Since API 1.20.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct fi_mr_auth_key {
    pub av: *mut fid_av,
    pub src_addr: fi_addr_t,
}

/// [`fi_domain_attr`] as libfabric 2.5 and later allocate it. Older libraries allocate less.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct fi_domain_attr_2_5 {
    pub base: fi_domain_attr,
    pub max_ep_auth_key: usize,
    pub max_group_id: u32,
    pub max_cntr_value: u64,
    pub max_err_cntr_value: u64,
}

rdma_sys_support::layouts! {
    fi_mr_dmabuf = "struct fi_mr_dmabuf", size 32, align 8 {
        fd: 0, offset: 8, len: 16, base_addr: 24,
    }
    fi_mr_auth_key = "struct fi_mr_auth_key", size 16, align 8 { av: 0, src_addr: 8 }
    fi_domain_attr_2_5 = "struct fi_domain_attr", size 224, align 8 {
        max_ep_auth_key: 192, max_group_id: 200, max_cntr_value: 208, max_err_cntr_value: 216,
    }
}
