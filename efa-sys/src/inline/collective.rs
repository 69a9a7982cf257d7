//! Collectives and their address sets.

use std::ffi::{c_int, c_void};

use crate::*;

forward! {
    fn fi_av_set(av: *mut fid_av, attr: *mut fi_av_set_attr, set: *mut *mut fid_av_set,
        context: *mut c_void) -> c_int = [(*av).ops].av_set if fi_ops_av;
    fn fi_av_set_union(dst: *mut fid_av_set, src: *const fid_av_set) -> c_int
        = [(*dst).ops].set_union;
    fn fi_av_set_intersect(dst: *mut fid_av_set, src: *const fid_av_set) -> c_int
        = [(*dst).ops].intersect;
    fn fi_av_set_diff(dst: *mut fid_av_set, src: *const fid_av_set) -> c_int = [(*dst).ops].diff;
    fn fi_av_set_insert(set: *mut fid_av_set, addr: fi_addr_t) -> c_int = [(*set).ops].insert;
    fn fi_av_set_remove(set: *mut fid_av_set, addr: fi_addr_t) -> c_int = [(*set).ops].remove;
    fn fi_av_set_addr(set: *mut fid_av_set, coll_addr: *mut fi_addr_t) -> c_int = [(*set).ops].addr;
    fn fi_barrier(ep: *mut fid_ep, coll_addr: fi_addr_t, context: *mut c_void) -> isize
        = [(*ep).collective].barrier;
    fn fi_broadcast(ep: *mut fid_ep, buf: *mut c_void, count: usize, desc: *mut c_void,
        coll_addr: fi_addr_t, root_addr: fi_addr_t, datatype: fi_datatype, flags: u64,
        context: *mut c_void) -> isize = [(*ep).collective].broadcast;
    fn fi_alltoall(ep: *mut fid_ep, buf: *const c_void, count: usize, desc: *mut c_void,
        result: *mut c_void, result_desc: *mut c_void, coll_addr: fi_addr_t, datatype: fi_datatype,
        flags: u64, context: *mut c_void) -> isize = [(*ep).collective].alltoall;
    fn fi_allreduce(ep: *mut fid_ep, buf: *const c_void, count: usize, desc: *mut c_void,
        result: *mut c_void, result_desc: *mut c_void, coll_addr: fi_addr_t, datatype: fi_datatype,
        op: fi_op, flags: u64, context: *mut c_void) -> isize = [(*ep).collective].allreduce;
    fn fi_allgather(ep: *mut fid_ep, buf: *const c_void, count: usize, desc: *mut c_void,
        result: *mut c_void, result_desc: *mut c_void, coll_addr: fi_addr_t, datatype: fi_datatype,
        flags: u64, context: *mut c_void) -> isize = [(*ep).collective].allgather;
    fn fi_reduce_scatter(ep: *mut fid_ep, buf: *const c_void, count: usize, desc: *mut c_void,
        result: *mut c_void, result_desc: *mut c_void, coll_addr: fi_addr_t, datatype: fi_datatype,
        op: fi_op, flags: u64, context: *mut c_void) -> isize = [(*ep).collective].reduce_scatter;
    fn fi_reduce(ep: *mut fid_ep, buf: *const c_void, count: usize, desc: *mut c_void,
        result: *mut c_void, result_desc: *mut c_void, coll_addr: fi_addr_t, root_addr: fi_addr_t,
        datatype: fi_datatype, op: fi_op, flags: u64, context: *mut c_void) -> isize
        = [(*ep).collective].reduce;
    fn fi_scatter(ep: *mut fid_ep, buf: *const c_void, count: usize, desc: *mut c_void,
        result: *mut c_void, result_desc: *mut c_void, coll_addr: fi_addr_t, root_addr: fi_addr_t,
        datatype: fi_datatype, flags: u64, context: *mut c_void) -> isize
        = [(*ep).collective].scatter;
    fn fi_gather(ep: *mut fid_ep, buf: *const c_void, count: usize, desc: *mut c_void,
        result: *mut c_void, result_desc: *mut c_void, coll_addr: fi_addr_t, root_addr: fi_addr_t,
        datatype: fi_datatype, flags: u64, context: *mut c_void) -> isize
        = [(*ep).collective].gather;
    fn fi_query_collective(domain: *mut fid_domain, coll: fi_collective_op,
        attr: *mut fi_collective_attr, flags: u64) -> c_int
        = [(*domain).ops].query_collective if fi_ops_domain;
}
