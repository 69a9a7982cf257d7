//! Hazards that other RDMA libraries have had. Those that do not compile here are in `../ui`, and
//! some have a test beside their subject: empty batches in `batches`, failed polls in `failures`,
//! reused keys in `memory`, and reused numbers in `sharing`.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::Duration;

use rdma_mock::{Fabric, Fault};
use urma::{Access, ErrorKind, ExposedMemory, Pool, sys};

use crate::support::*;

#[test]
fn forgetting_a_jetty_keeps_the_memory_of_its_receives() {
    let fabric = Fabric::new();
    let mut pair = Pair::new(&fabric);
    pair.offer(0);
    let Pair { mut sender, receiver, target, mut a, b } = pair;
    std::mem::forget(receiver);
    drop(b);
    sender.post_send(&target, a.holding(b"lands safely"), 0).unwrap();
    drop(a.success());
    drop((sender, target, a));
    assert!(leaked(&fabric).contains(&"segment".to_owned()));
}

#[test]
fn a_timeout_does_not_free_the_buffer_of_a_live_request() {
    let fabric = Fabric::builder().manual().build();
    let Pair { mut sender, receiver: _receiver, target, mut a, b } = Pair::new(&fabric);
    let (memory, remote) = b.expose(&a, Access::REMOTE_READ);
    memory.write_at(0, b"late").unwrap();
    let lone = Pool::new(&a.context, 1, 64).unwrap();
    sender.post_read(&target, lone.take().unwrap(), remote.slice(..4).unwrap(), 0).unwrap();
    assert_eq!(kind(a.cq.wait_one(Some(Duration::ZERO))), ErrorKind::TimedOut);
    assert!(lone.try_take().is_none());
    drop(lone);
    fabric.run();
    assert_eq!(bytes(&a.success()), b"late");
}

#[test]
fn a_write_under_way_stops_when_its_memory_is_revoked() {
    let fabric = Fabric::builder().manual().step_size(16).build();
    let Pair { mut sender, receiver: _receiver, target, mut a, b } = Pair::new(&fabric);
    let (memory, remote) = b.expose(&a, Access::REMOTE_WRITE);
    sender.post_write(&target, a.holding(&[7; 64]), remote.slice(..).unwrap(), 0).unwrap();
    fabric.step();
    let pages = memory.revoke().unwrap();
    fabric.run();
    assert_eq!(a.failure(), ErrorKind::RemoteAccess);
    assert_eq!(pages.iter().filter(|&&byte| byte == 7).count(), 16);
}

#[test]
fn memory_is_not_revoked_under_a_request_of_its_own_side() {
    let fabric = Fabric::builder().manual().build();
    let mut pair = Pair::new(&fabric);
    let memory = ExposedMemory::new(&pair.b.context, 64, Access::LOCAL).unwrap();
    pair.receiver.post_recv(memory.range(..).unwrap(), 0).unwrap();
    let pending = memory.revoke().unwrap_err();
    assert_eq!(pending.error().kind(), ErrorKind::Busy);
    pair.receiver.close([&mut pair.b.cq]).unwrap();
    pending.retry().unwrap();
}

#[test]
fn no_peer_can_be_given_write_access_to_a_pool() {
    let fabric = Fabric::new();
    let host = Host::new(&fabric, 0);
    let segment = host.context.raw_region(&host.pool).unwrap();
    // SAFETY: the pool keeps its segment.
    assert_eq!(unsafe { (*segment).seg.attr }.access(), sys::URMA_ACCESS_LOCAL_ONLY);
    let writable = Pool::builder(1, 64).access(Access::REMOTE_WRITE).register(&[&host.context]);
    assert_eq!(kind(writable), ErrorKind::InvalidInput);
}

#[test]
fn a_forgotten_child_keeps_its_context_open() {
    let fabric = Fabric::new();
    let context = device(&fabric, 0).open().unwrap();
    std::mem::forget(Pool::new(&context, 1, 64).unwrap());
    drop(context);
    assert_eq!(fabric.counters().calls("urma_delete_context"), 0);
    assert_eq!(leaked(&fabric), ["context", "segment", "token_id"]);
}

#[test]
fn a_target_and_a_region_live_from_staging_to_completion() {
    let fabric = Fabric::builder().manual().build();
    let Pair { mut sender, receiver: _receiver, target, mut a, b } = Pair::new(&fabric);
    let (memory, remote) = b.expose(&a, Access::REMOTE_WRITE);
    let unimported =
        || ["urma_unimport_jetty", "urma_unimport_seg"].map(|it| fabric.counters().calls(it));
    let mut batch = sender.batch();
    batch.post_write(&target, a.holding(b"kept"), remote.slice(..).unwrap(), 0).unwrap();
    drop((target, remote));
    batch.submit().unwrap();
    assert_eq!(unimported(), [0, 0]);
    fabric.run();
    drop(a.success());
    assert_eq!((unimported(), &contents(&memory, 0)), ([1, 1], b"kept"));
}

