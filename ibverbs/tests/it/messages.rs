//! Sends and receives on connected queue pairs.

use crate::support::*;

on_every_device! {
    a_message_arrives_whole_and_names_its_connection,
    empty_messages_and_immediates_arrive,
    pieces_are_gathered_and_scattered,
    one_frozen_buffer_serves_many_sends,
    inline_bytes_are_copied_during_the_call,
    a_full_queue_is_back_pressure,
    unsignalled_sends_never_wedge_the_queue,
    a_batch_posts_in_order,
    a_dropped_or_empty_batch_posts_nothing,
    a_short_receive_fails_both_ends_and_loses_nothing,
    a_missing_receive_is_reported,
    memory_of_another_domain_is_refused,
    sends_and_receives_may_have_queues_of_their_own,
    an_unreliable_connection_sends_and_writes,
    one_thread_posts_while_another_polls,
    a_raw_request_completes_beside_the_others,
}

fn a_message_arrives_whole_and_names_its_connection(network: &Network) {
    let [mut a, mut b] = network.pair();
    for len in [1, 1024, 1025, SIZE] {
        b.receive(1);
        a.send(&pattern(len), 2);
        let (sent, received) =
            (a.host.succeed(Operation::Send, 2), b.host.succeed(Operation::Receive, 1));
        for (completion, qp) in [(sent, &a.qp), (received, &b.qp)] {
            assert_eq!((completion.connection(), completion.qp_num()), (qp.id(), qp.qp_num()));
            assert_eq!((completion.byte_len(), completion.immediate()), (len, None));
            assert_eq!(*completion.into_buffer().unwrap(), pattern(len));
        }
    }
}

fn empty_messages_and_immediates_arrive(network: &Network) {
    let [mut a, mut b] = network.pair();
    b.qp.post_recv((), 0).unwrap();
    b.receive(1);
    b.receive(2);
    a.qp.post_send_with((), 0, &PLAIN.immediate(0x0102_0304)).unwrap();
    a.qp.post_send(a.host.empty(), 1).unwrap();
    a.qp.post_send_with(a.host.filled(b"x"), 2, &PLAIN.immediate(7)).unwrap();
    for (tag, expected) in [(0, Some(0x0102_0304)), (0, None), (1, Some(7))].into_iter().enumerate()
    {
        assert_eq!(a.host.succeed(Operation::Send, tag as u64).immediate(), None);
        let completion = b.host.succeed(Operation::Receive, tag as u64);
        assert_eq!((completion.byte_len(), completion.immediate()), expected);
    }
}

fn pieces_are_gathered_and_scattered(network: &Network) {
    let [mut a, mut b] =
        network.pair_with(|it| it.max_send_sge(3).max_recv_sge(2), &ConnectOptions::new());
    let (memory, _) = b.host.expose(64, Access::LOCAL);
    b.qp.post_recv(vec![memory.range(8..13).unwrap().into(), b.host.empty().into()], 1).unwrap();
    let pieces = |texts: &[&str]| -> Vec<Payload> {
        texts.iter().map(|it| a.host.filled(it.as_bytes()).into()).collect()
    };
    assert_eq!(refusal(a.qp.post_send(pieces(&["a", "b", "c", "d"]), 0)), ErrorKind::InvalidInput);
    a.qp.post_send(pieces(&["gath", "", "ered and ", "scattered"]), 2).unwrap();

    assert_eq!(a.host.succeed(Operation::Send, 2).byte_len(), 22);
    let Payload::List(mut pieces) = b.host.succeed(Operation::Receive, 1).into_payload() else {
        panic!()
    };
    let Some(Payload::Buffer(rest)) = pieces.pop() else { panic!() };
    assert_eq!((&*bytes_of(&memory, 8..13), &*rest), (&b"gathe"[..], &b"red and scattered"[..]));
}

