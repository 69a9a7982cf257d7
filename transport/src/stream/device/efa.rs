//! EFA: one endpoint for all connections. Those to one process share its entry in the address vector.

use std::sync::{Arc, Mutex};

use efa::{
    AddressVector, Buffer, CompletionQueue, Domain, Endpoint, EndpointDescriptor, Peer, Pool,
    Refused, Result,
};
use verbs_core::provider::lock;

use super::{Device, HalfLink, Hub, Link, Shape};
use crate::nic::Nic;
use crate::nic::efa::EfaNic;
use crate::{Config, Stats};

struct Efa {
    endpoint: Arc<Mutex<Endpoint>>,
    peers: AddressVector,
    descriptor: Vec<u8>,
    domain: Domain,
}

struct EfaLink {
    peer: Peer,
    endpoint: Arc<Mutex<Endpoint>>,
}

pub(super) fn open(config: &Config, stats: &Stats) -> Result<Arc<Hub>> {
    let EfaNic { domain } = EfaNic::first(config)?;
    let (name, limits) = (domain.device().name(), domain.device().attributes());
    let mut shape = Shape::new(name, config, limits.max_send_size, limits.max_recv_depth);
    shape.sends = shape.sends.min(limits.max_send_depth as usize);
    let (sends, receives) = (shape.sends as u32, shape.receives as u32);
    let queue = CompletionQueue::builder(&domain, sends + receives)
        .events(config.polling.uses_events())
        .build()?;
    let endpoint = Endpoint::builder(&queue).send_depth(sends).recv_depth(receives).build()?;
    shape.message_size = config.message_size.min(endpoint.attributes().max_send_size);
    shape.suit_send_depth(sends);
    let (peers, descriptor) = (endpoint.address_vector().clone(), endpoint.descriptor().to_bytes());
    let device = Efa { endpoint: Arc::new(Mutex::new(endpoint)), peers, descriptor, domain };
    Hub::start(device, queue, shape, config, stats)
}

impl Device for Efa {
    fn register(&self, count: usize, size: usize) -> Result<Pool> {
        Pool::new(&self.domain, count, size)
    }

    fn post_recv(&self, buffer: Buffer) -> Result<(), Refused<Buffer>> {
        lock(&self.endpoint).post_recv(buffer, 0)
    }

    fn prepare_link(&self) -> Result<HalfLink> {
        let (peers, endpoint) = (self.peers.clone(), self.endpoint.clone());
        Ok(HalfLink {
            descriptor: self.descriptor.clone(),
            id: None,
            connect: Box::new(move |peer| {
                let peer = peers.add_peer(&EndpointDescriptor::from_bytes(peer)?)?;
                Ok(Box::new(EfaLink { peer, endpoint }))
            }),
        })
    }
}

impl Link for EfaLink {
    fn post_send(&mut self, frame: Buffer, tag: u64) -> Result<(), Refused<Buffer>> {
        lock(&self.endpoint).post_send(&self.peer, frame, tag)
    }
}
