//! Calls through a driver's function pointers. As in C, the pointer is not checked.

use std::ffi::{c_int, c_uint, c_void};

use super::port_doc;
use crate::generated::types::*;

/// Declares functions that pass all their arguments to the entry found at `=> path`.
macro_rules! forward {
    ($(fn $name:ident($($arg:ident: $ty:ty),*) $(-> $result:ty)? => $entry:expr;)*) => {$(
        #[doc = port_doc!($name)]
        #[inline(always)]
        pub unsafe fn $name($($arg: $ty),*) $(-> $result)? {
            // SAFETY: the caller passes a live object that was created with this operation.
            unsafe { $entry.unwrap_unchecked()($($arg),*) }
        }
    )*};
}

forward! {
    fn ibv_post_send(qp: *mut ibv_qp, wr: *mut ibv_send_wr, bad_wr: *mut *mut ibv_send_wr) -> c_int
        => (*(*qp).context).ops.post_send;
    fn ibv_post_recv(qp: *mut ibv_qp, wr: *mut ibv_recv_wr, bad_wr: *mut *mut ibv_recv_wr) -> c_int
        => (*(*qp).context).ops.post_recv;
    fn ibv_post_srq_recv(srq: *mut ibv_srq, wr: *mut ibv_recv_wr, bad_wr: *mut *mut ibv_recv_wr)
        -> c_int => (*(*srq).context).ops.post_srq_recv;
    fn ibv_post_wq_recv(wq: *mut ibv_wq, wr: *mut ibv_recv_wr, bad_wr: *mut *mut ibv_recv_wr)
        -> c_int => (*wq).post_recv;
    fn ibv_poll_cq(cq: *mut ibv_cq, num_entries: c_int, wc: *mut ibv_wc) -> c_int
        => (*(*cq).context).ops.poll_cq;
    fn ibv_req_notify_cq(cq: *mut ibv_cq, solicited_only: c_int) -> c_int
        => (*(*cq).context).ops.req_notify_cq;
    fn ibv_dealloc_mw(mw: *mut ibv_mw) -> c_int => (*(*mw).context).ops.dealloc_mw;
    fn ibv_memcpy_to_dm(dm: *mut ibv_dm, dm_offset: u64, host_addr: *const c_void, length: usize)
        -> c_int => (*dm).memcpy_to_dm;
    fn ibv_memcpy_from_dm(host_addr: *mut c_void, dm: *mut ibv_dm, dm_offset: u64, length: usize)
        -> c_int => (*dm).memcpy_from_dm;

    fn ibv_wr_start(qp: *mut ibv_qp_ex) => (*qp).wr_start;
    fn ibv_wr_complete(qp: *mut ibv_qp_ex) -> c_int => (*qp).wr_complete;
    fn ibv_wr_abort(qp: *mut ibv_qp_ex) => (*qp).wr_abort;
    fn ibv_wr_atomic_cmp_swp(qp: *mut ibv_qp_ex, rkey: u32, remote_addr: u64, compare: u64, swap: u64)
        => (*qp).wr_atomic_cmp_swp;
    fn ibv_wr_atomic_fetch_add(qp: *mut ibv_qp_ex, rkey: u32, remote_addr: u64, add: u64)
        => (*qp).wr_atomic_fetch_add;
    fn ibv_wr_atomic_write(qp: *mut ibv_qp_ex, rkey: u32, remote_addr: u64, value: *const c_void)
        => (*qp).wr_atomic_write;
    fn ibv_wr_bind_mw(qp: *mut ibv_qp_ex, mw: *mut ibv_mw, rkey: u32, info: *const ibv_mw_bind_info)
        => (*qp).wr_bind_mw;
    fn ibv_wr_local_inv(qp: *mut ibv_qp_ex, invalidate_rkey: u32) => (*qp).wr_local_inv;
    fn ibv_wr_rdma_read(qp: *mut ibv_qp_ex, rkey: u32, remote_addr: u64) => (*qp).wr_rdma_read;
    fn ibv_wr_rdma_write(qp: *mut ibv_qp_ex, rkey: u32, remote_addr: u64) => (*qp).wr_rdma_write;
    fn ibv_wr_rdma_write_imm(qp: *mut ibv_qp_ex, rkey: u32, remote_addr: u64, imm_data: __be32)
        => (*qp).wr_rdma_write_imm;
    fn ibv_wr_send(qp: *mut ibv_qp_ex) => (*qp).wr_send;
    fn ibv_wr_send_imm(qp: *mut ibv_qp_ex, imm_data: __be32) => (*qp).wr_send_imm;
    fn ibv_wr_send_inv(qp: *mut ibv_qp_ex, invalidate_rkey: u32) => (*qp).wr_send_inv;
    fn ibv_wr_send_tso(qp: *mut ibv_qp_ex, hdr: *mut c_void, hdr_sz: u16, mss: u16)
        => (*qp).wr_send_tso;
    fn ibv_wr_set_ud_addr(qp: *mut ibv_qp_ex, ah: *mut ibv_ah, remote_qpn: u32, remote_qkey: u32)
        => (*qp).wr_set_ud_addr;
    fn ibv_wr_set_xrc_srqn(qp: *mut ibv_qp_ex, remote_srqn: u32) => (*qp).wr_set_xrc_srqn;
    fn ibv_wr_set_inline_data(qp: *mut ibv_qp_ex, addr: *mut c_void, length: usize)
        => (*qp).wr_set_inline_data;
    fn ibv_wr_set_inline_data_list(qp: *mut ibv_qp_ex, num_buf: usize, list: *const ibv_data_buf)
        => (*qp).wr_set_inline_data_list;
    fn ibv_wr_set_sge(qp: *mut ibv_qp_ex, lkey: u32, addr: u64, length: u32) => (*qp).wr_set_sge;
    fn ibv_wr_set_sge_list(qp: *mut ibv_qp_ex, num_sge: usize, sg_list: *const ibv_sge)
        => (*qp).wr_set_sge_list;

    fn ibv_start_poll(cq: *mut ibv_cq_ex, attr: *mut ibv_poll_cq_attr) -> c_int => (*cq).start_poll;
    fn ibv_next_poll(cq: *mut ibv_cq_ex) -> c_int => (*cq).next_poll;
    fn ibv_end_poll(cq: *mut ibv_cq_ex) => (*cq).end_poll;
    fn ibv_wc_read_opcode(cq: *mut ibv_cq_ex) -> ibv_wc_opcode => (*cq).read_opcode;
    fn ibv_wc_read_vendor_err(cq: *mut ibv_cq_ex) -> u32 => (*cq).read_vendor_err;
    fn ibv_wc_read_byte_len(cq: *mut ibv_cq_ex) -> u32 => (*cq).read_byte_len;
    fn ibv_wc_read_imm_data(cq: *mut ibv_cq_ex) -> __be32 => (*cq).read_imm_data;
    fn ibv_wc_read_invalidated_rkey(cq: *mut ibv_cq_ex) -> u32 => (*cq).read_imm_data;
    fn ibv_wc_read_qp_num(cq: *mut ibv_cq_ex) -> u32 => (*cq).read_qp_num;
    fn ibv_wc_read_src_qp(cq: *mut ibv_cq_ex) -> u32 => (*cq).read_src_qp;
    fn ibv_wc_read_wc_flags(cq: *mut ibv_cq_ex) -> c_uint => (*cq).read_wc_flags;
    fn ibv_wc_read_slid(cq: *mut ibv_cq_ex) -> u32 => (*cq).read_slid;
    fn ibv_wc_read_sl(cq: *mut ibv_cq_ex) -> u8 => (*cq).read_sl;
    fn ibv_wc_read_dlid_path_bits(cq: *mut ibv_cq_ex) -> u8 => (*cq).read_dlid_path_bits;
    fn ibv_wc_read_completion_ts(cq: *mut ibv_cq_ex) -> u64 => (*cq).read_completion_ts;
    fn ibv_wc_read_completion_wallclock_ns(cq: *mut ibv_cq_ex) -> u64
        => (*cq).read_completion_wallclock_ns;
    fn ibv_wc_read_cvlan(cq: *mut ibv_cq_ex) -> u16 => (*cq).read_cvlan;
    fn ibv_wc_read_flow_tag(cq: *mut ibv_cq_ex) -> u32 => (*cq).read_flow_tag;
    fn ibv_wc_read_tm_info(cq: *mut ibv_cq_ex, tm_info: *mut ibv_wc_tm_info) => (*cq).read_tm_info;
}

