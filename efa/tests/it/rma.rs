use efa::*;

use crate::support::*;

on_every_provider!(
    a_write_is_in_place_when_it_completes,
    inline_bytes_are_written,
    a_batch_writes_reads_and_checks_its_options,
    large_transfers_use_ranges,
    a_write_with_immediate_data_tells_the_target,
    ranges_and_rights_are_checked_before_posting,
    a_forged_range_changes_nothing,
    one_allocation_serves_several_domains,
    foreign_memory_outlives_its_registration,
    memory_that_the_device_cannot_take_is_refused,
);

fn a_write_is_in_place_when_it_completes(network: &Network) {
    let mut pair = network.pair();
    let (memory, remote) = pair.b.expose(4096, &pair.a.domain);
    let at = remote.slice(100..105).unwrap();
    pair.post(pair.a.buffer(b"hello"), |endpoint, peer, it| endpoint.post_write(peer, it, at, 1));
    let written = pair.next_a();
    assert_eq!((written.operation(), written.is_ok()), (Operation::Write, true));
    assert_eq!(contents(&memory)[99..106], *b"\0hello\0");

    let at = at.slice(1..).unwrap();
    pair.post(pair.a.buffer(b""), |endpoint, peer, it| endpoint.post_read(peer, it, at, 2));
    let read = pair.next_a();
    assert_eq!((read.operation(), bytes_of(&read)), (Operation::Read, &b"ello"[..]));
    assert!(pair.b.seen.is_empty());
}

fn inline_bytes_are_written(network: &Network) {
    let mut pair = network.pair();
    let (memory, remote) = pair.b.expose(4096, &pair.a.domain);
    let (all, options) = (remote.slice(..).unwrap(), SendOptions::new().immediate(9));
    let limit = pair.a.endpoint.attributes().max_inline_write;
    assert_eq!(limit == 0, network.provider == Provider::Direct);
    let mut bytes = pattern(limit + 1);
    let mut refusal = |bytes: &[u8], to| {
        pair.a.endpoint.post_write_inline(&pair.to_b, bytes, to, 0, &options).unwrap_err().kind()
    };
    assert_eq!(refusal(&bytes, all), ErrorKind::TooLong);
    if limit > 0 {
        assert_eq!(refusal(&bytes[..2], all.slice(..1).unwrap()), ErrorKind::OutOfRange);
    }
    pair.post((), |endpoint, peer, ()| {
        let posted = endpoint.post_write_inline(peer, &bytes[..limit], all, 2, &options);
        posted.map_err(|error| Refused::new(error, Some(())))
    });
    bytes.fill(0xff);
    let written = pair.next_a();
    assert_eq!((written.operation(), written.tag(), written.status()), (Operation::Write, 2, 0));
    assert_eq!((written.is_ok(), pair.next_b().immediate()), (true, Some(9)));
    assert_eq!(contents(&memory)[..=limit], [pattern(limit), vec![0]].concat());
}

fn a_batch_writes_reads_and_checks_its_options(network: &Network) {
    let mut pair = network.pair();
    let (memory, remote) = pair.b.expose(4096, &pair.a.domain);
    memory.write_at(0, b"read").unwrap();
    let (from, to) = (remote.slice(..4).unwrap(), remote.slice(4..).unwrap());
    let (plain, immediate) = (SendOptions::new(), SendOptions::new().immediate(1));
    let mut left = vec![(0, pair.a.buffer(b"").into()), (1, pair.a.buffer(b"written").into())];
    until(|| {
        let mut batch = pair.a.endpoint.batch();
        let refused = batch.post_read_with(&pair.to_b, (), from, 0, &immediate).unwrap_err();
        assert_eq!(refused.kind(), ErrorKind::InvalidInput);
        for (tag, payload) in left.drain(..) {
            match tag {
                0 => batch.post_read_with::<Payload>(&pair.to_b, payload, from, tag, &plain),
                _ => batch.post_write(&pair.to_b, payload, to, tag),
            }
            .unwrap();
        }
        left = batch.submit().map_or_else(|refused| refused.into_inner().unwrap(), |()| Vec::new());
        pair.a.poll();
        pair.b.poll();
        left.is_empty().then_some(())
    });
    let mut done = [pair.next_a(), pair.next_a()];
    done.sort_by_key(Completion::tag);
    assert_eq!((bytes_of(&done[0]), done[1].operation()), (&b"read"[..], Operation::Write));
    assert_eq!(contents(&memory)[..11], *b"readwritten");
}

