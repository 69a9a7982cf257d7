//! Ways in which other RDMA libraries let a NIC touch the wrong memory. The mock's checker is the
//! judge. Those that do not compile are in `compile_fail`.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::Duration;

use efa::*;
use rdma_mock::Fault;

use crate::support::*;

on_the_mock!(
    forgetting_an_endpoint_keeps_its_receives_mapped,
    a_timeout_leaves_the_buffer_with_its_request,
    a_warm_up_that_timed_out_completes_on_no_peer,
    a_late_write_misses_memory_that_is_used_again,
    no_peer_can_write_to_a_pool,
    forgetting_a_region_keeps_its_domain_open,
    a_peer_may_be_dropped_between_staging_and_posting,
    a_forgotten_batch_posts_nothing,
    an_empty_batch_makes_no_call,
    forgetting_a_poll_frees_nothing_twice,
    a_poll_error_loses_no_request,
    a_panic_with_requests_in_flight_frees_nothing_early,
    a_successor_gets_none_of_a_closed_endpoints_completions,
    an_error_names_its_own_errno,
    one_thread_posts_while_others_poll_and_add_peers,
);

fn forgetting_an_endpoint_keeps_its_receives_mapped(network: &Network) {
    let Pair { mut a, mut b, to_b, to_a } = network.pair();
    b.receive(0);
    std::mem::forget(b.endpoint);
    drop((b.cq, b.pool, b.domain, to_a));
    until(|| a.endpoint.post_send(&to_b, a.buffer(&[1; 4096]), 0).ok());
    until(|| a.cq.poll().unwrap().next()).result().unwrap();
    assert!(network.mock().take_leaks().iter().any(|leak| leak.object().starts_with("mr")));
}

fn a_timeout_leaves_the_buffer_with_its_request(network: &Network) {
    let mut pair = network.pair();
    pair.b.receive(1);
    let error = pair.b.cq.wait_one(Some(Duration::from_millis(1))).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::TimedOut);
    assert_eq!(pair.b.pool.available(), BUFFERS - 1);
    pair.send(b"late", 0);
    assert_eq!(bytes_of(&pair.next_b()), b"late");
}

fn a_warm_up_that_timed_out_completes_on_no_peer(network: &Network) {
    let mut pair = network.pair();
    let delay = network.mock().inject(Fault::delay(Duration::from_secs(3600)));
    until(|| {
        let warmed = pair.a.endpoint.warm_up(&mut pair.a.cq, &pair.to_b, Some(Duration::ZERO));
        assert_eq!(warmed.unwrap_err().kind(), ErrorKind::TimedOut);
        (pair.a.endpoint.sends_in_flight() == 1).then_some(())
    });
    delay.remove();
    network.mock().advance(Duration::from_secs(3601));
    let late = pair.next_a();
    assert!(late.is_ok() && late.connection() != pair.to_b.id(), "{late:?}");
}

fn a_late_write_misses_memory_that_is_used_again(network: &Network) {
    let mut pair = network.pair();
    let (memory, remote) = pair.b.expose(4096, &pair.a.domain);
    // SAFETY: no write has been posted yet.
    unsafe { pair.b.domain.assume_no_remote_access(&memory) }.unwrap();
    let pages = memory.revoke().unwrap();
    let again = ExposedMemory::register(&[&pair.b.domain], pages, Access::REMOTE_WRITE).unwrap();
    let stale = remote.slice(..).unwrap();
    pair.post(pair.a.buffer(b"late"), |endpoint, peer, it| endpoint.post_write(peer, it, stale, 0));
    assert_eq!(kind_of(&pair.next_a()), ErrorKind::RemoteAccess);
    assert_eq!(contents(&again), [0; 4096]);
}

