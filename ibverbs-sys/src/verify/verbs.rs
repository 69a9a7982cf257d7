//! Each port from `verbs.h` beside its C twin.

use std::mem::offset_of;
use std::ptr::{null, null_mut};

use rdma_sys_support::assert_same;

use super::fake::{Fake, leak, marker, object};
use crate::*;

fn fake() -> Fake {
    let fake = Fake::new(include_str!("verbs.rs"));
    fake.spy.set_result(0x51);
    fake
}

#[test]
fn classic_data_path() {
    let fake = fake();
    let spy = &fake.spy;
    let (qp, cq, srq) = (object!(fake, ibv_qp), object!(fake, ibv_cq), object!(fake, ibv_srq));
    let (wq, dm) = (fake.table::<ibv_wq>(), fake.table::<ibv_dm>());
    unsafe {
        let calls = assert_same!(spy, ibv_post_send(qp, marker(1), marker(2)));
        assert_eq!(calls[0].arguments, [qp as u32, 0x100, 0x200]);
        assert_same!(spy, ibv_post_recv(qp, marker(1), marker(2)));
        assert_same!(spy, ibv_post_srq_recv(srq, marker(1), marker(2)));
        assert_same!(spy, ibv_post_wq_recv(wq, marker(1), marker(2)));
        assert_same!(spy, ibv_poll_cq(cq, 3, marker(1)));
        assert_same!(spy, ibv_req_notify_cq(cq, 1));
        assert_same!(spy, ibv_memcpy_to_dm(dm, 1, marker(2), 3));
        assert_same!(spy, ibv_memcpy_from_dm(marker(1), dm, 2, 3));
    }
}

#[test]
fn request_builders() {
    let fake = fake();
    let (spy, qp) = (&fake.spy, fake.table::<ibv_qp_ex>());
    unsafe {
        assert_same!(spy, ibv_wr_start(qp));
        assert_same!(spy, ibv_wr_complete(qp));
        assert_same!(spy, ibv_wr_abort(qp));
        assert_same!(spy, ibv_wr_atomic_cmp_swp(qp, 1, 2, 3, 4));
        assert_same!(spy, ibv_wr_atomic_fetch_add(qp, 1, 2, 3));
        assert_same!(spy, ibv_wr_atomic_write(qp, 1, 2, marker(3)));
        assert_same!(spy, ibv_wr_bind_mw(qp, marker(1), 2, marker(3)));
        assert_same!(spy, ibv_wr_local_inv(qp, 1));
        assert_same!(spy, ibv_wr_rdma_read(qp, 1, 2));
        assert_same!(spy, ibv_wr_rdma_write(qp, 1, 2));
        assert_same!(spy, ibv_wr_rdma_write_imm(qp, 1, 2, 3));
        assert_same!(spy, ibv_wr_send(qp));
        assert_same!(spy, ibv_wr_send_imm(qp, 1));
        assert_same!(spy, ibv_wr_send_inv(qp, 1));
        assert_same!(spy, ibv_wr_send_tso(qp, marker(1), 2, 3));
        assert_same!(spy, ibv_wr_set_ud_addr(qp, marker(1), 2, 3));
        assert_same!(spy, ibv_wr_set_xrc_srqn(qp, 1));
        assert_same!(spy, ibv_wr_set_inline_data(qp, marker(1), 2));
        assert_same!(spy, ibv_wr_set_inline_data_list(qp, 1, marker(2)));
        assert_same!(spy, ibv_wr_set_sge(qp, 1, 2, 3));
        assert_same!(spy, ibv_wr_set_sge_list(qp, 1, marker(2)));
    }
}

#[test]
fn completion_readers() {
    let fake = fake();
    let (spy, cq) = (&fake.spy, fake.table::<ibv_cq_ex>());
    unsafe {
        assert_same!(spy, ibv_cq_ex_to_cq(cq));
        assert_same!(spy, ibv_start_poll(cq, marker(1)));
        assert_same!(spy, ibv_next_poll(cq));
        assert_same!(spy, ibv_end_poll(cq));
        assert_same!(spy, ibv_wc_read_opcode(cq));
        assert_same!(spy, ibv_wc_read_vendor_err(cq));
        assert_same!(spy, ibv_wc_read_byte_len(cq));
        assert_same!(spy, ibv_wc_read_imm_data(cq));
        assert_same!(spy, ibv_wc_read_invalidated_rkey(cq));
        assert_same!(spy, ibv_wc_read_qp_num(cq));
        assert_same!(spy, ibv_wc_read_src_qp(cq));
        assert_same!(spy, ibv_wc_read_wc_flags(cq));
        assert_same!(spy, ibv_wc_read_slid(cq));
        assert_same!(spy, ibv_wc_read_sl(cq));
        assert_same!(spy, ibv_wc_read_dlid_path_bits(cq));
        assert_same!(spy, ibv_wc_read_completion_ts(cq));
        assert_same!(spy, ibv_wc_read_completion_wallclock_ns(cq));
        assert_same!(spy, ibv_wc_read_cvlan(cq));
        assert_same!(spy, ibv_wc_read_flow_tag(cq));
        assert_same!(spy, ibv_wc_read_tm_info(cq, marker(1)));
    }
}

