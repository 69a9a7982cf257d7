//! One connection, and the spinning that every test is made of.

use std::time::{Duration, Instant};

use rdma_examples::{Channel, Result};
use verbs_core::{Operation, Payload};

use crate::end::{End, Memory, Request};
use crate::plan::Case;

/// How many empty polls pass between looks at the clock and the side channel.
const SPINS: u32 = 1 << 12;
/// How long to go on waiting once the other end has finished or hung up.
const GRACE: Duration = Duration::from_secs(10);

pub struct Session<'a, E> {
    end: E,
    pub memory: Memory,
    channel: &'a mut Channel,
    pub case: Case,
    pub is_client: bool,
    /// For sends, writes and reads, less those in flight.
    spares: Vec<Payload>,
    /// Receives that have completed, and are not posted again yet.
    pub arrived: Vec<Payload>,
}

impl<'a, E: End> Session<'a, E> {
    pub fn start(
        device: &E::Device,
        case: Case,
        is_client: bool,
        channel: &'a mut Channel,
    ) -> Result<Self> {
        let (end, memory) = E::connect(device, &case, channel)?;
        let payloads = |count| (0..count).map(|_| memory.payload()).collect::<Result<Vec<_>>>();
        let receives = if case.test.operation == Operation::Send { case.recv_depth() } else { 0 };
        let (spares, arrived) = (payloads(case.depth)?, payloads(receives)?);
        let mut session = Self { end, memory, channel, case, is_client, spares, arrived };
        session.meet()?;
        Ok(session)
    }

    /// The longest message that both ends allow, if the case needs more.
    pub fn exceeded_limit(&mut self) -> Result<Option<u64>> {
        let ours = self.end.max_send_size() as u64;
        let theirs = self.channel.swap(&ours.to_be_bytes())?;
        let longest = ours.min(u64::from_be_bytes(theirs[..].try_into()?));
        let is_send = self.case.test.operation == Operation::Send;
        Ok((is_send && self.case.size as u64 > longest).then_some(longest))
    }

    #[inline(always)]
    fn poll(end: &mut E, spares: &mut Vec<Payload>, arrived: &mut Vec<Payload>) -> Result<usize> {
        end.poll(|operation, payload| match operation {
            Operation::Receive => arrived.push(payload),
            _ => spares.push(payload),
        })
    }

    /// Polls until `is_done` says so.
    #[inline(always)]
    pub fn spin(&mut self, mut is_done: impl FnMut(&mut Self) -> Result<bool>) -> Result {
        let (mut idle, mut abandoned) = (0u32, None);
        while !is_done(self)? {
            if Self::poll(&mut self.end, &mut self.spares, &mut self.arrived)? > 0 {
                (idle, abandoned) = (0, None);
            }
            idle += 1;
            if idle == SPINS {
                idle = 0;
                self.look_up(&mut abandoned)?;
            }
        }
        Ok(())
    }

    #[cold]
    fn look_up(&self, abandoned: &mut Option<Instant>) -> Result {
        if self.channel.has_news()? && abandoned.get_or_insert_with(Instant::now).elapsed() > GRACE
        {
            return Err("the other end has stopped".into());
        }
        // The other end may be waiting for this core.
        std::thread::yield_now();
        Ok(())
    }

    /// Waits for a request to complete if all are in flight, and gives its payload.
    #[inline(always)]
    pub fn spare(&mut self) -> Result<Payload> {
        self.spin(|session| Ok(!session.spares.is_empty()))?;
        Ok(self.spares.pop().unwrap_or_default())
    }

    #[inline(always)]
    pub fn post(&mut self, request: Request, payload: Payload) -> Result {
        match self.end.post(request, payload)? {
            None => Ok(()),
            Some(payload) => self.post_later(request, payload),
        }
    }

    #[cold]
    fn post_later(&mut self, request: Request, payload: Payload) -> Result {
        let mut waiting = Some(payload);
        self.spin(|session| {
            waiting = session.end.post(request, waiting.take().unwrap_or_default())?;
            Ok(waiting.is_none())
        })
    }

    #[inline(always)]
    pub fn post_receive(&mut self, sink: Payload) -> Result {
        self.post(Request { operation: Operation::Receive, signalled: true }, sink)
    }

    /// Posts the receives that have completed, and says how many there were.
    #[inline(always)]
    pub fn repost(&mut self) -> Result<u64> {
        let mut count = 0;
        while let Some(sink) = self.arrived.pop() {
            self.post_receive(sink)?;
            count += 1;
        }
        Ok(count)
    }

    /// Waits for every send, write and read.
    #[inline(always)]
    pub fn settle(&mut self) -> Result {
        self.spin(|session| Ok(session.spares.len() == session.case.depth as usize))
    }

    /// Waits for the other end, and serves it meanwhile.
    pub fn meet(&mut self) -> Result {
        let Self { end, spares, arrived, channel, .. } = self;
        channel.meet_while(|| match E::MUST_POLL {
            true => (0..SPINS).try_for_each(|_| Self::poll(end, spares, arrived).map(drop)),
            false => {
                std::thread::sleep(Duration::from_millis(1));
                Ok(())
            }
        })
    }

    /// Waits for the other end, which needs nothing of this one meanwhile, and so starts both at once.
    pub fn line_up(&mut self) -> Result {
        self.meet()?;
        self.channel.meet()
    }
}