fn large_transfers_use_ranges(network: &Network) {
    const LEN: usize = 2 << 20;
    let mut pair = network.pair();
    let (memory, remote) = pair.b.expose(LEN, &pair.a.domain);
    let local = ExposedMemory::new(&pair.a.domain, 2 * LEN, Access::LOCAL).unwrap();
    local.write_at(0, &pattern(LEN)).unwrap();
    let all = remote.slice(..).unwrap();
    pair.post(local.range(..LEN).unwrap(), |endpoint, peer, it| {
        endpoint.post_write(peer, it, all, 1)
    });
    pair.next_a().result().unwrap();
    assert!(contents(&memory) == pattern(LEN));
    pair.post(local.range(LEN..).unwrap(), |endpoint, peer, it| {
        endpoint.post_read(peer, it, all, 2)
    });
    assert_eq!(pair.next_a().byte_len(), LEN);
    assert!(contents(&local)[LEN..] == pattern(LEN));
}

fn a_write_with_immediate_data_tells_the_target(network: &Network) {
    let mut pair = network.pair();
    let (memory, remote) = pair.b.expose(4096, &pair.a.domain);
    let (at, options) = (remote.slice(..).unwrap(), SendOptions::new().immediate(42));
    pair.post(pair.a.buffer(b"hello"), |endpoint, peer, it| {
        endpoint.post_write_with(peer, it, at, 1, &options)
    });
    let notice = pair.next_b();
    assert_eq!((notice.operation(), notice.immediate()), (Operation::RemoteWrite, Some(42)));
    assert!(notice.is_remote_write());
    assert_eq!(contents(&memory)[..5], *b"hello");
    let is_efa = pair.b.domain.device().provider() == "efa";
    assert_eq!(notice.connection(), if is_efa { pair.to_a.id() } else { ConnectionId::NONE });
    pair.next_a().result().unwrap();
}

fn ranges_and_rights_are_checked_before_posting(network: &Network) {
    let Pair { mut a, b, to_b, .. } = network.pair();
    let memory = ExposedMemory::new(&b.domain, 4096, Access::REMOTE_READ).unwrap();
    let read_only = a.domain.import_region(&b.domain.describe(&memory).unwrap()).unwrap();
    let (_memory, remote) = b.expose(8192, &a.domain);
    assert_eq!(remote.slice(1..8193).unwrap_err().kind(), ErrorKind::OutOfRange);

    let notice = SendOptions::new().immediate(1);
    let refusals = [
        a.endpoint.post_write(&to_b, a.buffer(b"x"), read_only.slice(..).unwrap(), 0),
        a.endpoint.post_write(&to_b, a.buffer(b"xyz"), remote.slice(..2).unwrap(), 0),
        a.endpoint.post_read(&to_b, a.buffer(b""), remote.slice(..).unwrap(), 0),
        a.endpoint.post_write(&to_b, b.buffer(b"x"), remote.slice(..).unwrap(), 0),
        a.endpoint.post_read_with(&to_b, a.buffer(b""), remote.slice(..1).unwrap(), 0, &notice),
    ];
    let kinds = refusals.map(|refused| refused.unwrap_err().kind());
    use ErrorKind::*;
    assert_eq!(kinds, [RemoteAccess, OutOfRange, OutOfRange, WrongDomain, InvalidInput]);
    assert_eq!((a.pool.available(), b.pool.available()), (BUFFERS, BUFFERS));
}

