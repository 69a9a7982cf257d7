//! Verbs: an RC queue pair for each connection, on one shared receive queue.

use std::sync::{Arc, Mutex};

use ibverbs::tokio::AsyncEvents;
use ibverbs::{
    Buffer, CompletionQueue, Event, Pool, QueuePair, QueuePairBuilder, QueuePairDescriptor, Rc,
    Refused, Result, SharedReceiveQueue,
};
use verbs_core::provider::lock;

use super::{Device, HalfLink, Hub, Incident, Incidents, Link, Shape, reported};
use crate::nic::Nic;
use crate::nic::verbs::VerbsNic;
use crate::{Config, Stats};

struct Verbs {
    builder: QueuePairBuilder,
    receives: Mutex<SharedReceiveQueue>,
    nic: VerbsNic,
}

pub(super) fn open(config: &Config, stats: &Stats) -> Result<Arc<Hub>> {
    let nic = VerbsNic::first(config)?;
    let context = nic.domain.context().clone();
    let (limits, longest) = (context.attributes(), nic.port.attributes().max_message_size);
    let name = context.device().name();
    let mut shape = Shape::new(name, config, longest as usize, limits.max_shared_depth);
    shape.suit_send_depth(limits.max_send_depth);
    let queue = CompletionQueue::builder(&context, shape.fit_send_queues(limits.max_completions))
        .events(config.polling.uses_events())
        .build()?;
    let receives = SharedReceiveQueue::new(&nic.domain, shape.receives as u32)?;
    let builder = QueuePair::builder(&nic.domain, &queue)
        .port(&nic.port)
        .send_depth(shape.send_depth as u32)
        .receive_queue(&receives)
        .remote_access(ibverbs::Access::LOCAL);
    let events = AsyncEvents::new(&context)?;
    let device = Verbs { builder, receives: Mutex::new(receives), nic };
    shape.has_private_queues = true;
    let hub = Hub::start(device, queue, shape, config, stats)?;
    hub.watch(events);
    Ok(hub)
}

impl Incidents for AsyncEvents {
    async fn next(&mut self) -> Result<Option<Incident>> {
        use Event::*;
        Ok(match AsyncEvents::next(self).await? {
            event @ (QueuePairFailed(id) | InvalidRequest(id) | AccessViolation(id)) => {
                Some(Incident::QueueFailed(id, reported(event)))
            }
            event @ (DeviceFailed | CompletionQueueFailed(_) | SharedQueueFailed(_)) => {
                Some(Incident::DeviceFailed(reported(event)))
            }
            PortDown(_) | GidChanged(_) | LidChanged(_) => Some(Incident::PortChanged),
            _ => None,
        })
    }
}

impl Device for Verbs {
    fn register(&self, count: usize, size: usize) -> Result<Pool> {
        Pool::new(&self.nic.domain, count, size)
    }

    fn post_recv(&self, buffer: Buffer) -> Result<(), Refused<Buffer>> {
        lock(&self.receives).post_recv(buffer, 0)
    }

    fn prepare_link(&self) -> Result<HalfLink> {
        let (queue_pair, options) = (self.builder.build()?, self.nic.connect_options.clone());
        Ok(HalfLink {
            descriptor: queue_pair.descriptor().to_bytes(),
            id: Some(queue_pair.id()),
            connect: Box::new(move |peer| {
                let peer = QueuePairDescriptor::from_bytes(peer)?;
                Ok(Box::new(queue_pair.connect_with(&peer, &options)?))
            }),
        })
    }
}

impl Link for QueuePair {
    fn post_send(&mut self, frame: Buffer, tag: u64) -> Result<(), Refused<Buffer>> {
        QueuePair::<Rc>::post_send(self, frame, tag)
    }
}