fn no_peer_can_write_to_a_pool(network: &Network) {
    let mut pair = network.pair();
    let error = Pool::builder(1, 64).access(Access::REMOTE_WRITE).register(&[&pair.b.domain]);
    assert_eq!(error.unwrap_err().kind(), ErrorKind::InvalidInput);

    // Not even one that has learnt the key.
    let victim = pair.b.buffer(b"mine");
    // SAFETY: the buffer keeps its region open.
    let key = unsafe { sys::fi_mr_key(pair.b.domain.raw_region(&victim).unwrap()) };
    let (memory, _) = pair.b.expose(4096, &pair.a.domain);
    let mut bytes = pair.b.domain.describe(&memory).unwrap().to_bytes();
    bytes[8..16].copy_from_slice(&(victim.as_ptr().addr() as u64).to_be_bytes());
    bytes[24..32].copy_from_slice(&key.to_be_bytes());
    let forged = pair.a.domain.import_region(&RegionDescriptor::from_bytes(&bytes).unwrap());
    let at = forged.unwrap().slice(..4).unwrap();
    pair.post(pair.a.buffer(b"ours"), |endpoint, peer, it| endpoint.post_write(peer, it, at, 0));
    assert_eq!((kind_of(&pair.next_a()), &*victim), (ErrorKind::RemoteAccess, &b"mine"[..]));
    // The key is right: on EFA, what can be sent can be read.
    pair.post(pair.a.buffer(b""), |endpoint, peer, it| endpoint.post_read(peer, it, at, 0));
    assert_eq!(bytes_of(&pair.next_a()), b"mine");
}

fn forgetting_a_region_keeps_its_domain_open(network: &Network) {
    std::mem::forget(ExposedMemory::new(&network.domain(0), 4096, Access::REMOTE_WRITE).unwrap());
    assert_eq!(network.mock().counters().calls("fi_close"), 0);
    assert!(network.mock().take_leaks().iter().any(|leak| leak.object().starts_with("domain")));
}

fn a_peer_may_be_dropped_between_staging_and_posting(network: &Network) {
    let (mut a, mut b) = (network.node(0), network.node(1));
    b.receive(0);
    until(|| {
        let peer = a.add(&b);
        let mut batch = a.endpoint.batch();
        batch.post_send(&peer, a.pool.take_copy(b"x").unwrap(), 0).unwrap();
        drop(peer);
        batch.submit().ok()
    });
    assert_eq!(bytes_of(&next(&mut b, &mut a)), b"x");
    next(&mut a, &mut b).result().unwrap();
    assert!(a.endpoint.address_vector().is_empty());
}

fn a_forgotten_batch_posts_nothing(network: &Network) {
    let mut pair = network.pair();
    let mut batch = pair.a.endpoint.batch();
    batch.post_send(&pair.to_b, pair.a.pool.take_copy(b"never").unwrap(), 1).unwrap();
    std::mem::forget(batch);
    pair.a.endpoint.batch().submit().unwrap();
    pair.b.receive(0);
    pair.send(b"later", 2);
    assert_eq!((bytes_of(&pair.next_b()), pair.next_a().tag()), (&b"later"[..], 2));
    let held = pair.a.endpoint.close([&mut pair.a.cq]).unwrap();
    assert_eq!(held.iter().map(Completion::tag).collect::<Vec<_>>(), [1]);
}

fn an_empty_batch_makes_no_call(network: &Network) {
    let mut node = network.node(0);
    let before = network.mock().counters().total_calls();
    node.endpoint.batch().submit().unwrap();
    assert_eq!(network.mock().counters().total_calls(), before);
}

fn forgetting_a_poll_frees_nothing_twice(network: &Network) {
    let Pair { mut a, mut b, to_b, .. } = network.pair();
    for tag in 0..3 {
        b.receive(tag);
        until(|| a.endpoint.post_send(&to_b, (), tag).ok());
    }
    network.mock().run();
    std::mem::forget(b.cq.poll().unwrap());
    let mut tags: Vec<_> =
        b.endpoint.close([&mut b.cq]).unwrap().iter().map(|it| it.tag()).collect();
    tags.sort_unstable();
    assert_eq!((tags, b.pool.available()), (vec![0, 1, 2], BUFFERS));
}