#[test]
fn arithmetic() {
    let spy = &fake().spy;
    for value in [0, 1, 0xfe, 0xff, 0x1234_56ff, 0xf_c000, 0xa_5a5a, u32::MAX] {
        unsafe {
            assert_same!(spy, ibv_inc_rkey(value));
            assert_same!(spy, ibv_flow_label_to_udp_sport(value));
            for kind in 0..31 {
                assert_same!(spy, ibv_is_qpt_supported(value, ibv_qp_type(kind)));
            }
        }
    }
}

#[test]
fn windows() {
    let fake = fake();
    let (spy, pd, mw) = (&fake.spy, object!(fake, ibv_pd), object!(fake, ibv_mw));
    let own = leak(ibv_mr { pd, ..Default::default() });
    let kinds = [ibv_mw_type::IBV_MW_TYPE_1, ibv_mw_type::IBV_MW_TYPE_2];
    unsafe {
        (*mw).pd = pd;
        for kind in kinds {
            (*mw).type_ = kind;
            for mr in [null_mut(), own, object!(fake, ibv_mr)] {
                for (addr, length) in [(0, 0), (8, 0), (0, 8)] {
                    let bind_info = ibv_mw_bind_info { mr, addr, length, mw_access_flags: 0 };
                    let bind = leak(ibv_mw_bind { bind_info, ..Default::default() });
                    assert_same!(spy, ibv_bind_mw(marker(1), mw, bind));
                }
            }
        }
        assert_same!(spy, ibv_dealloc_mw(mw));
        assert_same!(spy, ibv_alloc_mw(pd, kinds[1]));
        (*fake.context).ops.alloc_mw = None;
        assert_same!(spy, ibv_alloc_mw(pd, kinds[1]));
    }
}

/// Runs `check` on a current driver, on ones of every older size, and on one with no extension.
fn on_every_driver(check: impl Fn(&Fake)) {
    let fake = fake();
    let oldest = size_of::<verbs_context>() - offset_of!(verbs_context, sz);
    for size in (oldest..=size_of::<verbs_context>()).step_by(8) {
        unsafe { (*fake.extended).sz = size };
        check(&fake);
    }
    unsafe { (*fake.context).abi_compat = null_mut() };
    check(&fake);
}

#[test]
fn optional_operations() {
    on_every_driver(|fake| unsafe {
        let (spy, context) = (&fake.spy, fake.context);
        let (pd, qp, srq) = (object!(fake, ibv_pd), object!(fake, ibv_qp), object!(fake, ibv_srq));
        let (cq, dm, td) = (object!(fake, ibv_cq), object!(fake, ibv_dm), object!(fake, ibv_td));
        let (flow, action) = (object!(fake, ibv_flow), object!(fake, ibv_flow_action));
        let (wq, table) = (object!(fake, ibv_wq), object!(fake, ibv_rwq_ind_table));
        let counters = object!(fake, ibv_counters);
        assert_same!(spy, verbs_get_ctx(context));
        assert_same!(spy, ibv_create_cq_ex(context, marker(1)));
        assert_same!(spy, ibv_modify_cq(cq, marker(1)));
        assert_same!(spy, ibv_get_srq_num(srq, marker(1)));
        assert_same!(spy, ibv_open_qp(context, marker(1)));
        assert_same!(spy, ibv_modify_qp_rate_limit(qp, marker(1)));
        assert_same!(spy, ibv_query_rt_values_ex(context, marker(1)));
        assert_same!(spy, ibv_open_xrcd(context, marker(1)));
        assert_same!(spy, ibv_advise_mr(pd, IBV_ADVISE_MR_ADVICE_PREFETCH_WRITE, 2, marker(3), 4));
        assert_same!(spy, ibv_alloc_null_mr(pd));
        assert_same!(spy, ibv_alloc_dm(context, marker(1)));
        assert_same!(spy, ibv_free_dm(dm));
        assert_same!(spy, ibv_reg_dm_mr(pd, dm, 1, 2, 3));
        assert_same!(spy, ibv_alloc_td(context, marker(1)));
        assert_same!(spy, ibv_dealloc_td(td));
        assert_same!(spy, ibv_alloc_parent_domain(context, marker(1)));
        assert_same!(spy, ibv_create_flow(qp, marker(1)));
        assert_same!(spy, ibv_destroy_flow(flow));
        assert_same!(spy, ibv_create_flow_action_esp(context, marker(1)));
        assert_same!(spy, ibv_modify_flow_action_esp(action, marker(1)));
        assert_same!(spy, ibv_destroy_flow_action(action));
        assert_same!(spy, ibv_modify_wq(wq, marker(1)));
        assert_same!(spy, ibv_destroy_wq(wq));
        assert_same!(spy, ibv_create_rwq_ind_table(context, marker(1)));
        assert_same!(spy, ibv_destroy_rwq_ind_table(table));
        assert_same!(spy, ibv_create_counters(context, marker(1)));
        assert_same!(spy, ibv_destroy_counters(counters));
        assert_same!(spy, ibv_attach_counters_point_flow(counters, marker(1), flow));
        assert_same!(spy, ibv_read_counters(counters, marker(1), 2, 3));
        let bad = leak(null_mut());
        assert_same!(spy, ibv_post_srq_ops(srq, marker(1), bad));
    });
}

