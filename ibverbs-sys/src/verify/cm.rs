//! Each port from librdmacm's headers beside its C twin.

use std::cell::RefCell;
use std::ffi::c_int;
use std::ptr::null_mut;

use rdma_sys_support::assert_same;

use super::fake::{Fake, leak, marker, object};
use crate::*;

thread_local! {
    /// What the driver saw. Requests live on their poster's stack, so a spy cannot compare them.
    static POSTED: RefCell<Vec<String>> = const { RefCell::new(Vec::new()) };
    static POLL_RESULTS: RefCell<Vec<c_int>> = const { RefCell::new(Vec::new()) };
}

unsafe extern "C" fn send(
    qp: *mut ibv_qp,
    wr: *mut ibv_send_wr,
    _: *mut *mut ibv_send_wr,
) -> c_int {
    unsafe {
        let ibv_send_wr { wr_id, next, sg_list, num_sge, opcode, send_flags, wr, .. } = *wr;
        let target = match opcode {
            _ if (*qp).qp_type == ibv_qp_type::IBV_QPT_UD => format!("{:?}", wr.ud),
            ibv_wr_opcode::IBV_WR_SEND => String::new(),
            _ => format!("{:?}", wr.rdma),
        };
        let seen = (wr_id, next, *sg_list, num_sge, opcode, send_flags, target);
        POSTED.with_borrow_mut(|posted| posted.push(format!("{seen:?}")));
    }
    libc::ENOMEM
}

unsafe extern "C" fn receive<Q>(
    q: *mut Q,
    wr: *mut ibv_recv_wr,
    _: *mut *mut ibv_recv_wr,
) -> c_int {
    let seen = unsafe { (q, (*wr).wr_id, (*wr).next, *(*wr).sg_list, (*wr).num_sge) };
    POSTED.with_borrow_mut(|posted| posted.push(format!("{seen:?}")));
    0
}

unsafe extern "C" fn poll(_: *mut ibv_cq, _: c_int, _: *mut ibv_wc) -> c_int {
    POLL_RESULTS.with_borrow_mut(|results| results.pop().unwrap_or(-99))
}

fn identifier() -> (Fake, *mut rdma_cm_id) {
    let fake = Fake::new(include_str!("cm.rs"));
    let (qp, pd) = (object!(fake, ibv_qp), marker(9));
    let (send_cq, recv_cq) = (object!(fake, ibv_cq), object!(fake, ibv_cq));
    (fake, leak(rdma_cm_id { qp, pd, send_cq, recv_cq, ..Default::default() }))
}

#[test]
fn posting() {
    let (fake, id) = identifier();
    let spy = &fake.spy;
    let sge = leak(ibv_sge { addr: 1, length: 2, lkey: 3 });
    let at = marker(2);
    let mr = leak(ibv_mr { addr: at, length: 64, lkey: 5, ..Default::default() });
    unsafe {
        let ops = &mut (*fake.context).ops;
        ops.post_send = Some(send);
        ops.post_recv = Some(receive);
        ops.post_srq_recv = Some(receive);
        for srq in [null_mut(), object!(fake, ibv_srq)] {
            (*id).srq = srq;
            assert_same!(spy, rdma_post_recvv(id, marker(1), sge, 1));
            assert_same!(spy, rdma_post_recv(id, marker(1), at, 8, mr));
        }
        assert_same!(spy, rdma_post_sendv(id, marker(1), sge, 1, 2));
        assert_same!(spy, rdma_post_readv(id, marker(1), sge, 1, 2, 3, 4));
        assert_same!(spy, rdma_post_writev(id, marker(1), sge, 1, 2, 3, 4));
        assert_same!(spy, rdma_post_send(id, marker(1), at, 8, null_mut(), 2));
        assert_same!(spy, rdma_post_read(id, marker(1), at, 8, mr, 2, 3, 4));
        assert_same!(spy, rdma_post_write(id, marker(1), at, 8, mr, 2, 3, 4));
        (*(*id).qp).qp_type = ibv_qp_type::IBV_QPT_UD;
        assert_same!(spy, rdma_post_ud_send(id, marker(1), at, 8, mr, 2, marker(3), 4));
    }
    let posted = POSTED.take();
    assert_eq!(posted.len(), 22);
    for pair in posted.chunks(2) {
        assert_eq!(pair[0], pair[1]);
    }
}

#[test]
fn addresses_and_regions() {
    let (Fake { spy, library, .. }, id) = identifier();
    unsafe {
        assert_same!(spy, rdma_get_local_addr(id));
        assert_same!(spy, rdma_get_peer_addr(id));
        for status in [0, libc::EBUSY] {
            spy.set_result(status as u64);
            assert_same!(spy, rdma_seterrno(status));
            assert_same!(spy, rdma_dereg_mr(marker(1)), compare 1, |mr| library.rdma_dereg_mr(mr));
        }
        assert_same!(spy, rdma_reg_msgs(id, marker(1), 2), compare 4,
            |a, b, c| library.rdma_reg_msgs(a, b, c));
        assert_same!(spy, rdma_reg_read(id, marker(1), 2), compare 4,
            |a, b, c| library.rdma_reg_read(a, b, c));
        assert_same!(spy, rdma_reg_write(id, marker(1), 2), compare 4,
            |a, b, c| library.rdma_reg_write(a, b, c));
    }
}

#[test]
fn waiting() {
    let (Fake { spy, library, context, .. }, id) = identifier();
    unsafe {
        (*context).ops.poll_cq = Some(poll);
        let scripts: [(&[c_int], u64); 5] =
            [(&[1], 0), (&[-5], 0), (&[0, 1], 0), (&[0], 5), (&[0, 0, 0, 0, 1], 0)];
        for (polls, status) in scripts {
            spy.set_result(status);
            POLL_RESULTS.set(polls.repeat(4).into_iter().rev().collect());
            assert_same!(spy, rdma_get_send_comp(id, marker(1)), compare 1,
                |id, wc| library.rdma_get_send_comp(id, wc).unwrap());
            assert_same!(spy, rdma_get_recv_comp(id, marker(1)), compare 1,
                |id, wc| library.rdma_get_recv_comp(id, wc).unwrap());
            assert_eq!(POLL_RESULTS.take(), []);
        }
    }
}
