//! One end on liburma: an RM jetty.

use rdma_examples::{Channel, Chosen, Devices, Result};
use urma::{
    CompletionQueue, ContextOptions, Device, Jetty, JettyDescriptor, Operation, Payload,
    RegionDescriptor, RemoteRegion, Target, TpType, TransportMode,
};

use crate::end::{End, Memory, Request, poll, unless_full};
use crate::plan::Case;

pub struct Urma {
    jetty: Jetty,
    peer: Target,
    cq: CompletionQueue,
    remote: RemoteRegion,
}

impl End for Urma {
    type Device = Device;

    fn choose(devices: &Devices, end: usize) -> Result<Chosen<Device>> {
        devices.urma(end)
    }

    fn connect(device: &Device, case: &Case, channel: &mut Channel) -> Result<(Self, Memory)> {
        let mut context = device.open()?;
        let is_send = case.test.operation == Operation::Send;
        if is_send && case.size > context.max_send_size(TransportMode::Rm) {
            context = device.open_with(&ContextOptions::new().tp_type(TpType::Rtp))?;
        }
        let memory = Memory::new(&context, case)?;
        let cq = CompletionQueue::new(&context, case.capacity())?;
        let builder = Jetty::builder(&cq).send_depth(case.depth);
        let jetty = builder.recv_depth(case.recv_depth()).build()?;

        let peer = channel.swap(&jetty.descriptor().to_bytes())?;
        let peer = context.import_target(&JettyDescriptor::from_bytes(&peer)?)?;
        let region = channel.swap(&context.describe(&memory.exposed)?.to_bytes())?;
        let remote = context.import_region(&RegionDescriptor::from_bytes(&region)?)?;
        Ok((Self { jetty, peer, cq, remote }, memory))
    }

    fn max_send_size(&self) -> usize {
        self.jetty.max_send_size()
    }

    #[inline(always)]
    fn post(&mut self, request: Request, payload: Payload) -> Result<Option<Payload>> {
        let Self { jetty, peer, remote, .. } = self;
        unless_full(match request.operation {
            Operation::Receive => jetty.post_recv(payload, 0),
            Operation::Write => jetty.post_write(peer, payload, remote.slice(..)?, 0),
            Operation::Read => jetty.post_read(peer, payload, remote.slice(..)?, 0),
            _ => jetty.post_send(peer, payload, 0),
        })
    }

    poll!(cq);
}