#[test]
fn operations_that_c_does_not_guard_or_that_touch_their_result() {
    let fake = fake();
    let (spy, xrcd, wq) = (&fake.spy, object!(fake, ibv_xrcd), object!(fake, ibv_wq));
    let attr = leak(ibv_wq_init_attr { wq_context: marker(7), ..Default::default() });
    unsafe {
        assert_same!(spy, ibv_close_xrcd(xrcd));
        spy.set_result(wq as u64);
        ibv_create_wq(fake.context, attr);
        assert_eq!((*wq).wq_context, marker(7));
        assert_same!(spy, ibv_create_wq(fake.context, attr));
    }
}

#[test]
fn operations_that_fall_back_on_exported_functions() {
    on_every_driver(|fake| unsafe {
        let Fake { spy, library, context, .. } = fake;
        let (context, port, device) =
            (*context, leak(Default::default()), leak(Default::default()));
        assert_same!(spy, ___ibv_query_port(context, 1, port), compare 3, |a, b, c| library.query_port(a, b, c));
        for result in [0, libc::EIO, libc::EOPNOTSUPP, libc::ENOSYS] {
            spy.set_result(result as u64);
            for input in [null(), &ibv_query_device_ex_input { comp_mask: 1 }] {
                assert_same!(spy, ibv_query_device_ex(context, input, device), compare 2,
                    |a, b, c| library.ibv_query_device_ex(a, b, c));
            }
        }
        for (comp_mask, srq_type) in (0..16).map(|n| (n / 2, ibv_srq_type(n % 2))) {
            let qp = leak(ibv_qp_init_attr_ex { comp_mask, pd: marker(1), ..Default::default() });
            assert_same!(spy, ibv_create_qp_ex(context, qp), compare 2,
                |a, b| library.ibv_create_qp_ex(a, b));
            let srq = leak(ibv_srq_init_attr_ex { comp_mask, srq_type, ..Default::default() });
            assert_same!(spy, ibv_create_srq_ex(context, srq), compare 2,
                |a, b| library.ibv_create_srq_ex(a, b).unwrap());
        }
    });
}

#[test]
fn wrappers_of_exported_functions() {
    let Fake { spy, library, context, .. } = fake();
    unsafe {
        assert_same!(spy, ibv_query_gid_ex(context, 1, 2, marker(3), 4), compare 6,
            |a, b, c, d, e| library.ibv_query_gid_ex(a, b, c, d, e).unwrap());
        assert_same!(spy, ibv_query_gid_table(context, marker(1), 2, 3), compare 5,
            |a, b, c, d| library.ibv_query_gid_table(a, b, c, d).unwrap());
        for (access, count) in [(7, 4), (7 | IBV_ACCESS_OPTIONAL_FIRST, 5)] {
            assert_same!(spy, __ibv_reg_mr(marker(1), marker(2), 3, access, 1), compare count,
                |a, b, c, d, _| library.reg_mr(a, b, c, d));
            assert_same!(spy, __ibv_reg_mr_iova(marker(1), marker(2), 3, 4, access, 1), compare 5,
                |a, b, c, d, e, _| library.reg_mr_iova(a, b, c, d, e).unwrap());
        }
    }
}