fn one_frozen_buffer_serves_many_sends(network: &Network) {
    let [mut a, mut b] = network.pair();
    let frozen = a.host.filled(b"abc").freeze();
    assert_eq!(refusal(a.qp.post_recv(vec![frozen.clone().into()], 0)), ErrorKind::LocalAccess);
    for start in 0..3 {
        b.receive(start);
        a.qp.post_send(frozen.slice(start as usize..).unwrap(), start).unwrap();
    }
    let frozen = frozen.try_into_buffer().unwrap_err();
    for start in 0..3 {
        drop(a.host.succeed(Operation::Send, start));
        assert_eq!(b.host.message(start), b"abc"[start as usize..]);
    }
    assert_eq!(*frozen.try_into_buffer().unwrap(), *b"abc");
}

fn inline_bytes_are_copied_during_the_call(network: &Network) {
    let [mut a, mut b] = network.pair_with(|it| it.max_inline_data(32), &ConnectOptions::new());
    let (memory, remote) = b.host.expose(64, Access::REMOTE_WRITE);
    let mut bytes = pattern(33);
    assert_eq!(a.qp.post_send_inline(&bytes, 0, &PLAIN).unwrap_err().kind(), ErrorKind::TooLong);
    let short = remote.slice(..3).unwrap();
    assert_eq!(
        a.qp.post_write_inline(&bytes[..4], short, 0, &PLAIN).unwrap_err().kind(),
        ErrorKind::OutOfRange
    );
    b.receive(1);
    b.receive(2);
    a.qp.post_write_inline(&bytes[..32], remote.slice(8..).unwrap(), 0, &PLAIN).unwrap();
    a.qp.post_send_inline(&bytes[..32], 1, &PLAIN).unwrap();
    a.qp.post_send_inline(&[], 2, &PLAIN).unwrap();
    bytes.fill(0xff);
    drop(
        [(Operation::Write, 0), (Operation::Send, 1), (Operation::Send, 2)]
            .map(|(it, tag)| a.host.succeed(it, tag)),
    );
    assert_eq!(
        [b.host.message(1), b.host.message(2), bytes_of(&memory, 8..40)],
        [pattern(32), vec![], pattern(32)]
    );
}

fn a_full_queue_is_back_pressure(network: &Network) {
    let [mut a, mut b] = network.pair();
    for tag in 0..DEPTH.into() {
        b.receive(tag);
        a.send(b"x", tag);
    }
    assert_eq!(
        (a.qp.sends_in_flight(), b.qp.recvs_in_flight()),
        (a.qp.send_depth(), b.qp.recv_depth())
    );
    assert_eq!(refusal(a.qp.post_send(a.host.empty(), 0)), ErrorKind::QueueFull);
    assert_eq!(refusal(b.qp.post_recv(b.host.empty(), 0)), ErrorKind::QueueFull);
    for tag in 0..DEPTH.into() {
        drop((a.host.succeed(Operation::Send, tag), b.host.message(tag)));
    }
    a.greet(&mut b);
}

fn unsignalled_sends_never_wedge_the_queue(network: &Network) {
    let [mut a, b] = network.pair();
    let (_memory, remote) = b.host.expose(64, Access::REMOTE_WRITE);
    let (mut posted, mut completed) = (0, 0);
    while completed < 100 {
        let options = PLAIN.signalled(posted == 99);
        if posted < 100
            && a.qp
                .post_write_with(a.host.filled(b"x"), remote.slice(..).unwrap(), posted, &options)
                .is_ok()
        {
            posted += 1;
        } else {
            assert_eq!(a.host.succeed(Operation::Write, completed).qp_num(), a.qp.qp_num());
            completed += 1;
        }
    }
    a.host.assert_all_back();
    if network.is_mock() {
        assert_eq!(network.fabric().counters().completions, 25);
    }
}

