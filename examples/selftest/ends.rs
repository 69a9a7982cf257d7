//! One connected end on each fabric, in common terms.

use std::time::Duration;

use rdma_examples::Result;
use verbs_core::{Access, Buffer, ErrorKind, ExposedMemory, Operation, Pool, Refused};

use crate::requests::PATIENCE;
use crate::site::{Device, Site};
use crate::talk::Talk;

pub const DEPTH: u32 = 16;
const COMPLETIONS: u32 = 256;
const NAP: Option<Duration> = Some(Duration::from_millis(1));
const WRONG_FABRIC: &str = "the device is of another fabric";

/// A request. One-sided ones work on the first `usize` bytes of the imported region.
#[derive(Clone, Copy, Debug)]
pub enum Work {
    Receive,
    Send,
    SendWith(u32),
    Write(usize),
    WriteWith(usize, u32),
    Read(usize),
    FetchAdd(u64),
}

pub struct Done {
    pub operation: Operation,
    pub outcome: std::result::Result<(), ErrorKind>,
    pub immediate: Option<u64>,
    pub buffer: Option<Buffer>,
}

macro_rules! done {
    ($completions:expr) => {
        Vec::from_iter($completions.into_iter().map(|completion| Done {
            operation: completion.operation(),
            outcome: completion.result().map_err(|error| error.kind()),
            immediate: completion.immediate().map(u64::from),
            buffer: completion.into_buffer(),
        }))
    };
}

pub type Posted = std::result::Result<(), Refused<Buffer>>;

pub trait End: Sized {
    const HAS_ATOMICS: bool = true;

    fn connect(site: &Site, talk: &mut Talk) -> Result<Self>;
    fn pool(&self, count: usize, size: usize) -> Result<Pool>;
    /// Memory, and its descriptor.
    fn expose(&self, len: usize, access: Access) -> Result<(ExposedMemory, Vec<u8>)>;
    fn import(&mut self, descriptor: &[u8]) -> Result;
    fn post(&mut self, work: Work, buffer: Buffer) -> Result<Posted>;
    /// Waits very briefly.
    fn poll(&mut self) -> Result<Vec<Done>>;
    fn close(self) -> Result<Vec<Done>>;

    /// Whether closing must keep the buffers of unfinished sends, because a peer may be copying them.
    fn withholds_buffers(&self) -> bool {
        false
    }
}

/// The methods that read the same on every fabric.
macro_rules! common {
    ($fabric:ident) => {
        fn pool(&self, count: usize, size: usize) -> Result<Pool> {
            Ok(Pool::new(&self.domain, count, size)?)
        }

        fn expose(&self, len: usize, access: Access) -> Result<(ExposedMemory, Vec<u8>)> {
            let memory = ExposedMemory::new(&self.domain, len, access)?;
            let descriptor = self.domain.describe(&memory)?.to_bytes();
            Ok((memory, descriptor))
        }

        fn import(&mut self, descriptor: &[u8]) -> Result {
            let descriptor = $fabric::RegionDescriptor::from_bytes(descriptor)?;
            self.remote = Some(self.domain.import_region(&descriptor)?);
            Ok(())
        }

        fn poll(&mut self) -> Result<Vec<Done>> {
            Ok(done!(self.cq.wait(NAP)?))
        }

        fn close(mut self) -> Result<Vec<Done>> {
            Ok(done!(self.queue.close([&mut self.cq])?))
        }
    };
}

fn imported<R>(remote: &Option<R>) -> Result<&R> {
    Ok(remote.as_ref().ok_or("no region has been imported")?)
}

pub struct Verbs {
    queue: ibverbs::QueuePair,
    cq: ibverbs::CompletionQueue,
    remote: Option<ibverbs::RemoteRegion>,
    domain: ibverbs::ProtectionDomain,
}

impl End for Verbs {
    common!(ibverbs);

    fn connect(site: &Site, talk: &mut Talk) -> Result<Self> {
        let Device::Verbs(device, _) = &site.device else { return Err(WRONG_FABRIC.into()) };
        let domain = ibverbs::ProtectionDomain::new(&device.open()?)?;
        let cq = ibverbs::CompletionQueue::builder(domain.context(), COMPLETIONS)
            .events(true)
            .build()?;
        let queue = ibverbs::QueuePair::builder(&domain, &cq)
            .send_depth(DEPTH)
            .recv_depth(DEPTH)
            .build()?;
        let peer =
            ibverbs::QueuePairDescriptor::from_bytes(&talk.swap(&queue.descriptor().to_bytes())?)?;
        Ok(Self { queue: queue.connect(&peer)?, cq, remote: None, domain })
    }

