//! What happens when the driver or the device fails.

use crate::support::*;

#[test]
fn each_status_has_its_kind_and_keeps_the_buffer() {
    for (status, kind) in [
        (Status::LocalLength, ErrorKind::TooLong),
        (Status::LocalProtection, ErrorKind::LocalAccess),
        (Status::RemoteAccess, ErrorKind::RemoteAccess),
        (Status::RetryExceeded, ErrorKind::Unreachable),
        (Status::ReceiverNotReady, ErrorKind::ReceiverNotReady),
        (Status::Fatal, ErrorKind::Device),
        (Status::Raw(999), ErrorKind::Device),
    ] {
        let network =
            Network::mock(Fabric::builder().hostile_random().fault(Fault::complete_send(status)));
        let [mut a, _b] = network.pair();
        a.qp.post_send_with(a.host.filled(b"kept"), 1, &PLAIN.signalled(false)).unwrap();
        let failed = a.host.next();
        assert_eq!(
            (failed.result().unwrap_err().kind(), failed.operation()),
            (kind, Operation::Send)
        );
        assert_eq!((failed.immediate(), failed.vendor_error().is_some()), (None, true));
        assert_eq!(*failed.into_buffer().unwrap(), *b"kept");
    }
}

#[test]
fn a_refused_post_comes_back_and_the_queue_goes_on() {
    let network = Network::mock(Fabric::builder());
    let [mut a, mut b] = network.pair();
    for options in [PLAIN, PLAIN.signalled(false)] {
        network.fabric().inject(Fault::refuse_posts().errno(libc::EINVAL));
        assert_eq!(
            refusal(a.qp.post_send_with(a.host.filled(b"x"), 0, &options)),
            ErrorKind::InvalidInput
        );
        a.greet(&mut b);
    }
}

#[test]
fn a_batch_that_fails_halfway_gives_exactly_the_rest() {
    let network = Network::mock(Fabric::builder());
    let [mut a, mut b] = network.pair();
    (0..2).for_each(|tag| b.receive(tag));
    network.fabric().inject(Fault::refuse_posts().nth(3));
    let mut batch = a.qp.batch();
    (0..5).for_each(|tag| batch.post_send(a.host.filled(&[tag]), tag.into()).unwrap());
    let unposted = batch.submit().unwrap_err().into_inner().unwrap();
    let contents = unposted
        .iter()
        .map(|(tag, it)| (*tag, matches!(it, Payload::Buffer(it) if **it == [*tag as u8])));
    assert_eq!(contents.collect::<Vec<_>>(), [(2, true), (3, true), (4, true)]);
    for tag in 0..2 {
        drop(a.host.succeed(Operation::Send, tag));
        assert_eq!(b.host.message(tag), [tag as u8]);
    }

    network.fabric().inject(Fault::fail_call("ibv_post_recv"));
    let mut batch = a.qp.batch();
    batch.post_send(a.host.empty(), 6).unwrap();
    batch.post_recv(a.host.empty(), 7).unwrap();
    let unposted = batch.submit().unwrap_err().into_inner().unwrap();
    assert_eq!(unposted.iter().map(|(tag, _)| *tag).collect::<Vec<_>>(), [7, 6]);
    a.greet(&mut b);
}

#[test]
fn a_refusal_that_names_no_request_holds_the_buffer() {
    let network = Network::mock(Fabric::builder().profile(Profile::Rxe));
    let [mut a, _b] = network.pair();
    // Soft-RoCE queues a send in this state, and then refuses it.
    let mut reset =
        sys::ibv_qp_attr { qp_state: sys::ibv_qp_state::IBV_QPS_RESET, ..Default::default() };
    // SAFETY: nothing is in flight.
    assert_eq!(unsafe { network.library.ibv_modify_qp(a.qp.as_raw(), &mut reset, 1) }, 0);
    assert!(a.qp.post_send(a.host.filled(b"held"), 1).unwrap_err().into_inner().is_none());
    assert_eq!(a.host.pool.available(), BUFFERS - 1);
    assert_eq!(refusal(a.qp.post_send(a.host.empty(), 2)), ErrorKind::Device);
    let held = a.qp.close([&mut a.host.cq]).unwrap();
    assert_eq!(held.iter().map(|it| (it.tag(), it.is_ok())).collect::<Vec<_>>(), [(1, false)]);
    network.fabric().take_violations();
}

#[test]
fn a_failed_destroy_leaks_the_buffers_and_their_parents() {
    let network = Network::manual(Profile::Strict);
    let [mut a, mut b] = network.pair();
    b.receive(1);
    network.fabric().inject(Fault::fail_call("ibv_destroy_qp"));
    assert_eq!(b.qp.close([&mut b.host.cq]).unwrap_err().call(), "ibv_destroy_qp");
    assert_eq!(b.host.pool.available(), BUFFERS - 1);
    drop(b.host);
    // The device can still use all of it.
    a.send(b"late", 2);
    network.fabric().run();
    drop((a.host.succeed(Operation::Send, 2), a));
    assert!(network.fabric().take_leaks().iter().any(|leak| leak.call().contains("ibv_reg_mr")));
}

#[test]
fn a_failed_deregistration_is_no_proof() {
    let network = Network::mock(Fabric::builder());
    let [host, _] = network.hosts();
    let (memory, _) = host.expose(64, Access::REMOTE_WRITE);
    network.fabric().inject(Fault::fail_call("ibv_dereg_mr"));
    let pending = memory.revoke().unwrap_err();
    assert_eq!(pending.error().call(), "ibv_dereg_mr");
    assert!(pending.retry().is_ok());
}

#[test]
fn a_window_that_cannot_be_freed_keeps_its_buffer() {
    let network = Network::mock(Fabric::builder());
    let [mut a, b] = network.pair();
    let pool = Pool::builder(1, 64).access(Access::LENDABLE).register(&[&a.host.domain]).unwrap();
    let window = MemoryWindow::new(&a.host.domain).unwrap();
    let loan =
        a.qp.post_lend(window, pool.take_copy(b"lent").unwrap(), Access::REMOTE_WRITE, 1).unwrap();
    drop(a.host.succeed(Operation::Bind, 1));
    network.fabric().inject(Fault::fail_call("ibv_dealloc_mw").always());
    drop(loan.revoke().unwrap_err());
    drop((a, b));
    assert_eq!(pool.available(), 0);
    assert!(!network.fabric().take_leaks().is_empty());
}

#[test]
fn a_fatal_device_gives_everything_back() {
    let network = Network::mock(Fabric::builder());
    let [mut a, _b] = network.pair();
    a.receive(1);
    network.fabric().inject(Fault::device_fatal(0));
    assert_eq!(a.host.fail(1), ErrorKind::Cancelled);
    assert!(a.host.builder().build().is_err());
    a.host.assert_all_back();
}

#[test]
fn a_shared_queue_survives_a_device_that_never_says_it_has_drained() {
    let network = Network::mock(Fabric::builder());
    let [mut host, other] = network.hosts();
    let shared =
        SharedReceiveQueue::builder(&host.domain, 4).refill_from(&host.pool).build().unwrap();
    let [qp, _peer] = connect(
        host.builder().receive_queue(&shared).build().unwrap(),
        other.builder().build().unwrap(),
    );
    network.fabric().inject(Fault::fail_call("ibv_get_async_event").always());
    qp.close([&mut host.cq]).unwrap();
    assert_eq!(shared.close([&mut host.cq]).unwrap().len(), 4);
}