fn a_poll_error_loses_no_request(network: &Network) {
    let mut pair = network.pair();
    pair.b.receive(1);
    pair.send(b"x", 0);
    if pair.b.seen.is_empty() {
        network.mock().inject(Fault::fail_call("fi_cq_readfrom").on_device(1));
        assert_eq!(pair.b.cq.poll().unwrap_err().call(), "fi_cq_readfrom");
    }
    assert_eq!(bytes_of(&pair.next_b()), b"x");
}

fn a_panic_with_requests_in_flight_frees_nothing_early(network: &Network) {
    let unwound = catch_unwind(AssertUnwindSafe(|| {
        let mut pair = network.pair();
        let (_memory, remote) = pair.b.expose(4096, &pair.a.domain);
        network.mock().inject(Fault::delay(Duration::from_secs(3600)));
        pair.b.receive(0);
        pair.send(b"x", 0);
        let from = remote.slice(..).unwrap();
        pair.post(pair.a.buffer(b""), |endpoint, peer, it| endpoint.post_read(peer, it, from, 0));
        std::panic::resume_unwind(Box::new("on purpose"));
    }));
    assert_eq!(unwound.unwrap_err().downcast_ref(), Some(&"on purpose"));
    network.mock().advance(Duration::from_secs(7200));
    assert_eq!(network.mock().counters().live_objects, 0);
}

fn a_successor_gets_none_of_a_closed_endpoints_completions(network: &Network) {
    let Pair { mut a, mut b, to_b, .. } = network.pair();
    b.receive(1);
    b.receive(2);
    until(|| a.endpoint.post_send(&to_b, a.buffer(b"x"), 0).ok());
    network.mock().run();
    drop(b.endpoint);
    let mut successor = Node::new(b.domain.clone());
    successor.receive(3);
    successor.poll();
    let mut tags = Vec::new();
    until(|| {
        tags.extend(b.cq.poll().unwrap().map(|completion| completion.tag()));
        (tags.len() == 2).then_some(())
    });
    assert_eq!((tags, successor.seen.len(), b.pool.available()), (vec![1, 2], 0, BUFFERS));
}

fn an_error_names_its_own_errno(network: &Network) {
    let device = network.discovery().first().unwrap();
    network.mock().inject(Fault::fail_call("fi_domain").errno(libc::EPERM));
    // SAFETY: there is no such descriptor, so the call only leaves a stale `errno`.
    unsafe { libc::close(-1) };
    let error = device.open().unwrap_err();
    assert_eq!((error.call(), error.raw_os_error()), ("fi_domain", Some(libc::EPERM)));
    assert_eq!(error.kind(), ErrorKind::PermissionDenied);
}

fn one_thread_posts_while_others_poll_and_add_peers(network: &Network) {
    const COUNT: u64 = 500;
    let (Pair { mut a, mut b, to_b, to_a: _to_a }, c) = (network.pair(), network.node(1));
    let (_memory, remote) = b.expose(4096, &a.domain);
    let (vector, descriptor) = (a.endpoint.address_vector().clone(), c.endpoint.descriptor());
    let mut tags = Vec::new();
    std::thread::scope(|scope| {
        scope.spawn(|| (0..COUNT).for_each(|_| drop(vector.add_peer(&descriptor).unwrap())));
        scope.spawn(|| {
            for tag in 0..COUNT {
                let at = remote.slice(..).unwrap();
                until(|| a.endpoint.post_write(&to_b, a.pool.try_take()?, at, tag).ok());
            }
        });
        until(|| {
            b.poll();
            tags.extend(a.cq.poll().unwrap().map(|it| it.result().map(|()| it.tag()).unwrap()));
            (tags.len() as u64 == COUNT).then_some(())
        });
    });
    tags.sort_unstable();
    assert!(tags.into_iter().eq(0..COUNT));
    assert_eq!((a.pool.available(), vector.len()), (BUFFERS, 1));
}
