//! Each C call of a full scenario fails in turn.

use crate::support::*;

/// The pools outlive the scenario, so that their buffers can be counted.
fn scenario(library: &Library, pools: &mut Vec<Pool>) -> Result<()> {
    let context = Device::named_in(library, "mock0")?.open()?;
    let mut events = context.events()?;
    let domain = ProtectionDomain::new(&context)?;
    let pool = Pool::new(&domain, 16, 64)?;
    pools.push(pool.clone());
    let memory = ExposedMemory::new(
        &domain,
        64,
        Access::REMOTE_READ_WRITE | Access::REMOTE_ATOMIC | Access::LENDABLE,
    )?;
    let word = domain.import_region(&domain.describe(&memory)?)?.slice(..8)?;
    let mut cq = CompletionQueue::builder(&context, 64).events(true).build()?;
    let mut shared = SharedReceiveQueue::builder(&domain, 2).refill_from(&pool).build()?;
    shared.set_limit(1)?;
    let builder = QueuePair::builder(&domain, &cq).send_depth(8).recv_depth(2);
    let (mut client, server) = (builder.build()?, builder.clone().receive_queue(&shared).build()?);
    client.post_recv(pool.take()?, 0)?;
    let mut server = server.connect(&client.descriptor())?;
    let mut client = client.connect(&server.descriptor())?;
    let mut datagrams = builder.build_ud()?.activate()?;
    datagrams.attach(Address::new(0, "ff02::1".parse()?))?;
    cq.arm()?;

    client.post_send(pool.take_copy(b"send")?, 1)?;
    let mut batch = client.batch();
    batch.post_write(pool.take_copy(b"write")?, word, 2)?;
    batch.post_read(pool.take()?, word, 3)?;
    batch.post_fetch_add(pool.take()?, word, 1, 4)?;
    batch.submit()?;
    let loan = server.post_lend(
        MemoryWindow::new(&domain)?,
        memory.range(8..)?,
        Access::REMOTE_READ,
        5,
    )?;
    server.post_reclaim(&loan, 6)?;
    datagrams.post_recv(pool.take()?, 7)?;
    datagrams.post_send(
        &datagrams.add_peer(&datagrams.descriptor())?,
        pool.take_copy(b"ud")?,
        8,
    )?;
    (0..9).try_for_each(|_| cq.wait_one(PATIENCE)?.result())?;
    drop(loan.reclaim()?);
    events.poll()?;

    client.reset([&mut cq])?;
    server.close([&mut cq])?;
    shared.close([&mut cq])?;
    memory.revoke()?;
    Ok(())
}

#[test]
fn any_failed_call_gives_an_error_and_loses_no_buffer() {
    for profile in [Profile::Strict, Profile::Mlx5, Profile::Rxe] {
        let (mut errors, mut last) = (0, Ok(()));
        let calls = rdma_mock::sweep(Fabric::builder().profile(profile), |fabric| {
            let mut pools = Vec::new();
            last = scenario(&fabric.verbs(), &mut pools);
            errors += u64::from(last.is_err());
            // A buffer may stay out only with its queue, which then shows as a leak.
            if pools.pop().is_some_and(|pool| pool.available() < pool.count()) {
                let leaks = fabric.take_leaks();
                let holders = ["ibv_create_qp", "ibv_create_srq"];
                assert!(leaks.iter().any(|leak| holders.contains(&leak.call())), "{leaks:?}");
            }
        });
        last.unwrap();
        assert!(calls > 60 && errors > calls / 2, "{errors} errors in {calls} calls");
    }
}
