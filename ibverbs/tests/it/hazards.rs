//! Mistakes that other libraries turn into memory errors. Those that do not compile are in `ui`.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::Duration;

use crate::support::*;

fn deliver(network: &Network, from: &mut Node, bytes: &[u8]) {
    from.send(bytes, 0);
    network.fabric().run();
    drop(from.host.succeed(Operation::Send, 0));
}

#[test]
fn a_forgotten_queue_pair_keeps_its_memory_and_its_parents() {
    let network = Network::manual(Profile::Strict);
    let [mut a, mut b] = network.pair();
    b.receive(1);
    std::mem::forget(b.qp);
    drop(b.host);
    deliver(&network, &mut a, b"lands in live memory");
    drop(a);
    assert!(!network.fabric().take_leaks().is_empty());
}

#[test]
fn a_forgotten_domain_keeps_its_context_open() {
    let network = Network::manual(Profile::Strict);
    let Host { cq, pool, domain } = Host::new(&network.context(0));
    std::mem::forget(domain);
    drop((cq, pool));
    let counters = network.fabric().counters();
    assert_eq!([counters.calls("ibv_dereg_mr"), counters.calls("ibv_close_device")], [1, 0]);
    network.fabric().take_leaks();
}

#[test]
fn a_forgotten_batch_or_poll_frees_nothing() {
    let network = Network::manual(Profile::Strict);
    let [mut a, mut b] = network.pair();
    b.receive(2);
    deliver(&network, &mut a, b"x");
    let mut batch = a.qp.batch();
    batch.post_send(a.host.filled(b"never"), 1).unwrap();
    std::mem::forget(batch);
    a.qp.batch().submit().unwrap();
    assert_eq!(refusal(a.qp.post_send(a.host.empty(), 3)), ErrorKind::QueueFull);
    std::mem::forget(b.host.cq.poll().unwrap());
    for mut node in [a, b] {
        assert_eq!(node.host.pool.available(), BUFFERS - 1);
        assert_eq!(node.qp.close([&mut node.host.cq]).unwrap().len(), 1);
    }
}

#[test]
fn nothing_vouches_for_what_a_forgotten_batch_never_posted() {
    // `None` is a request that the batch refuses.
    let (loud, quiet) = (Some(PLAIN), Some(PLAIN.signalled(false)));
    for options in [&[quiet][..], &[loud, quiet], &[quiet, loud], &[loud, None]] {
        let network = Network::mock(Fabric::builder());
        let [mut a, mut b] = network.pair();
        b.receive(1);
        let mut batch = a.qp.batch();
        for options in options {
            match options {
                Some(options) => batch.post_send_with(a.host.filled(b"never"), 2, options).unwrap(),
                None => assert!(batch.post_send(b.host.filled(b"foreign"), 2).is_err()),
            }
        }
        let staged = batch.len();
        std::mem::forget(batch);
        assert_eq!(refusal(a.qp.post_send(a.host.empty(), 3)), ErrorKind::QueueFull);
        assert_eq!(refusal(a.qp.batch().post_send((), 3)), ErrorKind::QueueFull);
        let ended = a.qp.close([&mut a.host.cq]).unwrap();
        let kinds: Vec<_> = ended.iter().map(|it| it.result().unwrap_err().kind()).collect();
        assert_eq!(kinds, vec![ErrorKind::Cancelled; staged]);
    }
}

#[test]
fn a_timeout_frees_nothing() {
    let network = Network::manual(Profile::Strict);
    let [mut a, mut b] = network.pair();
    b.receive(1);
    assert_eq!(b.host.cq.wait_one(Some(Duration::ZERO)).unwrap_err().kind(), ErrorKind::TimedOut);
    assert_eq!(b.host.pool.available(), BUFFERS - 1);
    deliver(&network, &mut a, b"late");
    assert_eq!(b.host.message(1), b"late");
}

#[test]
fn a_write_under_way_stops_at_revocation() {
    let network = Network::mock(Fabric::builder().manual().step_size(1024));
    let [mut a, b] = network.pair();
    let (memory, remote) = b.host.expose(SIZE, Access::REMOTE_WRITE);
    a.qp.post_write(a.host.filled(&[1; SIZE]), remote.slice(..).unwrap(), 1).unwrap();
    until(|| network.fabric().step() && bytes_of(&memory, 0..1) == [1]);
    let mut pages = memory.revoke().unwrap();
    pages.fill(2);
    network.fabric().run();
    assert_eq!((a.host.fail(1), &*pages), (ErrorKind::RemoteAccess, &[2; SIZE][..]));
}

#[test]
fn waiting_for_one_completion_keeps_the_others() {
    let network = Network::manual(Profile::Strict);
    let [mut a, mut b] = network.pair();
    for tag in 0..4 {
        b.receive(tag);
        deliver(&network, &mut a, &[tag as u8]);
    }
    assert_eq!(b.host.cq.poll().unwrap().next().unwrap().tag(), 0);
    let panicked = catch_unwind(AssertUnwindSafe(|| {
        b.host.cq.poll().unwrap().for_each(|it| assert_ne!(it.tag(), 1, "a handler fails"))
    }));
    assert!(panicked.is_err());
    assert_eq!([b.host.message(2), b.host.message(3)], [[2], [3]]);
}

#[test]
fn a_poll_error_loses_no_request() {
    let network = Network::manual(Profile::Strict);
    let [mut a, mut b] = network.pair();
    b.receive(1);
    network.fabric().inject(Fault::fail_call("ibv_poll_cq"));
    assert_eq!(b.host.cq.poll().unwrap_err().kind(), ErrorKind::Device);
    deliver(&network, &mut a, b"after");
    assert_eq!(b.host.message(1), b"after");
}

#[test]
fn flushes_that_outlive_their_queue_pair_reach_no_successor() {
    for profile in [Profile::Strict, Profile::Mlx5, Profile::Rxe] {
        let network = Network::manual(profile);
        let [mut host, _] = network.hosts();
        let mut old = host.builder().build().unwrap();
        old.post_recv(host.empty(), 1).unwrap();
        old.set_error().unwrap();
        network.fabric().run();
        let (id, number) = (old.id(), old.qp_num());
        drop(old);
        let mut new = host.builder().build().unwrap();
        new.post_recv(host.empty(), 2).unwrap();
        let flushed = host.next();
        assert_eq!((flushed.tag(), flushed.connection(), new.qp_num()), (1, id, number));
        assert_eq!((host.cq.poll().unwrap().count(), new.recvs_in_flight()), (0, 1));
    }
}

#[test]
fn an_error_carries_its_own_errno_and_no_stale_one() {
    let network = Network::mock(Fabric::builder());
    let [mut a, _b] = network.pair();
    for call in ["ibv_modify_qp", "ibv_post_recv", "ibv_alloc_pd", "ibv_query_pkey"] {
        network.fabric().inject(Fault::fail_call(call).errno(libc::EACCES));
        assert!(std::fs::File::open("/nonexistent").is_err());
        let error = match call {
            "ibv_modify_qp" => a.qp.set_error().unwrap_err(),
            "ibv_post_recv" => a.qp.post_recv(a.host.empty(), 0).unwrap_err().into(),
            "ibv_alloc_pd" => ProtectionDomain::new(a.host.context()).unwrap_err(),
            _ => a.host.context().pkey(1, 0).unwrap_err(),
        };
        assert_eq!((error.call(), error.raw_os_error()), (call, Some(libc::EACCES)));
    }
}
