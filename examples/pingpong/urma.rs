//! One end on liburma: an RM jetty.

use std::time::Duration;

use rdma_examples::{Channel, Chosen, Devices, Result};
use urma::{
    Access, Buffer, CompletionQueue, ContextOptions, Device, ExposedMemory, Jetty, JettyDescriptor,
    Operation, Pool, RegionDescriptor, RemoteRegion, Target, TpType, TransportMode,
};

use crate::exchange::End;

pub struct Urma {
    jetty: Jetty,
    peer: Target,
    cq: CompletionQueue,
    pool: Pool,
    memory: ExposedMemory,
    remote: RemoteRegion,
}

impl End for Urma {
    type Device = Device;

    fn choose(devices: &Devices, end: usize) -> Result<Chosen<Device>> {
        devices.urma(end)
    }

    fn connect(device: Device, size: usize, channel: &mut Channel) -> Result<Self> {
        let mut context = device.open()?;
        if size > context.max_send_size(TransportMode::Rm) {
            context = device.open_with(&ContextOptions::new().tp_type(TpType::Rtp))?;
        }
        let longest = context.max_send_size(TransportMode::Rm);
        if size > longest {
            return Err(format!("URMA sends at most {longest} bytes in a message").into());
        }
        let pool = Pool::new(&context, 4, size)?;
        let memory = ExposedMemory::new(&context, size, Access::REMOTE_READ_WRITE)?;
        let cq = CompletionQueue::new(&context, 16)?;
        let jetty = Jetty::builder(&cq).send_depth(4).recv_depth(4).build()?;

        let peer = channel.swap(&jetty.descriptor().to_bytes())?;
        let peer = context.import_target(&JettyDescriptor::from_bytes(&peer)?)?;
        let region = channel.swap(&context.describe(&memory)?.to_bytes())?;
        let remote = context.import_region(&RegionDescriptor::from_bytes(&region)?)?;
        Ok(Self { jetty, peer, cq, pool, memory, remote })
    }

    fn pool(&self) -> &Pool {
        &self.pool
    }

    fn memory(&self) -> &ExposedMemory {
        &self.memory
    }

    fn post(&mut self, operation: Operation, buffer: Buffer) -> Result {
        let remote = self.remote.slice(..buffer.capacity())?;
        Ok(match operation {
            Operation::Receive => self.jetty.post_recv(buffer, 0),
            Operation::Write => self.jetty.post_write(&self.peer, buffer, remote, 0),
            Operation::Read => self.jetty.post_read(&self.peer, buffer, remote, 0),
            _ => self.jetty.post_send(&self.peer, buffer, 0),
        }?)
    }

    fn wait(&mut self, timeout: Duration) -> Result<Option<(Operation, Option<Buffer>)>> {
        let Some(completion) = self.cq.wait(Some(timeout))?.next() else { return Ok(None) };
        completion.result()?;
        Ok(Some((completion.operation(), completion.into_buffer())))
    }
}
