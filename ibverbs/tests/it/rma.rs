//! Writes, reads and atomics.

use crate::support::*;

on_every_device! {
    a_write_and_a_read_move_exactly_their_range,
    a_write_with_an_immediate_uses_up_a_receive,
    a_fenced_send_follows_the_read_that_fills_it,
    atomics_give_the_old_value,
    what_the_descriptor_forbids_is_refused_before_posting,
    a_forged_descriptor_fails_at_the_peer,
    a_queue_pair_can_narrow_its_peers_rights,
    a_peer_that_serves_no_reads_gets_none,
    revoked_memory_is_out_of_reach,
}

fn a_write_and_a_read_move_exactly_their_range(network: &Network) {
    let [mut a, b] = network.pair();
    const LEN: usize = 100_000;
    let (theirs, remote) =
        b.host.expose(LEN + 2, Access::REMOTE_READ_WRITE | Access::RELAXED_ORDERING);
    let (ours, _) = a.host.expose(LEN, Access::LOCAL);
    ours.write_at(0, &pattern(LEN)).unwrap();
    a.qp.post_write(ours.range(..LEN).unwrap(), remote.slice(1..).unwrap(), 1).unwrap();
    a.qp.post_read(a.host.empty(), remote.slice(1..3001).unwrap(), 2).unwrap();
    a.qp.post_read(a.host.empty(), remote.slice(5..5).unwrap(), 3).unwrap();
    assert_eq!(a.host.succeed(Operation::Write, 1).byte_len(), LEN);
    assert_eq!(*a.host.succeed(Operation::Read, 2).into_buffer().unwrap(), pattern(3000));
    assert_eq!(a.host.succeed(Operation::Read, 3).byte_len(), 0);
    assert_eq!(bytes_of(&theirs, 0..LEN + 2), [vec![0], pattern(LEN), vec![0]].concat());
}

fn a_write_with_an_immediate_uses_up_a_receive(network: &Network) {
    let [mut a, mut b] = network.pair();
    let (memory, remote) = b.host.expose(64, Access::REMOTE_WRITE);
    b.qp.post_recv(b.host.filled(b"stale"), 1).unwrap();
    a.qp.post_write_with(a.host.filled(b"data"), remote.slice(..).unwrap(), 2, &PLAIN.immediate(9))
        .unwrap();
    drop(a.host.succeed(Operation::Write, 2));
    let notice = b.host.succeed(Operation::Receive, 1);
    assert_eq!((notice.immediate(), notice.remote_write_len()), (Some(9), Some(4)));
    assert_eq!((notice.buffer().unwrap().len(), &*bytes_of(&memory, 0..4)), (0, &b"data"[..]));
}

fn a_fenced_send_follows_the_read_that_fills_it(network: &Network) {
    let [mut a, mut b] = network.pair();
    let (theirs, remote) = b.host.expose(64, Access::REMOTE_READ);
    let (ours, _) = a.host.expose(64, Access::LOCAL);
    theirs.write_at(0, b"round trip").unwrap();
    b.receive(1);
    let range = ours.range(..10).unwrap();
    a.qp.post_read(range.clone(), remote.slice(..10).unwrap(), 2).unwrap();
    a.qp.post_send_with(range, 3, &PLAIN.fence(true)).unwrap();
    drop((a.host.succeed(Operation::Read, 2), a.host.succeed(Operation::Send, 3)));
    assert_eq!(b.host.message(1), b"round trip");
}

fn atomics_give_the_old_value(network: &Network) {
    let [mut a, b] = network.pair();
    let (memory, remote) = b.host.expose(16, Access::REMOTE_ATOMIC);
    let word = remote.slice(8..16).unwrap();
    memory.write_at(8, &u64::MAX.to_ne_bytes()).unwrap();
    a.qp.post_fetch_add(a.host.empty(), word, 6, 0).unwrap();
    a.qp.post_compare_swap(a.host.empty(), word, 4, 100, 1).unwrap();
    a.qp.post_compare_swap(a.host.empty(), word, 5, 200, 2).unwrap();
    let expected =
        [(Operation::FetchAdd, u64::MAX), (Operation::CompareSwap, 5), (Operation::CompareSwap, 5)];
    for (tag, (operation, old)) in (0..).zip(expected) {
        assert_eq!(*a.host.succeed(operation, tag).into_buffer().unwrap(), old.to_ne_bytes());
    }
    assert_eq!(bytes_of(&memory, 8..16), 200u64.to_ne_bytes());
    for crooked in [remote.slice(4..12), remote.slice(..4), remote.slice(..16)] {
        assert_eq!(
            refusal(a.qp.post_fetch_add(a.host.empty(), crooked.unwrap(), 1, 0)),
            ErrorKind::InvalidInput
        );
    }
    assert_eq!(refusal(a.qp.post_fetch_add((), word, 1, 0)), ErrorKind::OutOfRange);
}

