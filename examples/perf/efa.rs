//! One end on libfabric: an endpoint with one peer.

use std::time::Duration;

use efa::{
    CompletionQueue, Device, Endpoint, EndpointDescriptor, Operation, Payload, Peer,
    RegionDescriptor, RemoteSlice,
};
use rdma_examples::{Channel, Chosen, Devices, Result};

use crate::end::{End, Memory, Request, poll, unless_full};
use crate::plan::Case;

pub struct Efa {
    endpoint: Endpoint,
    cq: CompletionQueue,
    peer: Peer,
    remote: RemoteSlice,
}

impl End for Efa {
    type Device = Device;
    const MUST_POLL: bool = true;

    fn choose(devices: &Devices, end: usize) -> Result<Chosen<Device>> {
        devices.efa(end)
    }

    fn connect(device: &Device, case: &Case, channel: &mut Channel) -> Result<(Self, Memory)> {
        let domain = device.open()?;
        let memory = Memory::new(&domain, case)?;
        let mut cq = CompletionQueue::builder(&domain, case.capacity()).events(false).build()?;
        let builder = Endpoint::builder(&cq).send_depth(case.depth);
        let mut endpoint = builder.recv_depth(case.recv_depth()).build()?;

        let theirs = channel.swap(&endpoint.descriptor().to_bytes())?;
        let peer = endpoint.add_peer(&EndpointDescriptor::from_bytes(&theirs)?)?;
        let region = channel.swap(&domain.describe(&memory.exposed)?.to_bytes())?;
        let remote = domain.import_region(&RegionDescriptor::from_bytes(&region)?)?.slice(..)?;
        endpoint.warm_up(&mut cq, &peer, Some(Duration::from_secs(30)))?;
        Ok((Self { endpoint, cq, peer, remote }, memory))
    }

    fn max_send_size(&self) -> usize {
        self.endpoint.attributes().max_send_size
    }

    #[inline(always)]
    fn post(&mut self, request: Request, payload: Payload) -> Result<Option<Payload>> {
        let Self { endpoint, peer, remote, .. } = self;
        unless_full(match request.operation {
            Operation::Receive => endpoint.post_recv(payload, 0),
            Operation::Write => endpoint.post_write(peer, payload, *remote, 0),
            Operation::Read => endpoint.post_read(peer, payload, *remote, 0),
            _ => endpoint.post_send(peer, payload, 0),
        })
    }

    poll!(cq);
}
