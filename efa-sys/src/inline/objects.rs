//! Opening, binding, naming and closing objects.

use std::ffi::{c_char, c_int, c_void};
use std::ptr::null_mut;

use crate::*;

forward! {
    fn fi_close(fid: *mut fid) -> c_int = [(*fid).ops].close;
    fn fi_control(fid: *mut fid, command: c_int, arg: *mut c_void) -> c_int = [(*fid).ops].control;
    fn fi_open_ops(fid: *mut fid, name: *const c_char, flags: u64, ops: *mut *mut c_void,
        context: *mut c_void) -> c_int = [(*fid).ops].ops_open;
    fn fi_set_ops(fid: *mut fid, name: *const c_char, flags: u64, ops: *mut c_void,
        context: *mut c_void) -> c_int = [(*fid).ops].ops_set if fi_ops;
    fn fi_domain(fabric: *mut fid_fabric, info: *mut fi_info, domain: *mut *mut fid_domain,
        context: *mut c_void) -> c_int = [(*fabric).ops].domain;
    fn fi_domain_bind(domain: *mut fid_domain, fid: *mut fid, flags: u64) -> c_int
        = [(*domain).fid.ops].bind(domain.cast(), fid, flags);
    fn fi_cq_open(domain: *mut fid_domain, attr: *mut fi_cq_attr, cq: *mut *mut fid_cq,
        context: *mut c_void) -> c_int = [(*domain).ops].cq_open;
    fn fi_cntr_open(domain: *mut fid_domain, attr: *mut fi_cntr_attr, cntr: *mut *mut fid_cntr,
        context: *mut c_void) -> c_int = [(*domain).ops].cntr_open;
    fn fi_wait_open(fabric: *mut fid_fabric, attr: *mut fi_wait_attr,
        waitset: *mut *mut fid_wait) -> c_int = [(*fabric).ops].wait_open;
    fn fi_poll_open(domain: *mut fid_domain, attr: *mut fi_poll_attr,
        pollset: *mut *mut fid_poll) -> c_int = [(*domain).ops].poll_open;
    fn fi_mr_reg(domain: *mut fid_domain, buf: *const c_void, len: usize, acs: u64, offset: u64,
        requested_key: u64, flags: u64, mr: *mut *mut fid_mr, context: *mut c_void) -> c_int
        = [(*domain).mr].reg(domain.cast(), buf, len, acs, offset, requested_key, flags, mr,
            context);
    fn fi_mr_regv(domain: *mut fid_domain, iov: *const iovec, count: usize, acs: u64, offset: u64,
        requested_key: u64, flags: u64, mr: *mut *mut fid_mr, context: *mut c_void) -> c_int
        = [(*domain).mr].regv(domain.cast(), iov, count, acs, offset, requested_key, flags, mr,
            context);
    fn fi_mr_regattr(domain: *mut fid_domain, attr: *const fi_mr_attr, flags: u64,
        mr: *mut *mut fid_mr) -> c_int = [(*domain).mr].regattr(domain.cast(), attr, flags, mr);
    fn fi_mr_bind(mr: *mut fid_mr, bfid: *mut fid, flags: u64) -> c_int
        = [(*mr).fid.ops].bind(mr.cast(), bfid, flags);
    fn fi_mr_enable(mr: *mut fid_mr) -> c_int
        = [(*mr).fid.ops].control(mr.cast(), FI_ENABLE, null_mut());
    fn fi_av_open(domain: *mut fid_domain, attr: *mut fi_av_attr, av: *mut *mut fid_av,
        context: *mut c_void) -> c_int = [(*domain).ops].av_open;
    fn fi_av_bind(av: *mut fid_av, fid: *mut fid, flags: u64) -> c_int
        = [(*av).fid.ops].bind(av.cast(), fid, flags);
    fn fi_av_insert(av: *mut fid_av, addr: *const c_void, count: usize, fi_addr: *mut fi_addr_t,
        flags: u64, context: *mut c_void) -> c_int = [(*av).ops].insert;
    fn fi_av_insertsvc(av: *mut fid_av, node: *const c_char, service: *const c_char,
        fi_addr: *mut fi_addr_t, flags: u64, context: *mut c_void) -> c_int = [(*av).ops].insertsvc;
    fn fi_av_insertsym(av: *mut fid_av, node: *const c_char, nodecnt: usize, service: *const c_char,
        svccnt: usize, fi_addr: *mut fi_addr_t, flags: u64, context: *mut c_void) -> c_int
        = [(*av).ops].insertsym;
    fn fi_av_remove(av: *mut fid_av, fi_addr: *mut fi_addr_t, count: usize, flags: u64) -> c_int
        = [(*av).ops].remove;
    fn fi_av_lookup(av: *mut fid_av, fi_addr: fi_addr_t, addr: *mut c_void,
        addrlen: *mut usize) -> c_int = [(*av).ops].lookup;
    fn fi_av_straddr(av: *mut fid_av, addr: *const c_void, buf: *mut c_char,
        len: *mut usize) -> *const c_char = [(*av).ops].straddr;
    fn fi_passive_ep(fabric: *mut fid_fabric, info: *mut fi_info, pep: *mut *mut fid_pep,
        context: *mut c_void) -> c_int = [(*fabric).ops].passive_ep;
    fn fi_endpoint(domain: *mut fid_domain, info: *mut fi_info, ep: *mut *mut fid_ep,
        context: *mut c_void) -> c_int = [(*domain).ops].endpoint;
    fn fi_scalable_ep(domain: *mut fid_domain, info: *mut fi_info, sep: *mut *mut fid_ep,
        context: *mut c_void) -> c_int = [(*domain).ops].scalable_ep;
    fn fi_ep_bind(ep: *mut fid_ep, bfid: *mut fid, flags: u64) -> c_int
        = [(*ep).fid.ops].bind(ep.cast(), bfid, flags);
    fn fi_pep_bind(pep: *mut fid_pep, bfid: *mut fid, flags: u64) -> c_int
        = [(*pep).fid.ops].bind(pep.cast(), bfid, flags);
    fn fi_scalable_ep_bind(sep: *mut fid_ep, bfid: *mut fid, flags: u64) -> c_int
        = [(*sep).fid.ops].bind(sep.cast(), bfid, flags);
    fn fi_enable(ep: *mut fid_ep) -> c_int
        = [(*ep).fid.ops].control(ep.cast(), FI_ENABLE, null_mut());
    fn fi_cancel(fid: fid_t, context: *mut c_void) -> isize = [(*fid.cast::<fid_ep>()).ops].cancel;
    fn fi_setopt(fid: fid_t, level: c_int, optname: c_int, optval: *const c_void,
        optlen: usize) -> c_int = [(*fid.cast::<fid_ep>()).ops].setopt;
    fn fi_getopt(fid: fid_t, level: c_int, optname: c_int, optval: *mut c_void,
        optlen: *mut usize) -> c_int = [(*fid.cast::<fid_ep>()).ops].getopt;
    fn fi_tx_context(ep: *mut fid_ep, idx: c_int, attr: *mut fi_tx_attr, tx_ep: *mut *mut fid_ep,
        context: *mut c_void) -> c_int = [(*ep).ops].tx_ctx;
    fn fi_rx_context(ep: *mut fid_ep, idx: c_int, attr: *mut fi_rx_attr, rx_ep: *mut *mut fid_ep,
        context: *mut c_void) -> c_int = [(*ep).ops].rx_ctx;
    fn fi_rx_size_left(ep: *mut fid_ep) -> isize = [(*ep).ops].rx_size_left;
    fn fi_tx_size_left(ep: *mut fid_ep) -> isize = [(*ep).ops].tx_size_left;
    fn fi_stx_context(domain: *mut fid_domain, attr: *mut fi_tx_attr, stx: *mut *mut fid_stx,
        context: *mut c_void) -> c_int = [(*domain).ops].stx_ctx;
    fn fi_srx_context(domain: *mut fid_domain, attr: *mut fi_rx_attr, rx_ep: *mut *mut fid_ep,
        context: *mut c_void) -> c_int = [(*domain).ops].srx_ctx;
    fn fi_setname(fid: fid_t, addr: *mut c_void, addrlen: usize) -> c_int
        = [(*fid.cast::<fid_ep>()).cm].setname;
    fn fi_getname(fid: fid_t, addr: *mut c_void, addrlen: *mut usize) -> c_int
        = [(*fid.cast::<fid_ep>()).cm].getname;
    fn fi_getpeer(ep: *mut fid_ep, addr: *mut c_void, addrlen: *mut usize) -> c_int
        = [(*ep).cm].getpeer;
    fn fi_listen(pep: *mut fid_pep) -> c_int = [(*pep).cm].listen;
    fn fi_connect(ep: *mut fid_ep, addr: *const c_void, param: *const c_void,
        paramlen: usize) -> c_int = [(*ep).cm].connect;
    fn fi_accept(ep: *mut fid_ep, param: *const c_void, paramlen: usize) -> c_int
        = [(*ep).cm].accept;
    fn fi_reject(pep: *mut fid_pep, handle: fid_t, param: *const c_void, paramlen: usize) -> c_int
        = [(*pep).cm].reject;
    fn fi_shutdown(ep: *mut fid_ep, flags: u64) -> c_int = [(*ep).cm].shutdown;
    fn fi_join(ep: *mut fid_ep, addr: *const c_void, flags: u64, mc: *mut *mut fid_mc,
        context: *mut c_void) -> c_int = [(*ep).cm].join if fi_ops_cm;
    fn fi_import_fid(fid: *mut fid, expfid: *mut fid, flags: u64) -> c_int = [(*fid).ops].bind;
}
