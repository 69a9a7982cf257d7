//! Completion queues, event queues, counters and waiting.

use std::ffi::{c_char, c_int, c_void};

use crate::*;

forward! {
    fn fi_trywait(fabric: *mut fid_fabric, fids: *mut *mut fid, count: c_int) -> c_int
        = [(*fabric).ops].trywait;
    fn fi_wait(waitset: *mut fid_wait, timeout: c_int) -> c_int = [(*waitset).ops].wait;
    fn fi_poll(pollset: *mut fid_poll, context: *mut *mut c_void, count: c_int) -> c_int
        = [(*pollset).ops].poll;
    fn fi_poll_add(pollset: *mut fid_poll, event_fid: *mut fid, flags: u64) -> c_int
        = [(*pollset).ops].poll_add;
    fn fi_poll_del(pollset: *mut fid_poll, event_fid: *mut fid, flags: u64) -> c_int
        = [(*pollset).ops].poll_del;
    fn fi_eq_open(fabric: *mut fid_fabric, attr: *mut fi_eq_attr, eq: *mut *mut fid_eq,
        context: *mut c_void) -> c_int = [(*fabric).ops].eq_open;
    fn fi_eq_read(eq: *mut fid_eq, event: *mut u32, buf: *mut c_void, len: usize,
        flags: u64) -> isize = [(*eq).ops].read;
    fn fi_eq_readerr(eq: *mut fid_eq, buf: *mut fi_eq_err_entry, flags: u64) -> isize
        = [(*eq).ops].readerr;
    fn fi_eq_write(eq: *mut fid_eq, event: u32, buf: *const c_void, len: usize, flags: u64) -> isize
        = [(*eq).ops].write;
    fn fi_eq_sread(eq: *mut fid_eq, event: *mut u32, buf: *mut c_void, len: usize, timeout: c_int,
        flags: u64) -> isize = [(*eq).ops].sread;
    fn fi_eq_strerror(eq: *mut fid_eq, prov_errno: c_int, err_data: *const c_void, buf: *mut c_char,
        len: usize) -> *const c_char = [(*eq).ops].strerror;
    fn fi_cq_read(cq: *mut fid_cq, buf: *mut c_void, count: usize) -> isize = [(*cq).ops].read;
    fn fi_cq_readfrom(cq: *mut fid_cq, buf: *mut c_void, count: usize,
        src_addr: *mut fi_addr_t) -> isize = [(*cq).ops].readfrom;
    fn fi_cq_readerr(cq: *mut fid_cq, buf: *mut fi_cq_err_entry, flags: u64) -> isize
        = [(*cq).ops].readerr;
    fn fi_cq_sread(cq: *mut fid_cq, buf: *mut c_void, count: usize, cond: *const c_void,
        timeout: c_int) -> isize = [(*cq).ops].sread;
    fn fi_cq_sreadfrom(cq: *mut fid_cq, buf: *mut c_void, count: usize, src_addr: *mut fi_addr_t,
        cond: *const c_void, timeout: c_int) -> isize = [(*cq).ops].sreadfrom;
    fn fi_cq_signal(cq: *mut fid_cq) -> c_int = [(*cq).ops].signal;
    fn fi_cq_strerror(cq: *mut fid_cq, prov_errno: c_int, err_data: *const c_void, buf: *mut c_char,
        len: usize) -> *const c_char = [(*cq).ops].strerror;
    fn fi_cntr_read(cntr: *mut fid_cntr) -> u64 = [(*cntr).ops].read;
    fn fi_cntr_readerr(cntr: *mut fid_cntr) -> u64 = [(*cntr).ops].readerr;
    fn fi_cntr_add(cntr: *mut fid_cntr, value: u64) -> c_int = [(*cntr).ops].add;
    fn fi_cntr_adderr(cntr: *mut fid_cntr, value: u64) -> c_int
        = [(*cntr).ops].adderr if fi_ops_cntr;
    fn fi_cntr_set(cntr: *mut fid_cntr, value: u64) -> c_int = [(*cntr).ops].set;
    fn fi_cntr_seterr(cntr: *mut fid_cntr, value: u64) -> c_int
        = [(*cntr).ops].seterr if fi_ops_cntr;
    fn fi_cntr_wait(cntr: *mut fid_cntr, threshold: u64, timeout: c_int) -> c_int
        = [(*cntr).ops].wait;
}