fn a_batch_posts_in_order(network: &Network) {
    let [mut a, mut b] = network.pair_with(|it| it.max_send_sge(2), &ConnectOptions::new());
    let (memory, remote) = b.host.expose(64, Access::REMOTE_READ_WRITE);
    // Its entries are reused with other operations each time.
    for shift in 0..3 {
        let mut batch = b.qp.batch();
        (0..shift + 2).for_each(|tag| batch.post_recv(b.host.empty(), tag).unwrap());
        batch.submit().unwrap();

        let mut batch = a.qp.batch();
        (0..shift).for_each(|tag| batch.post_send(a.host.filled(b"plain"), tag).unwrap());
        for (tag, texts) in [(shift, [b"a", b"b"]), (shift + 1, [b"c", b"d"])] {
            let pieces = texts.map(|text| Payload::from(a.host.filled(text)));
            batch.post_send_with(Vec::from(pieces), tag, &PLAIN.signalled(false)).unwrap();
        }
        batch.post_write(a.host.filled(&[shift as u8; 4]), remote.slice(..).unwrap(), 10).unwrap();
        batch.post_read(a.host.empty(), remote.slice(..4).unwrap(), 11).unwrap();
        assert_eq!(batch.len(), shift as usize + 4);
        batch.submit().unwrap();

        (0..shift + 2).for_each(|tag| drop(a.host.succeed(Operation::Send, tag)));
        drop(a.host.succeed(Operation::Write, 10));
        assert_eq!(
            *a.host.succeed(Operation::Read, 11).into_buffer().unwrap(),
            bytes_of(&memory, 0..4)
        );
        (0..shift).for_each(|tag| assert_eq!(b.host.message(tag), b"plain"));
        assert_eq!([b.host.message(shift), b.host.message(shift + 1)], [b"ab", b"cd"]);
    }
    if network.is_mock() {
        let counters = network.fabric().counters();
        assert_eq!([counters.calls("ibv_post_send"), counters.calls("ibv_post_recv")], [3, 3]);
    }
}

fn a_dropped_or_empty_batch_posts_nothing(network: &Network) {
    let [mut a, mut b] = network.pair();
    a.qp.batch().submit().unwrap();
    let mut batch = a.qp.batch();
    for tag in 0..DEPTH.into() {
        batch.post_recv(a.host.empty(), tag).unwrap();
        batch.post_send_with(a.host.filled(b"never"), tag, &PLAIN.signalled(tag % 2 == 0)).unwrap();
    }
    assert_eq!(refusal(batch.post_send(a.host.empty(), 0)), ErrorKind::QueueFull);
    assert_eq!(refusal(batch.post_recv(a.host.empty(), 0)), ErrorKind::QueueFull);
    drop(batch);
    a.host.assert_all_back();
    a.greet(&mut b);
}

fn a_short_receive_fails_both_ends_and_loses_nothing(network: &Network) {
    let [mut a, mut b] = network.pair();
    let small = Pool::new(&b.host.domain, 1, 16).unwrap();
    b.qp.post_recv(small.take().unwrap(), 1).unwrap();
    b.receive(2);
    a.send(&pattern(17), 3);
    assert!(matches!(a.host.fail(3), ErrorKind::TooLong | ErrorKind::Device));
    assert!(matches!(b.host.fail(1), ErrorKind::TooLong | ErrorKind::Device));
    assert_eq!(b.host.fail(2), ErrorKind::Cancelled);
    a.send(b"late", 4);
    assert_eq!(a.host.fail(4), ErrorKind::Cancelled);
    assert_eq!((a.qp.state().unwrap(), small.available()), (QueuePairState::Error, 1));
    a.host.assert_all_back();
    b.host.assert_all_back();
}

fn a_missing_receive_is_reported(network: &Network) {
    let [mut a, _b] = network.pair_with(|it| it, &ConnectOptions::new().rnr_retry(0));
    a.send(b"x", 1);
    assert_eq!(a.host.fail(1), ErrorKind::ReceiverNotReady);
}