fn what_the_descriptor_forbids_is_refused_before_posting(network: &Network) {
    let [mut a, mut b] = network.pair();
    let (_readable, readable) = b.host.expose(2 * SIZE, Access::REMOTE_READ);
    let (_writable, writable) = b.host.expose(SIZE, Access::REMOTE_WRITE);
    let [read_only, write_only] = [&readable, &writable].map(|region| region.slice(..8).unwrap());
    let Node { qp, host } = &mut a;
    assert_eq!(writable.slice(SIZE..=SIZE).unwrap_err().kind(), ErrorKind::OutOfRange);
    assert_eq!(refusal(qp.post_write(host.filled(&[0; 9]), write_only, 0)), ErrorKind::OutOfRange);
    assert_eq!(
        refusal(qp.post_read(host.empty(), readable.slice(..).unwrap(), 0)),
        ErrorKind::OutOfRange
    );
    assert_eq!(refusal(qp.post_write(host.filled(b"x"), read_only, 0)), ErrorKind::RemoteAccess);
    assert_eq!(refusal(qp.post_read(host.empty(), write_only, 0)), ErrorKind::RemoteAccess);
    assert_eq!(refusal(qp.post_fetch_add(host.empty(), write_only, 1, 0)), ErrorKind::RemoteAccess);
    assert_eq!(
        refusal(qp.post_read_with(host.empty(), read_only, 0, &PLAIN.immediate(1))),
        ErrorKind::InvalidInput
    );
    host.assert_all_back();
    a.greet(&mut b);
}

fn a_forged_descriptor_fails_at_the_peer(network: &Network) {
    for (offset, key_bits, access) in
        [(1, 0, Access::REMOTE_WRITE), (0, 1, Access::REMOTE_WRITE), (0, 0, Access::REMOTE_READ)]
    {
        let [mut a, b] = network.pair();
        let (memory, _) = b.host.expose(SIZE, access);
        let real = b.host.domain.describe(&memory).unwrap();
        let forged = RegionDescriptor::new(
            real.address() + offset,
            real.len(),
            real.rkey() ^ key_bits,
            Access::REMOTE_WRITE,
        );
        let remote = a.host.import(forged.unwrap());
        a.qp.post_write(a.host.filled(&[1; 16]), remote.slice(SIZE - 16..).unwrap(), 1).unwrap();
        assert_eq!(a.host.fail(1), ErrorKind::RemoteAccess);
        assert_eq!(bytes_of(&memory, 0..SIZE), [0; SIZE]);
        a.host.assert_all_back();
    }
}

fn a_queue_pair_can_narrow_its_peers_rights(network: &Network) {
    let [mut a, b] =
        network.pair_with(|it| it.remote_access(Access::REMOTE_READ), &ConnectOptions::new());
    let (_memory, remote) = b.host.expose(8, Access::REMOTE_READ_WRITE);
    a.qp.post_read(a.host.empty(), remote.slice(..).unwrap(), 1).unwrap();
    drop(a.host.succeed(Operation::Read, 1));
    a.qp.post_write(a.host.filled(b"x"), remote.slice(..).unwrap(), 2).unwrap();
    assert_eq!(a.host.fail(2), ErrorKind::RemoteAccess);
}

fn a_peer_that_serves_no_reads_gets_none(network: &Network) {
    let [mut a, b] = network.pair_with(|it| it.responder_depth(0), &ConnectOptions::new());
    let (_memory, remote) = b.host.expose(8, Access::REMOTE_READ);
    assert_eq!(
        refusal(a.qp.post_read(a.host.empty(), remote.slice(..).unwrap(), 1)),
        ErrorKind::InvalidInput
    );
}

fn revoked_memory_is_out_of_reach(network: &Network) {
    let [mut a, b] = network.pair();
    let (memory, remote) = b.host.expose(SIZE, Access::REMOTE_WRITE);
    a.qp.post_write(a.host.filled(b"in time"), remote.slice(..).unwrap(), 1).unwrap();
    drop(a.host.succeed(Operation::Write, 1));

    let range = memory.range(..1).unwrap();
    let pending = memory.revoke().unwrap_err();
    assert_eq!(pending.error().kind(), ErrorKind::Busy);
    drop(range);
    let pages = pending.retry().unwrap();
    a.qp.post_write(a.host.filled(b"too late"), remote.slice(..).unwrap(), 2).unwrap();
    assert_eq!(a.host.fail(2), ErrorKind::RemoteAccess);
    assert_eq!(&pages[..8], b"in time\0");
}