#[doc = port_doc!(ibv_bind_mw)]
#[inline]
pub unsafe fn ibv_bind_mw(qp: *mut ibv_qp, mw: *mut ibv_mw, mw_bind: *mut ibv_mw_bind) -> c_int {
    // SAFETY: the caller passes live objects, and a driver that made a window can bind it.
    unsafe {
        let ibv_mw_bind_info { mr, addr, length, .. } = (*mw_bind).bind_info;
        if (*mw).type_ != ibv_mw_type::IBV_MW_TYPE_1 || (mr.is_null() && (addr | length) != 0) {
            return libc::EINVAL;
        }
        if !mr.is_null() && (*mr).pd != (*mw).pd {
            return libc::EPERM;
        }
        (*(*mw).context).ops.bind_mw.unwrap_unchecked()(qp, mw, mw_bind)
    }
}

/// The same queue, for the calls that take a plain one.
#[inline(always)]
pub const fn ibv_cq_ex_to_cq(cq: *mut ibv_cq_ex) -> *mut ibv_cq {
    cq.cast()
}

/// The key for a window's next binding: its low byte counts up and wraps.
#[inline]
pub const fn ibv_inc_rkey(rkey: u32) -> u32 {
    (rkey & !0xff) | (rkey as u8).wrapping_add(1) as u32
}

/// 1 if the mask `caps` holds the queue pair type, and 0 otherwise.
#[inline]
pub const fn ibv_is_qpt_supported(caps: u32, qpt: ibv_qp_type) -> c_int {
    (qpt.0 < u32::BITS && (caps >> qpt.0) & 1 == 1) as c_int
}

/// The UDP source port that RoCE v2 derives from a flow label.
#[inline]
pub const fn ibv_flow_label_to_udp_sport(flow_label: u32) -> u16 {
    let folded = (flow_label & 0x3fff) ^ ((flow_label >> 14) & 0x3f);
    (folded | IB_ROCE_UDP_ENCAP_VALID_PORT_MIN) as u16
}