fn memory_of_another_domain_is_refused(network: &Network) {
    let [mut a, mut b] = network.pair();
    assert_eq!(refusal(a.qp.post_send(b.host.filled(b"x"), 0)), ErrorKind::WrongDomain);
    assert_eq!(refusal(a.qp.post_recv(b.host.empty(), 0)), ErrorKind::WrongDomain);
    let foreign_queue = QueuePair::builder(&a.host.domain, &b.host.cq).build();
    assert_eq!(foreign_queue.unwrap_err().kind(), ErrorKind::WrongDomain);

    let both = Pool::builder(2, 64).register(&[&a.host.domain, &b.host.domain]).unwrap();
    b.qp.post_recv(both.take().unwrap(), 1).unwrap();
    a.qp.post_send(both.take_copy(b"both").unwrap(), 2).unwrap();
    drop(a.host.succeed(Operation::Send, 2));
    assert_eq!(b.host.message(1), b"both");
}

fn sends_and_receives_may_have_queues_of_their_own(network: &Network) {
    let [mut host, _] = network.hosts();
    let mut receives = CompletionQueue::new(host.context(), DEPTH).unwrap();
    let split = host.builder().recv_completion_queue(&receives).build().unwrap();
    let [mut split, mut joint] = connect(split, host.builder().build().unwrap());
    split.post_recv(host.empty(), 1).unwrap();
    split.post_recv(host.empty(), 2).unwrap();
    joint.post_send(host.filled(b"x"), 3).unwrap();
    assert_eq!(host.succeed(Operation::Send, 3).connection(), joint.id());
    assert_eq!(receives.wait_one(PATIENCE).unwrap().connection(), split.id());

    let rest = split.close([&mut host.cq, &mut receives]).unwrap();
    assert_eq!(rest.iter().map(Completion::tag).collect::<Vec<_>>(), [2]);
    assert_eq!(receives.handle().unreserved(), DEPTH as usize);
}

fn an_unreliable_connection_sends_and_writes(network: &Network) {
    let [mut a, mut b] = network.hosts();
    let [mut from, mut to] =
        connect(a.builder().build_uc().unwrap(), b.builder().build_uc().unwrap());
    let (memory, remote) = b.expose(64, Access::REMOTE_WRITE);
    assert_eq!(refusal(from.post_send_with((), 0, &PLAIN.fence(true))), ErrorKind::InvalidInput);
    to.post_recv(b.empty(), 1).unwrap();
    from.post_write(a.filled(b"written"), remote.slice(..).unwrap(), 2).unwrap();
    from.post_send(a.filled(b"sent"), 3).unwrap();
    drop((a.succeed(Operation::Write, 2), a.succeed(Operation::Send, 3)));
    assert_eq!((&*b.message(1), &*bytes_of(&memory, 0..7)), (&b"sent"[..], &b"written"[..]));
}

fn one_thread_posts_while_another_polls(network: &Network) {
    let [Node { mut qp, mut host }, b] = network.pair();
    let (memory, remote) = b.host.expose(8, Access::REMOTE_WRITE);
    let pool = host.pool.clone();
    std::thread::scope(|scope| {
        scope.spawn(|| {
            for tag in 0..300u64 {
                let source = || pool.take_copy(&tag.to_le_bytes()).unwrap();
                until(|| qp.post_write(source(), remote.slice(..).unwrap(), tag).is_ok());
            }
        });
        for tag in 0..300 {
            assert_eq!(
                *host.succeed(Operation::Write, tag).into_buffer().unwrap(),
                tag.to_le_bytes()
            );
        }
    });
    assert_eq!(bytes_of(&memory, 0..8), 299u64.to_le_bytes());
}

fn a_raw_request_completes_beside_the_others(network: &Network) {
    let [mut a, mut b] = network.pair();
    b.receive(1);
    let mut request = sys::ibv_send_wr {
        opcode: sys::ibv_wr_opcode::IBV_WR_SEND,
        send_flags: sys::ibv_send_flags::IBV_SEND_SIGNALED.0,
        ..Default::default()
    };
    // SAFETY: it names no memory, and both queues have room.
    unsafe { a.qp.post_raw(&mut request, 77) }.unwrap();
    assert_eq!(a.host.succeed(Operation::Raw, 77).qp_num(), a.qp.qp_num());
    assert_eq!(b.host.message(1), b"");
    a.greet(&mut b);
}
