//! The same two ends on the transfer engine, which runs on any fabric.

use std::time::Instant;

use rdma_examples::{Channel, Result, meet_engine};
use rdma_transport::Config;
use rdma_transport::transfer::{Access, Wait};

use crate::ends::{Order, Plan, Times, pattern};

pub fn initiate(plan: Plan, config: &Config, mut channel: Channel) -> Result<Vec<Times>> {
    plan.announce(&mut channel)?;
    (0..plan.runs).map(|_| run(plan, config.clone(), &mut channel)).collect()
}

fn run(plan: Plan, config: Config, channel: &mut Channel) -> Result<Times> {
    let (engine, target) = meet_engine(config, channel)?;
    let arena = engine.allocate(plan.buffer_size, Access::LOCAL).wait()?;
    arena.write_at(0, &pattern(plan.buffer_size))?;
    channel.meet()?;

    // Opening the segment is part of the warm-up, or else of the first write.
    let mut start = Instant::now();
    let remote = engine.open(target, "buffer").wait()?;
    let mut times = Times { warm_up: None, submits: Vec::new() };
    if plan.warm_up {
        engine.warm_up(target).wait()?;
        times.warm_up = Some(start.elapsed());
        start = Instant::now();
    }
    for index in 0..plan.iterations {
        let part = plan.part(index);
        remote.put(&arena.slice(part.clone())?, part.start as u64).wait().result()?;
        times.submits.push(start.elapsed());
        start = Instant::now();
    }
    channel.meet()?;
    // The target meets again only if the bytes were right.
    channel.meet().map(|()| times)
}

pub fn serve(config: &Config, mut channel: Channel) -> Result {
    let order = Order::hear(&mut channel)?;
    for _ in 0..order.runs {
        let mut bytes = order.zeros()?;
        let (engine, _) = meet_engine(config.clone(), &mut channel)?;
        let arena = engine.allocate(bytes.len(), Access::REMOTE_WRITE).wait()?;
        arena.write_at(0, &bytes)?;
        let _segment = engine.publish("buffer", &arena, Access::REMOTE_WRITE)?;
        channel.meet()?;
        channel.meet_eventually()?;
        arena.read_at(0, &mut bytes)?;
        order.check(&bytes)?;
        channel.meet()?;
    }
    Ok(())
}
