//! The `single` loop through futures: one task posts and awaits, and a driver task polls.

use rdma_examples::{Fabric, Result};
use verbs_core::tokio::Polling;
use verbs_core::{Buffer, Pool};

use crate::{DEPTH, SIZE};

const CAPACITY: u32 = 4 * DEPTH as u32;

/// Runs `$rounds` on `$queue`, whose `post_send` takes `$peer` if there is one.
macro_rules! rounds {
    ($domain:expr, $rounds:expr, $queue:expr $(, $peer:expr)?) => {{
        let pool = Pool::new($domain, 2 * DEPTH, SIZE)?;
        let mut buffers: [[Option<Buffer>; 2]; DEPTH] = Default::default();
        for place in buffers.as_flattened_mut() {
            *place = Some(pool.take_copy(&[0; SIZE])?);
        }
        let (mut sends, mut received) = ([const { None }; DEPTH], 0);
        for _ in 0..$rounds {
            for ([sink, source], send) in buffers.iter_mut().zip(&mut sends) {
                $queue.post_recv(sink.take().ok_or(LOST)?).await?;
                *send = Some($queue.post_send($($peer,)? source.take().ok_or(LOST)?).await?);
            }
            for ([sink, source], send) in buffers.iter_mut().zip(&mut sends) {
                *source = Some(send.take().ok_or(LOST)?.await?);
                let message = $queue.next_message().await?;
                received += message.byte_len();
                *sink = message.into_buffer();
            }
        }
        Ok(received)
    }};
}

const LOST: &str = "a buffer did not come back";

pub fn run(fabric: Fabric, messages: usize) -> Result {
    let rounds = messages / DEPTH;
    let runtime = tokio::runtime::Builder::new_current_thread().enable_io().build()?;
    let task = match fabric {
        Fabric::Verbs => runtime.spawn(verbs(rounds)),
        Fabric::Urma => runtime.spawn(urma(rounds)),
        Fabric::Efa => runtime.spawn(efa(rounds)),
    };
    match runtime.block_on(task)?? {
        received if received == messages * SIZE => Ok(()),
        received => Err(format!("{received} bytes came in {messages} messages").into()),
    }
}

async fn verbs(rounds: usize) -> Result<usize> {
    use ibverbs::tokio::{AsyncQueuePair, Driver};
    use ibverbs::{CompletionQueue, Device, ProtectionDomain, QueuePair};

    let context = Device::first()?.open()?;
    let domain = ProtectionDomain::new(&context)?;
    let driver = Driver::spawn_with(CompletionQueue::new(&context, CAPACITY)?, Polling::busy())?;
    let depth = DEPTH as u32;
    let qp = QueuePair::builder(&domain, &driver).send_depth(depth).recv_depth(depth).build()?;
    let itself = qp.descriptor();
    let qp = AsyncQueuePair::new(&driver, qp.connect(&itself)?)?;
    rounds!(&domain, rounds, qp)
}

async fn urma(rounds: usize) -> Result<usize> {
    use urma::tokio::{AsyncJetty, Driver};
    use urma::{CompletionQueue, Jetty};

    let context = urma::devices()?.first().ok_or("there is no device")?.open()?;
    let queue = CompletionQueue::new(&context, CAPACITY as _)?;
    let (driver, depth) = (Driver::spawn_with(queue, Polling::busy())?, DEPTH as u32);
    let jetty = Jetty::builder(&driver).send_depth(depth).recv_depth(depth).build()?;
    let jetty = AsyncJetty::new(&driver, jetty)?;
    let itself = context.import_target_async(&jetty.descriptor()?).await?;
    rounds!(&context, rounds, jetty, &itself)
}

async fn efa(rounds: usize) -> Result<usize> {
    use efa::tokio::{AsyncEndpoint, Driver};
    use efa::{CompletionQueue, Discovery, Endpoint};

    let domain = Discovery::new().fabric(efa::Fabric::Direct).first()?.open()?;
    let queue = CompletionQueue::builder(&domain, CAPACITY).events(false).build()?;
    let driver = Driver::spawn_with(queue, Polling::busy())?;
    let endpoint = AsyncEndpoint::new(&driver, Endpoint::builder(&driver).build()?)?;
    let itself = endpoint.add_peer(&endpoint.descriptor()).await?;
    rounds!(&domain, rounds, endpoint, &itself)
}
