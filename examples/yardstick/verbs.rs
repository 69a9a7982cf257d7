//! The loops on libibverbs, with each queue pair connected to itself.

use ibverbs::{
    Buffer, Completion, CompletionQueue, Demux, Device, Operation, Pool, ProtectionDomain,
    QueuePair, QueuePairBuilder, SharedReceiveQueue,
};
use rdma_examples::Result;

use crate::{DEPTH, Loop, SIZE};

/// Each request's tag is its buffer's place here: receives at even ones, and sends at odd ones.
type Buffers = [Option<Buffer>; 2 * DEPTH];

/// Runs `rounds` of sixteen messages, and gives the bytes received.
pub fn run(which: Loop, rounds: usize) -> Result<usize> {
    let context = Device::first()?.open()?;
    let domain = ProtectionDomain::new(&context)?;
    let pool = Pool::new(&domain, 2 * DEPTH, SIZE)?;
    let mut buffers = Buffers::default();
    for place in &mut buffers {
        *place = Some(pool.take_copy(&[0; SIZE])?);
    }
    let connections = if let Loop::Demux { connections, .. } = which { connections } else { 1 };
    let depth = DEPTH.div_ceil(connections) as u32;
    let mut cq = CompletionQueue::new(&context, 2 * depth * connections as u32 + DEPTH as u32)?;
    let builder = QueuePair::builder(&domain, &cq).send_depth(depth).recv_depth(depth);
    match which {
        Loop::Single => single(&mut looped(&builder)?, &mut cq, &mut buffers, rounds),
        Loop::Batch => batch(&mut looped(&builder)?, &mut cq, &mut buffers, rounds),
        Loop::Demux { is_shared, .. } => {
            let shared =
                is_shared.then(|| SharedReceiveQueue::new(&domain, DEPTH as u32)).transpose()?;
            let builder = shared.iter().fold(builder, QueuePairBuilder::receive_queue);
            let mut qps = (0..connections).map(|_| looped(&builder)).collect::<Result<Vec<_>>>()?;
            demux(&mut qps, shared, &mut cq, &mut buffers, rounds)
        }
    }
}

fn looped(builder: &QueuePairBuilder) -> Result<QueuePair> {
    let qp = builder.build()?;
    let itself = qp.descriptor();
    Ok(qp.connect(&itself)?)
}

#[inline(always)]
fn take(buffers: &mut Buffers, place: usize) -> Result<Buffer> {
    Ok(buffers[place].take().ok_or("a buffer did not come back")?)
}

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

#[inline(always)]
fn bytes_received(completion: &Completion) -> usize {
    if completion.operation() == Operation::Receive { completion.byte_len() } else { 0 }
}

#[inline(never)]
fn single(
    qp: &mut QueuePair,
    cq: &mut CompletionQueue,
    buffers: &mut Buffers,
    rounds: usize,
) -> Result<usize> {
    let mut received = 0;
    for _ in 0..rounds {
        for place in (0..DEPTH).map(|index| 2 * index) {
            qp.post_recv(take(buffers, place)?, place as u64)?;
            qp.post_send(take(buffers, place + 1)?, place as u64 + 1)?;
        }
        drain(cq, buffers, |completion| received += bytes_received(completion))?;
    }
    Ok(received)
}

#[inline(never)]
fn batch(
    qp: &mut QueuePair,
    cq: &mut CompletionQueue,
    buffers: &mut Buffers,
    rounds: usize,
) -> Result<usize> {
    let mut received = 0;
    for _ in 0..rounds {
        let mut batch = qp.batch();
        for place in (0..DEPTH).map(|index| 2 * index) {
            batch.post_recv(take(buffers, place)?, place as u64)?;
            batch.post_send(take(buffers, place + 1)?, place as u64 + 1)?;
        }
        batch.submit()?;
        drain(cq, buffers, |completion| received += bytes_received(completion))?;
    }
    Ok(received)
}

#[inline(never)]
fn demux(
    qps: &mut [QueuePair],
    mut shared: Option<SharedReceiveQueue>,
    cq: &mut CompletionQueue,
    buffers: &mut Buffers,
    rounds: usize,
) -> Result<usize> {
    let mut received = Demux::new();
    for qp in &*qps {
        received.insert(qp.id(), 0);
    }
    let mut next = 0;
    for _ in 0..rounds {
        for place in (0..DEPTH).map(|index| 2 * index) {
            next = (next + 1) % qps.len();
            let qp = &mut qps[next];
            match &mut shared {
                Some(shared) => shared.post_recv(take(buffers, place)?, place as u64)?,
                None => qp.post_recv(take(buffers, place)?, place as u64)?,
            }
            qp.post_send(take(buffers, place + 1)?, place as u64 + 1)?;
        }
        drain(cq, buffers, |completion| {
            if let Some(received) = received.get_mut(completion.connection()) {
                *received += bytes_received(completion);
            }
        })?;
    }
    Ok(received.iter_mut().map(|(_, received)| *received).sum())
}
