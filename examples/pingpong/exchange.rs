//! What the two ends do, which is the same on every fabric.

use std::time::Duration;

use rdma_examples::{Channel, Chosen, Devices, Fabric, Latencies, Result};
use verbs_core::{Buffer, ExposedMemory, Operation, Pool};

/// How long to wait before looking whether the other end has hung up.
const GLANCE: Duration = Duration::from_millis(200);

/// One end of a connection, with memory that the other end may read and write.
pub trait End: Sized {
    type Device: Send;

    fn choose(devices: &Devices, end: usize) -> Result<Chosen<Self::Device>>;

    /// Makes a pool of four buffers and exposed memory, of `size` bytes each, and connects.
    fn connect(device: Self::Device, size: usize, channel: &mut Channel) -> Result<Self>;

    fn pool(&self) -> &Pool;

    fn memory(&self) -> &ExposedMemory;

    /// Posts a receive, a send, or a write to or read of the other end's memory.
    fn post(&mut self, operation: Operation, buffer: Buffer) -> Result;

    /// The next request to succeed, unless `timeout` passes first.
    fn wait(&mut self, timeout: Duration) -> Result<Option<(Operation, Option<Buffer>)>>;
}

#[derive(Clone, Copy)]
pub struct Plan {
    pub size: usize,
    pub iterations: u64,
}

/// Differs for each seed, at nearly every byte.
fn pattern(seed: u64, size: usize) -> Vec<u8> {
    let mix = |index: u64| (seed << 32 ^ index).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 56;
    (0..size as u64).map(|index| mix(index) as u8).collect()
}

fn check(what: &str, got: &[u8], expected: &[u8]) -> Result {
    if got == expected { Ok(()) } else { Err(format!("{what} has the wrong bytes").into()) }
}

struct Session<E> {
    end: E,
    channel: Channel,
    /// A message that came while another request was awaited.
    early: Option<Buffer>,
}

impl<E: End> Session<E> {
    fn start(plan: Plan, fabric: Fabric, device: E::Device, mut channel: Channel) -> Result<Self> {
        let ours = format!("--fabric {fabric} --size {} --iters {}", plan.size, plan.iterations);
        let theirs = channel.swap(ours.as_bytes())?;
        if theirs != ours.as_bytes() {
            return Err(
                format!("this end has {ours}, and the other {}", theirs.escape_ascii()).into()
            );
        }
        let mut end = E::connect(device, plan.size, &mut channel)?;
        end.post(Operation::Receive, end.pool().take()?)?;
        channel.meet()?;
        Ok(Self { end, channel, early: None })
    }

    fn finish(&mut self, wanted: Operation) -> Result<Buffer> {
        if let Some(buffer) = self.early.take_if(|_| wanted == Operation::Receive) {
            return Ok(buffer);
        }
        let mut has_ended = false;
        loop {
            match self.end.wait(GLANCE)? {
                Some((operation, Some(buffer))) if operation == wanted => return Ok(buffer),
                Some((_, buffer)) => self.early = buffer,
                None if has_ended => {
                    return Err(format!("the other end stopped before a {wanted:?}").into());
                }
                None => has_ended = self.channel.has_news()?,
            }
        }
    }

    fn run(&mut self, operation: Operation, buffer: Buffer) -> Result<Buffer> {
        self.end.post(operation, buffer)?;
        self.finish(operation)
    }

    /// Takes a message, and posts the receive for the next.
    fn receive(&mut self) -> Result<Buffer> {
        let message = self.finish(Operation::Receive)?;
        self.end.post(Operation::Receive, self.end.pool().take()?)?;
        Ok(message)
    }

    fn round_trip(&mut self, request: Buffer) -> Result<Buffer> {
        self.run(Operation::Send, request)?;
        self.receive()
    }

    /// Waits for the other end, so that neither closes under its last request.
    fn part(mut self) -> Result<Channel> {
        self.channel.meet()?;
        Ok(self.channel)
    }
}

impl Plan {
    pub fn serve<E: End>(
        self,
        fabric: Fabric,
        device: E::Device,
        channel: Channel,
    ) -> Result<Channel> {
        let mut session = Session::<E>::start(self, fabric, device, channel)?;
        let mut written = vec![0; self.size];
        for round in 0..self.iterations {
            let message = session.receive()?;
            check("a message", &message, &pattern(3 * round, self.size))?;
            session.run(Operation::Send, message)?;

            // The client has written, and will read once it is answered.
            let notice = session.receive()?;
            session.end.memory().read_at(0, &mut written)?;
            check("a write", &written, &pattern(3 * round + 1, self.size))?;
            session.end.memory().write_at(0, &pattern(3 * round + 2, self.size))?;
            session.run(Operation::Send, notice)?;
        }
        // Some providers serve the last read only while this end polls.
        let goodbye = session.receive()?;
        session.run(Operation::Send, goodbye)?;
        session.part()
    }

    pub fn call<E: End>(
        self,
        fabric: Fabric,
        device: E::Device,
        channel: Channel,
    ) -> Result<Channel> {
        let mut session = Session::<E>::start(self, fabric, device, channel)?;
        let pool = session.end.pool().clone();
        let [mut sends, mut writes, mut reads] = [(); 3].map(|()| Latencies::default());
        for round in 0..self.iterations {
            let message = pattern(3 * round, self.size);
            let request = pool.take_copy(&message)?;
            check("an echo", &sends.time(|| session.round_trip(request))?, &message)?;

            let source = pool.take_copy(&pattern(3 * round + 1, self.size))?;
            writes.time(|| session.run(Operation::Write, source))?;
            session.round_trip(pool.take_copy(b"!")?)?;

            let sink = pool.take()?;
            let read = reads.time(|| session.run(Operation::Read, sink))?;
            check("a read", &read, &pattern(3 * round + 2, self.size))?;
        }
        session.round_trip(pool.take_copy(b"!")?)?;
        let channel = session.part()?;
        println!(
            "  send and reply  {sends}\n  write           {writes}\n  read            {reads}"
        );
        println!("  every byte was right");
        Ok(channel)
    }
}