    fn post(&mut self, work: Work, buffer: Buffer) -> Result<Posted> {
        let with = |value| ibverbs::SendOptions::new().immediate(value);
        let (queue, remote) = (&mut self.queue, imported(&self.remote));
        Ok(match work {
            Work::Receive => queue.post_recv(buffer, 0),
            Work::Send => queue.post_send(buffer, 0),
            Work::SendWith(value) => queue.post_send_with(buffer, 0, &with(value)),
            Work::Write(len) => queue.post_write(buffer, remote?.slice(..len)?, 0),
            Work::WriteWith(len, value) => {
                queue.post_write_with(buffer, remote?.slice(..len)?, 0, &with(value))
            }
            Work::Read(len) => queue.post_read(buffer, remote?.slice(..len)?, 0),
            Work::FetchAdd(addend) => queue.post_fetch_add(buffer, remote?.slice(..8)?, addend, 0),
        })
    }
}

pub struct Urma {
    queue: urma::Jetty,
    peer: urma::Target,
    cq: urma::CompletionQueue,
    remote: Option<urma::RemoteRegion>,
    domain: urma::Context,
}

impl End for Urma {
    common!(urma);

    fn connect(site: &Site, talk: &mut Talk) -> Result<Self> {
        let Device::Urma(device) = &site.device else { return Err(WRONG_FABRIC.into()) };
        let domain = device.open()?;
        let cq = urma::CompletionQueue::builder(&domain, COMPLETIONS).events(true).build()?;
        // A silent peer is given up after one second, not eight.
        let queue =
            urma::Jetty::builder(&cq).send_depth(DEPTH).recv_depth(DEPTH).err_timeout(8).build()?;
        let peer = urma::JettyDescriptor::from_bytes(&talk.swap(&queue.descriptor().to_bytes())?)?;
        Ok(Self { peer: domain.import_target(&peer)?, queue, cq, remote: None, domain })
    }

    fn post(&mut self, work: Work, buffer: Buffer) -> Result<Posted> {
        let with = |value: u32| urma::SendOptions::new().immediate(value.into());
        let (queue, peer, remote) = (&mut self.queue, &self.peer, imported(&self.remote));
        Ok(match work {
            Work::Receive => queue.post_recv(buffer, 0),
            Work::Send => queue.post_send(peer, buffer, 0),
            Work::SendWith(value) => queue.post_send_with(peer, buffer, 0, &with(value)),
            Work::Write(len) => queue.post_write(peer, buffer, remote?.slice(..len)?, 0),
            Work::WriteWith(len, value) => {
                queue.post_write_with(peer, buffer, remote?.slice(..len)?, 0, &with(value))
            }
            Work::Read(len) => queue.post_read(peer, buffer, remote?.slice(..len)?, 0),
            Work::FetchAdd(addend) => {
                queue.post_fetch_add(peer, buffer, remote?.slice(..8)?, addend, 0)
            }
        })
    }
}

pub struct Efa {
    queue: efa::Endpoint,
    peer: efa::Peer,
    cq: efa::CompletionQueue,
    remote: Option<efa::RemoteRegion>,
    domain: efa::Domain,
}

impl End for Efa {
    const HAS_ATOMICS: bool = false;

    common!(efa);

    fn withholds_buffers(&self) -> bool {
        self.domain.device().provider() == "shm"
    }

    fn connect(site: &Site, talk: &mut Talk) -> Result<Self> {
        let Device::Efa(device, _) = &site.device else { return Err(WRONG_FABRIC.into()) };
        let domain = device.open()?;
        let mut cq = efa::CompletionQueue::builder(&domain, COMPLETIONS).events(true).build()?;
        let mut queue = efa::Endpoint::builder(&cq).send_depth(DEPTH).recv_depth(DEPTH).build()?;
        let peer =
            efa::EndpointDescriptor::from_bytes(&talk.swap(&queue.descriptor().to_bytes())?)?;
        let peer = queue.add_peer(&peer)?;
        talk.swap(&[])?;
        queue.warm_up(&mut cq, &peer, Some(PATIENCE))?;
        Ok(Self { queue, peer, cq, remote: None, domain })
    }

    fn post(&mut self, work: Work, buffer: Buffer) -> Result<Posted> {
        let with = |value| efa::SendOptions::new().immediate(value);
        let (queue, peer, remote) = (&mut self.queue, &self.peer, imported(&self.remote));
        Ok(match work {
            Work::Receive => queue.post_recv(buffer, 0),
            Work::Send => queue.post_send(peer, buffer, 0),
            Work::SendWith(value) => queue.post_send_with(peer, buffer, 0, &with(value)),
            Work::Write(len) => queue.post_write(peer, buffer, remote?.slice(..len)?, 0),
            Work::WriteWith(len, value) => {
                queue.post_write_with(peer, buffer, remote?.slice(..len)?, 0, &with(value))
            }
            Work::Read(len) => queue.post_read(peer, buffer, remote?.slice(..len)?, 0),
            Work::FetchAdd(_) => return Err("this fabric has no atomics".into()),
        })
    }
}
