//! Adding many requests at once, and taking many completions at once.

use crate::support::*;

on_every_device!(
    one_call_adds_plain_and_other_requests_in_order,
    a_refusal_leaves_the_earlier_in_the_batch_and_the_later_in_the_iterator,
    a_batch_inherits_nothing_from_the_one_before,
    a_panic_while_adding_withdraws_the_batch,
    a_failing_handler_leaves_the_rest_for_the_next_poll,
);

fn numbered(host: &Host, tags: std::ops::Range<u64>) -> Vec<(Buffer, u64)> {
    tags.map(|tag| (host.filled(&[tag as u8]), tag)).collect()
}

fn offer(node: &mut Node, count: u64) {
    let mut batch = node.qp.batch();
    batch.post_recvs(numbered(&node.host, 0..count)).unwrap();
    batch.submit().unwrap();
}

fn one_call_adds_plain_and_other_requests_in_order(network: &Network) {
    let [mut a, mut b] = network.pair();
    // Several times round both rings.
    for _ in 0..5 {
        offer(&mut b, 5);
        let sources = numbered(&a.host, 0..5).into_iter().map(|(buffer, tag)| match tag % 2 {
            0 => (Payload::from(buffer), tag),
            _ => (buffer.freeze().into(), tag),
        });
        let mut batch = a.qp.batch();
        batch.post_sends(sources).unwrap();
        assert_eq!(batch.len(), 5);
        batch.submit().unwrap();
        for tag in 0..5 {
            drop(a.host.succeed(Operation::Send, tag));
            assert_eq!(b.host.message(tag), [tag as u8]);
        }
    }
    a.host.assert_all_back();
}

fn a_refusal_leaves_the_earlier_in_the_batch_and_the_later_in_the_iterator(network: &Network) {
    let [mut a, _b] = network.pair();
    let depth = u64::from(DEPTH);
    let mut sinks = numbered(&a.host, 0..depth + 3).into_iter();
    let mut batch = a.qp.batch();
    let refused = batch.post_recvs(sinks.by_ref()).unwrap_err();
    assert_eq!(refused.kind(), ErrorKind::QueueFull);
    assert_eq!(&*refused.into_inner().unwrap(), [DEPTH as u8]);
    assert_eq!((batch.len(), sinks.len()), (DEPTH as usize, 2));
    batch.submit().unwrap();
    assert_eq!(a.qp.recvs_in_flight(), DEPTH as usize);
}

/// A batch writes only what differs from a plain send or receive.
fn a_batch_inherits_nothing_from_the_one_before(network: &Network) {
    let [mut a, mut b] =
        network.pair_with(|it| it.max_send_sge(2).max_recv_sge(2), &ConnectOptions::new());
    let (memory, remote) = b.host.expose(64, Access::REMOTE_WRITE);
    let two = |host: &Host| vec![Payload::from(host.filled(b"x")), host.filled(b"y").into()];
    let mut batch = b.qp.batch();
    batch.post_recv(two(&b.host), 0).unwrap();
    batch.post_recv((), 1).unwrap();
    drop(batch);
    let mut batch = a.qp.batch();
    batch.post_send(two(&a.host), 0).unwrap();
    batch.post_send_with((), 1, &PLAIN.signalled(false)).unwrap();
    batch.post_send_with(a.host.filled(b"x"), 2, &PLAIN.immediate(7)).unwrap();
    batch.post_write(a.host.filled(b"x"), remote.slice(..).unwrap(), 3).unwrap();
    drop(batch);

    offer(&mut b, 4);
    let mut batch = a.qp.batch();
    batch.post_sends(numbered(&a.host, 0..4)).unwrap();
    batch.submit().unwrap();
    for tag in 0..4 {
        drop(a.host.succeed(Operation::Send, tag));
        let message = b.host.succeed(Operation::Receive, tag);
        assert_eq!((&**message.buffer().unwrap(), message.immediate()), (&[tag as u8][..], None));
    }
    assert_eq!(bytes_of(&memory, 0..1), [0]);
}

fn a_panic_while_adding_withdraws_the_batch(network: &Network) {
    let [mut a, mut b] = network.pair();
    let sources = numbered(&a.host, 0..4).into_iter().inspect(|(_, tag)| assert_ne!(*tag, 3));
    let adding = std::panic::AssertUnwindSafe(|| drop(a.qp.batch().post_sends(sources)));
    assert!(std::panic::catch_unwind(adding).is_err());
    a.host.assert_all_back();
    a.greet(&mut b);
}

fn a_failing_handler_leaves_the_rest_for_the_next_poll(network: &Network) {
    let [mut a, mut b] = network.pair();
    offer(&mut b, 4);
    (0..4).for_each(|tag| a.send(b"x", tag));
    let (mut tags, mut failures) = (Vec::new(), 0);
    until(|| {
        let before = tags.len();
        let polled = b.host.cq.poll_each(|completion| -> Result<(), Box<dyn std::error::Error>> {
            tags.push(completion.tag());
            if completion.tag() == 1 { Err("enough".into()) } else { Ok(()) }
        });
        match polled {
            Ok(count) => assert_eq!(count, tags.len() - before),
            Err(_) => failures += 1,
        }
        tags.len() == 4
    });
    assert_eq!((tags, failures), (vec![0, 1, 2, 3], 1));
}
