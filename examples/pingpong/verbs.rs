//! One end on libibverbs: an RC queue pair.

use std::time::Duration;

use ibverbs::{
    Access, Buffer, CompletionQueue, Device, ExposedMemory, Operation, Pool, ProtectionDomain,
    QueuePair, QueuePairDescriptor, RegionDescriptor, RemoteRegion,
};
use rdma_examples::{Channel, Chosen, Devices, Result};

use crate::exchange::End;

pub struct Verbs {
    qp: QueuePair,
    cq: CompletionQueue,
    pool: Pool,
    memory: ExposedMemory,
    remote: RemoteRegion,
}

impl End for Verbs {
    type Device = Device;

    fn choose(devices: &Devices, end: usize) -> Result<Chosen<Device>> {
        devices.verbs(end)
    }

    fn connect(device: Device, size: usize, channel: &mut Channel) -> Result<Self> {
        let context = device.open()?;
        let domain = ProtectionDomain::new(&context)?;
        let pool = Pool::new(&domain, 4, size)?;
        let memory = ExposedMemory::new(&domain, size, Access::REMOTE_READ_WRITE)?;
        let cq = CompletionQueue::new(&context, 8)?;
        let qp = QueuePair::builder(&domain, &cq).send_depth(4).recv_depth(4).build()?;

        let peer = QueuePairDescriptor::from_bytes(&channel.swap(&qp.descriptor().to_bytes())?)?;
        let region = channel.swap(&domain.describe(&memory)?.to_bytes())?;
        let remote = domain.import_region(&RegionDescriptor::from_bytes(&region)?)?;
        Ok(Self { qp: qp.connect(&peer)?, cq, pool, memory, remote })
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
            Operation::Receive => self.qp.post_recv(buffer, 0),
            Operation::Write => self.qp.post_write(buffer, remote, 0),
            Operation::Read => self.qp.post_read(buffer, remote, 0),
            _ => self.qp.post_send(buffer, 0),
        }?)
    }

    fn wait(&mut self, timeout: Duration) -> Result<Option<(Operation, Option<Buffer>)>> {
        let Some(completion) = self.cq.wait(Some(timeout))?.next() else { return Ok(None) };
        completion.result()?;
        Ok(Some((completion.operation(), completion.into_buffer())))
    }
}
