//! Messages, RMA, tagged messages and atomics.

use std::ffi::{c_int, c_void};

use crate::*;

forward! {
    fn fi_recv(ep: *mut fid_ep, buf: *mut c_void, len: usize, desc: *mut c_void,
        src_addr: fi_addr_t, context: *mut c_void) -> isize = [(*ep).msg].recv;
    fn fi_recvv(ep: *mut fid_ep, iov: *const iovec, desc: *mut *mut c_void, count: usize,
        src_addr: fi_addr_t, context: *mut c_void) -> isize = [(*ep).msg].recvv;
    fn fi_recvmsg(ep: *mut fid_ep, msg: *const fi_msg, flags: u64) -> isize = [(*ep).msg].recvmsg;
    fn fi_send(ep: *mut fid_ep, buf: *const c_void, len: usize, desc: *mut c_void,
        dest_addr: fi_addr_t, context: *mut c_void) -> isize = [(*ep).msg].send;
    fn fi_sendv(ep: *mut fid_ep, iov: *const iovec, desc: *mut *mut c_void, count: usize,
        dest_addr: fi_addr_t, context: *mut c_void) -> isize = [(*ep).msg].sendv;
    fn fi_sendmsg(ep: *mut fid_ep, msg: *const fi_msg, flags: u64) -> isize = [(*ep).msg].sendmsg;
    fn fi_inject(ep: *mut fid_ep, buf: *const c_void, len: usize, dest_addr: fi_addr_t) -> isize
        = [(*ep).msg].inject;
    fn fi_senddata(ep: *mut fid_ep, buf: *const c_void, len: usize, desc: *mut c_void, data: u64,
        dest_addr: fi_addr_t, context: *mut c_void) -> isize = [(*ep).msg].senddata;
    fn fi_injectdata(ep: *mut fid_ep, buf: *const c_void, len: usize, data: u64,
        dest_addr: fi_addr_t) -> isize = [(*ep).msg].injectdata;
    fn fi_read(ep: *mut fid_ep, buf: *mut c_void, len: usize, desc: *mut c_void,
        src_addr: fi_addr_t, addr: u64, key: u64, context: *mut c_void) -> isize = [(*ep).rma].read;
    fn fi_readv(ep: *mut fid_ep, iov: *const iovec, desc: *mut *mut c_void, count: usize,
        src_addr: fi_addr_t, addr: u64, key: u64, context: *mut c_void) -> isize
        = [(*ep).rma].readv;
    fn fi_readmsg(ep: *mut fid_ep, msg: *const fi_msg_rma, flags: u64) -> isize
        = [(*ep).rma].readmsg;
    fn fi_write(ep: *mut fid_ep, buf: *const c_void, len: usize, desc: *mut c_void,
        dest_addr: fi_addr_t, addr: u64, key: u64, context: *mut c_void) -> isize
        = [(*ep).rma].write;
    fn fi_writev(ep: *mut fid_ep, iov: *const iovec, desc: *mut *mut c_void, count: usize,
        dest_addr: fi_addr_t, addr: u64, key: u64, context: *mut c_void) -> isize
        = [(*ep).rma].writev;
    fn fi_writemsg(ep: *mut fid_ep, msg: *const fi_msg_rma, flags: u64) -> isize
        = [(*ep).rma].writemsg;
    fn fi_inject_write(ep: *mut fid_ep, buf: *const c_void, len: usize, dest_addr: fi_addr_t,
        addr: u64, key: u64) -> isize = [(*ep).rma].inject;
    fn fi_writedata(ep: *mut fid_ep, buf: *const c_void, len: usize, desc: *mut c_void, data: u64,
        dest_addr: fi_addr_t, addr: u64, key: u64, context: *mut c_void) -> isize
        = [(*ep).rma].writedata;
    fn fi_inject_writedata(ep: *mut fid_ep, buf: *const c_void, len: usize, data: u64,
        dest_addr: fi_addr_t, addr: u64, key: u64) -> isize = [(*ep).rma].injectdata;
    fn fi_trecv(ep: *mut fid_ep, buf: *mut c_void, len: usize, desc: *mut c_void,
        src_addr: fi_addr_t, tag: u64, ignore: u64, context: *mut c_void) -> isize
        = [(*ep).tagged].recv;
    fn fi_trecvv(ep: *mut fid_ep, iov: *const iovec, desc: *mut *mut c_void, count: usize,
        src_addr: fi_addr_t, tag: u64, ignore: u64, context: *mut c_void) -> isize
        = [(*ep).tagged].recvv;
    fn fi_trecvmsg(ep: *mut fid_ep, msg: *const fi_msg_tagged, flags: u64) -> isize
        = [(*ep).tagged].recvmsg;
    fn fi_tsend(ep: *mut fid_ep, buf: *const c_void, len: usize, desc: *mut c_void,
        dest_addr: fi_addr_t, tag: u64, context: *mut c_void) -> isize = [(*ep).tagged].send;
    fn fi_tsendv(ep: *mut fid_ep, iov: *const iovec, desc: *mut *mut c_void, count: usize,
        dest_addr: fi_addr_t, tag: u64, context: *mut c_void) -> isize = [(*ep).tagged].sendv;
    fn fi_tsendmsg(ep: *mut fid_ep, msg: *const fi_msg_tagged, flags: u64) -> isize
        = [(*ep).tagged].sendmsg;
    fn fi_tinject(ep: *mut fid_ep, buf: *const c_void, len: usize, dest_addr: fi_addr_t,
        tag: u64) -> isize = [(*ep).tagged].inject;
    fn fi_tsenddata(ep: *mut fid_ep, buf: *const c_void, len: usize, desc: *mut c_void, data: u64,
        dest_addr: fi_addr_t, tag: u64, context: *mut c_void) -> isize = [(*ep).tagged].senddata;
    fn fi_tinjectdata(ep: *mut fid_ep, buf: *const c_void, len: usize, data: u64,
        dest_addr: fi_addr_t, tag: u64) -> isize = [(*ep).tagged].injectdata;
    fn fi_atomic(ep: *mut fid_ep, buf: *const c_void, count: usize, desc: *mut c_void,
        dest_addr: fi_addr_t, addr: u64, key: u64, datatype: fi_datatype, op: fi_op,
        context: *mut c_void) -> isize = [(*ep).atomic].write;
    fn fi_atomicv(ep: *mut fid_ep, iov: *const fi_ioc, desc: *mut *mut c_void, count: usize,
        dest_addr: fi_addr_t, addr: u64, key: u64, datatype: fi_datatype, op: fi_op,
        context: *mut c_void) -> isize = [(*ep).atomic].writev;
    fn fi_atomicmsg(ep: *mut fid_ep, msg: *const fi_msg_atomic, flags: u64) -> isize
        = [(*ep).atomic].writemsg;
    fn fi_inject_atomic(ep: *mut fid_ep, buf: *const c_void, count: usize, dest_addr: fi_addr_t,
        addr: u64, key: u64, datatype: fi_datatype, op: fi_op) -> isize = [(*ep).atomic].inject;
    fn fi_fetch_atomic(ep: *mut fid_ep, buf: *const c_void, count: usize, desc: *mut c_void,
        result: *mut c_void, result_desc: *mut c_void, dest_addr: fi_addr_t, addr: u64, key: u64,
        datatype: fi_datatype, op: fi_op, context: *mut c_void) -> isize = [(*ep).atomic].readwrite;
    fn fi_fetch_atomicv(ep: *mut fid_ep, iov: *const fi_ioc, desc: *mut *mut c_void, count: usize,
        resultv: *mut fi_ioc, result_desc: *mut *mut c_void, result_count: usize,
        dest_addr: fi_addr_t, addr: u64, key: u64, datatype: fi_datatype, op: fi_op,
        context: *mut c_void) -> isize = [(*ep).atomic].readwritev;
    fn fi_fetch_atomicmsg(ep: *mut fid_ep, msg: *const fi_msg_atomic, resultv: *mut fi_ioc,
        result_desc: *mut *mut c_void, result_count: usize, flags: u64) -> isize
        = [(*ep).atomic].readwritemsg;
    fn fi_compare_atomic(ep: *mut fid_ep, buf: *const c_void, count: usize, desc: *mut c_void,
        compare: *const c_void, compare_desc: *mut c_void, result: *mut c_void,
        result_desc: *mut c_void, dest_addr: fi_addr_t, addr: u64, key: u64, datatype: fi_datatype,
        op: fi_op, context: *mut c_void) -> isize = [(*ep).atomic].compwrite;
    fn fi_compare_atomicv(ep: *mut fid_ep, iov: *const fi_ioc, desc: *mut *mut c_void, count: usize,
        comparev: *const fi_ioc, compare_desc: *mut *mut c_void, compare_count: usize,
        resultv: *mut fi_ioc, result_desc: *mut *mut c_void, result_count: usize,
        dest_addr: fi_addr_t, addr: u64, key: u64, datatype: fi_datatype, op: fi_op,
        context: *mut c_void) -> isize = [(*ep).atomic].compwritev;
    fn fi_compare_atomicmsg(ep: *mut fid_ep, msg: *const fi_msg_atomic, comparev: *const fi_ioc,
        compare_desc: *mut *mut c_void, compare_count: usize, resultv: *mut fi_ioc,
        result_desc: *mut *mut c_void, result_count: usize, flags: u64) -> isize
        = [(*ep).atomic].compwritemsg;
    fn fi_atomicvalid(ep: *mut fid_ep, datatype: fi_datatype, op: fi_op, count: *mut usize) -> c_int
        = [(*ep).atomic].writevalid;
    fn fi_fetch_atomicvalid(ep: *mut fid_ep, datatype: fi_datatype, op: fi_op,
        count: *mut usize) -> c_int = [(*ep).atomic].readwritevalid;
    fn fi_compare_atomicvalid(ep: *mut fid_ep, datatype: fi_datatype, op: fi_op,
        count: *mut usize) -> c_int = [(*ep).atomic].compwritevalid;
    fn fi_query_atomic(domain: *mut fid_domain, datatype: fi_datatype, op: fi_op,
        attr: *mut fi_atomic_attr, flags: u64) -> c_int
        = [(*domain).ops].query_atomic if fi_ops_domain;
}
