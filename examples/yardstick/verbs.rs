//! The loops on libibverbs, with each queue pair connected to itself.

use ibverbs::{
    Buffer, Completion, CompletionQueue, Demux, Device, Pool, ProtectionDomain, QueuePair,
    QueuePairBuilder, SharedReceiveQueue,
};
use rdma_examples::Result;

use crate::{DEPTH, Loop, SIZE};

/// Each request's tag is its buffer's place here.
type Buffers = [Option<Buffer>; 2 * DEPTH];
type Tagged = (Buffer, u64);

/// Runs `rounds` of sixteen messages, and gives the bytes sent, which are the bytes received.
pub fn run(which: Loop, rounds: usize) -> Result<usize> {
    let context = Device::first()?.open()?;
    let domain = ProtectionDomain::new(&context)?;
    let pool = Pool::new(&domain, 2 * DEPTH, SIZE)?;
    let buffers = std::array::from_fn(|_| pool.take_copy(&[0; SIZE]).ok());
    let connections = if let Loop::Demux { connections, .. } = which { connections } else { 1 };
    let depth = DEPTH.div_ceil(connections) as u32;
    let mut cq = CompletionQueue::new(&context, 2 * depth * connections as u32 + DEPTH as u32)?;
    let builder = QueuePair::builder(&domain, &cq).send_depth(depth).recv_depth(depth);
    match which {
        Loop::Single => single(&mut looped(&builder)?, &mut cq, buffers, rounds),
        Loop::Batch => batch(&mut looped(&builder)?, &mut cq, buffers, rounds),
        Loop::Demux { is_shared, .. } => {
            let shared =
                is_shared.then(|| SharedReceiveQueue::new(&domain, DEPTH as u32)).transpose()?;
            let builder = shared.iter().fold(builder, QueuePairBuilder::receive_queue);
            let mut qps = (0..connections).map(|_| looped(&builder)).collect::<Result<Vec<_>>>()?;
            demux(&mut qps, shared, &mut cq, buffers, rounds)
        }
    }
}

fn looped(builder: &QueuePairBuilder) -> Result<QueuePair> {
    let qp = builder.build()?;
    let itself = qp.descriptor();
    Ok(qp.connect(&itself)?)
}

/// Takes two buffers for each message, and gives each with its tag.
#[inline(always)]
fn for_each_message(
    buffers: &mut Buffers,
    mut post: impl FnMut(Tagged, Tagged) -> Result,
) -> Result {
    let mut take = |tag: usize| {
        buffers[tag].take().map(|it| (it, tag as u64)).ok_or("a buffer did not come back")
    };
    for message in 0..DEPTH {
        post(take(2 * message)?, take(2 * message + 1)?)?;
    }
    Ok(())
}

/// Polls until both requests of every message have completed, and puts their buffers back.
#[inline(always)]
fn drain(
    cq: &mut CompletionQueue,
    buffers: &mut Buffers,
    mut each: impl FnMut(&Completion),
) -> Result {
    let mut left = 2 * DEPTH;
    while left > 0 {
        for completion in cq.poll()? {
            completion.result()?;
            each(&completion);
            let place = completion.tag() as usize % buffers.len();
            buffers[place] = completion.into_buffer();
            left -= 1;
        }
    }
    Ok(())
}

#[inline(never)]
fn single(
    qp: &mut QueuePair,
    cq: &mut CompletionQueue,
    mut buffers: Buffers,
    rounds: usize,
) -> Result<usize> {
    let mut moved = 0;
    for _ in 0..rounds {
        for_each_message(&mut buffers, |sink, source| {
            qp.post_recv(sink.0, sink.1)?;
            Ok(qp.post_send(source.0, source.1)?)
        })?;
        drain(cq, &mut buffers, |completion| moved += completion.byte_len())?;
    }
    Ok(moved / 2)
}

#[inline(never)]
fn batch(
    qp: &mut QueuePair,
    cq: &mut CompletionQueue,
    mut buffers: Buffers,
    rounds: usize,
) -> Result<usize> {
    let mut moved = 0;
    for _ in 0..rounds {
        let mut batch = qp.batch();
        for_each_message(&mut buffers, |sink, source| {
            batch.post_recv(sink.0, sink.1)?;
            Ok(batch.post_send(source.0, source.1)?)
        })?;
        batch.submit()?;
        drain(cq, &mut buffers, |completion| moved += completion.byte_len())?;
    }
    Ok(moved / 2)
}

#[inline(never)]
fn demux(
    qps: &mut [QueuePair],
    mut shared: Option<SharedReceiveQueue>,
    cq: &mut CompletionQueue,
    mut buffers: Buffers,
    rounds: usize,
) -> Result<usize> {
    let mut moved = Demux::new();
    for qp in &*qps {
        moved.insert(qp.id(), 0);
    }
    let mut next = 0;
    for _ in 0..rounds {
        for_each_message(&mut buffers, |sink, source| {
            next = (next + 1) % qps.len();
            let qp = &mut qps[next];
            match &mut shared {
                Some(shared) => shared.post_recv(sink.0, sink.1)?,
                None => qp.post_recv(sink.0, sink.1)?,
            }
            Ok(qp.post_send(source.0, source.1)?)
        })?;
        drain(cq, &mut buffers, |completion| {
            if let Some(moved) = moved.get_mut(completion.connection()) {
                *moved += completion.byte_len();
            }
        })?;
    }
    Ok(moved.iter_mut().map(|(_, moved)| *moved).sum::<usize>() / 2)
}