#[test]
fn a_forgotten_batch_holds_its_buffers_until_the_jetty_closes() {
    let fabric = Fabric::new();
    let mut pair = Pair::new(&fabric);
    let mut batch = pair.sender.batch();
    batch.post_send(&pair.target, pair.a.empty(), 1).unwrap();
    std::mem::forget(batch);
    pair.exchange();
    assert_eq!(tags(&pair.sender.close([&mut pair.a.cq]).unwrap()), [1]);
}

#[test]
fn waiting_for_one_request_or_closing_one_jetty_keeps_the_others_completions() {
    let fabric = Fabric::new();
    let mut pair = Pair::new(&fabric);
    for tag in 0..4 {
        pair.offer(tag);
        pair.send(b"one", tag);
    }
    assert_eq!(pair.a.next().tag(), 0);
    assert!(pair.a.builder().build().unwrap().close([&mut pair.a.cq]).unwrap().is_empty());
    assert_eq!(tags(&pair.a.ready()), [1, 2, 3]);
}

#[test]
fn a_panic_among_completions_loses_none_of_the_rest() {
    let fabric = Fabric::new();
    let mut pair = Pair::new(&fabric);
    for tag in 0..3 {
        pair.offer(tag);
        pair.send(b"one", tag);
    }
    let unwind = |_| std::panic::resume_unwind(Box::new(()));
    catch_unwind(AssertUnwindSafe(|| pair.a.cq.poll().unwrap().for_each(unwind))).unwrap_err();
    assert_eq!(tags(&pair.a.ready()), [1, 2]);
    assert!(pair.a.has_every_buffer());
}

#[test]
fn a_forgotten_poll_frees_nothing_twice() {
    let fabric = Fabric::new();
    let mut pair = Pair::new(&fabric);
    for tag in 0..3 {
        pair.offer(tag);
        pair.send(b"one", tag);
    }
    let mut completions = pair.a.cq.poll().unwrap();
    assert_eq!(completions.next().unwrap().tag(), 0);
    std::mem::forget(completions);
    let later = pair.sender.close([&mut pair.a.cq]).unwrap();
    let mut rest = [tags(&later), tags(&pair.a.ready())].concat();
    rest.sort();
    assert_eq!(rest, [1, 2]);
    drop(later);
    assert!(pair.a.has_every_buffer());
}

#[test]
fn a_poll_error_during_close_frees_nothing_early() {
    let fabric = Fabric::new();
    let mut pair = Pair::new(&fabric);
    pair.send(b"waiting", 1);
    fabric.inject(Fault::fail_call("urma_poll_jfc"));
    assert_eq!(pair.sender.close([&mut pair.a.cq]).unwrap_err().call(), "urma_poll_jfc");
    assert!(!pair.a.has_every_buffer());
    assert_eq!(pair.a.next().tag(), 1);
}

#[test]
fn posting_polling_and_deleting_on_three_threads_lose_nothing() {
    let slowly = |call| Fault::slow_call(call, Duration::from_micros(200));
    let calls = ["urma_poll_jfc", "urma_post_jetty_send_wr", "urma_post_jfr_wr", "urma_delete_jfr"];
    let fabric =
        calls.map(slowly).into_iter().fold(Fabric::builder(), |it, fault| it.fault(fault)).build();
    let Pair { mut sender, mut a, .. } = Pair::new(&fabric);
    let (itself, handle) = (a.import(&sender.descriptor()), a.cq.handle());
    std::thread::scope(|scope| {
        scope.spawn(|| {
            for tag in 0..16 {
                sender.post_recv((), tag).unwrap();
                sender.post_send(&itself, (), tag).unwrap();
            }
        });
        scope.spawn(|| {
            (0..16).for_each(|_| drop(urma::SharedReceiveQueue::new(&handle, 1).unwrap()));
        });
        assert!(a.take(32).iter().all(|it| it.is_ok()));
    });
}

#[test]
fn errors_have_the_calls_own_errno_or_none() {
    let fabric = Fabric::builder().device(rdma_mock::Device::new().max_region_size(4096)).build();
    let context = device(&fabric, 0).open().unwrap();
    fabric.inject(Fault::fail_call("urma_create_jfc").errno(libc::ENOMEM));
    let error = urma::CompletionQueue::new(&context, 1).unwrap_err();
    assert_eq!((error.raw_os_error(), error.kind()), (Some(libc::ENOMEM), ErrorKind::Exhausted));
    // This failure leaves `errno` as the last one set it.
    assert_eq!(Pool::new(&context, 2, 4096).unwrap_err().raw_os_error(), None);

    let mut cq = urma::CompletionQueue::new(&context, 1).unwrap();
    for (errno, expected) in [(libc::EPERM, Some(libc::EPERM)), (libc::EIO, None)] {
        fabric.inject(Fault::fail_call("urma_modify_jfc").errno(errno));
        assert_eq!(cq.moderate(1, 4).unwrap_err().raw_os_error(), expected);
    }
}