fn a_forged_range_changes_nothing(network: &Network) {
    let mut pair = network.pair();
    let (memory, _) = pair.b.expose(4096, &pair.a.domain);
    let mut bytes = pair.b.domain.describe(&memory).unwrap().to_bytes();
    bytes[16..24].copy_from_slice(&8192u64.to_be_bytes());
    let forged = pair.a.domain.import_region(&RegionDescriptor::from_bytes(&bytes).unwrap());
    let across_the_end = forged.unwrap().slice(4090..4100).unwrap();
    pair.post(pair.a.buffer(&[1; 10]), |endpoint, peer, it| {
        endpoint.post_write(peer, it, across_the_end, 1)
    });
    if network.provider == Provider::Shm {
        // It never reports this: one release stalls, and another claims success.
        (0..1000).for_each(|_| pair.b.poll());
    } else {
        let completion = pair.next_a();
        let error = completion.result().unwrap_err();
        assert!(error.cure().is_some_and(|cure| cure.contains("range")), "{error}");
        assert!(completion.into_buffer().is_some());
    }
    assert_eq!(contents(&memory), [0; 4096]);
}

fn one_allocation_serves_several_domains(network: &Network) {
    let mut pairs = [network.pair(), Pair::new(network.node(1), network.node(0))];
    let targets: [&dyn MemoryDomain; 2] = [&pairs[0].b.domain, &pairs[1].b.domain];
    let memory = ExposedMemory::register(&targets, Pages::new(4096).unwrap(), Access::REMOTE_WRITE);
    let memory = memory.unwrap();
    for (index, pair) in pairs.iter_mut().enumerate() {
        let remote =
            pair.a.domain.import_region(&pair.b.domain.describe(&memory).unwrap()).unwrap();
        let at = remote.slice(index..).unwrap();
        pair.post(pair.a.buffer(&[index as u8 + 1]), |endpoint, peer, it| {
            endpoint.post_write(peer, it, at, 0)
        });
        pair.next_a().result().unwrap();
    }
    assert_eq!(contents(&memory)[..3], [1, 2, 0]);
    assert_eq!(pairs[0].a.domain.describe(&memory).unwrap_err().kind(), ErrorKind::WrongDomain);
}

fn foreign_memory_outlives_its_registration(network: &Network) {
    let mut pair = network.pair();
    let mut pages = Pages::new(4096).unwrap();
    // SAFETY: the pages are the owner, and nothing else refers to them.
    let foreign = unsafe { ForeignMemory::host(pages.as_mut_ptr(), 4096, pages) };
    let memory = ExposedMemory::register(&[&pair.b.domain], foreign, Access::REMOTE_WRITE).unwrap();
    let remote = pair.a.domain.import_region(&pair.b.domain.describe(&memory).unwrap()).unwrap();
    let at = remote.slice(..).unwrap();
    pair.post(pair.a.buffer(b"hello"), |endpoint, peer, it| endpoint.post_write(peer, it, at, 0));
    pair.next_a().result().unwrap();
    // SAFETY: the only write has completed.
    unsafe { pair.b.domain.assume_no_remote_access(&memory) }.unwrap();
    let pages = memory.revoke().unwrap().into_owner().downcast::<Pages>().unwrap();
    assert_eq!(pages[..5], *b"hello");
}

fn memory_that_the_device_cannot_take_is_refused(network: &Network) {
    let domain = network.domain(0);
    // SAFETY: the registration is refused, so nothing uses the address.
    let gpu = unsafe { ForeignMemory::device(1 << 40, 4096, ()) }.accelerator(Accelerator::Cuda, 0);
    let refused = ExposedMemory::register(&[&domain], gpu, Access::REMOTE_WRITE).unwrap_err();
    assert!(refused.error().cure().unwrap().contains("device_memory"), "{refused}");
    assert!(refused.into_inner().is_some());
    let error = ExposedMemory::new(&domain, 4096, Access::REMOTE_ATOMIC).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Unsupported);
}
