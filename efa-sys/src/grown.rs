//! Records that later releases have lengthened, at their larger size.
//!
//! A provider takes their size from the API version given to `fi_getinfo`. Zeroed, they are right
//! for every version.

#![allow(missing_docs, missing_debug_implementations, non_camel_case_types)]

use std::ffi::{c_int, c_void};

use libc::iovec;

use crate::generated::types::{fi_addr_t, fi_hmem_iface, fid_mr};

#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct fi_cq_err_entry {
    pub op_context: *mut c_void,
    pub flags: u64,
    pub len: usize,
    pub buf: *mut c_void,
    pub data: u64,
    pub tag: u64,
    pub olen: usize,
    pub err: c_int,
    pub prov_errno: c_int,
    pub err_data: *mut c_void,
    pub err_data_size: usize,
    /// Since API 1.20.
    pub src_addr: fi_addr_t,
}

#[repr(C)]
#[derive(Clone, Copy)]
pub struct fi_mr_attr {
    /// With [`FI_MR_DMABUF`](crate::FI_MR_DMABUF), points to [`fi_mr_dmabuf`](crate::fi_mr_dmabuf).
    pub mr_iov: *const iovec,
    pub iov_count: usize,
    pub access: u64,
    pub offset: u64,
    pub requested_key: u64,
    pub context: *mut c_void,
    pub auth_key_size: usize,
    pub auth_key: *mut u8,
    pub iface: fi_hmem_iface,
    pub device: fi_mr_attr_device,
    /// Since API 1.19.
    pub hmem_data: *mut c_void,
    /// Since API 1.22.
    pub page_size: usize,
    /// Since API 2.0.
    pub base_mr: *const fid_mr,
    /// Since API 2.0.
    pub sub_mr_cnt: usize,
}

#[repr(C)]
#[derive(Clone, Copy)]
pub union fi_mr_attr_device {
    pub reserved: u64,
    pub cuda: c_int,
    pub ze: c_int,
    pub neuron: c_int,
    pub synapseai: c_int,
    pub rocr: c_int,
}

#[repr(C)]
#[derive(Clone, Copy)]
pub struct fi_mr_modify {
    pub flags: u64,
    pub attr: fi_mr_attr,
}

macro_rules! zeroed_default {
    ($($record:ty),*) => {$(
        impl Default for $record {
            fn default() -> Self {
                // SAFETY: the record holds only integers and raw pointers.
                unsafe { std::mem::zeroed() }
            }
        }
    )*};
}

zeroed_default!(fi_cq_err_entry, fi_mr_attr, fi_mr_modify);

rdma_sys_support::layouts! {
    fi_cq_err_entry = "struct fi_cq_err_entry", size 88, align 8 {
        op_context: 0, flags: 8, len: 16, buf: 24, data: 32, tag: 40, olen: 48, err: 56,
        prov_errno: 60, err_data: 64, err_data_size: 72, src_addr: 80,
    }
    fi_mr_attr = "struct fi_mr_attr", size 112, align 8 {
        mr_iov: 0, iov_count: 8, access: 16, offset: 24, requested_key: 32, context: 40,
        auth_key_size: 48, auth_key: 56, iface: 64, device: 72, hmem_data: 80, page_size: 88,
        base_mr: 96, sub_mr_cnt: 104,
    }
    fi_mr_modify = "struct fi_mr_modify", size 120, align 8 { flags: 0, attr: 8 }
}
