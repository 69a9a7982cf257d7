//! The six tests.

use std::time::{Duration, Instant};

use rdma_examples::Result;
use verbs_core::{Operation, Payload};

use crate::end::{End, Request};
use crate::session::Session;

pub enum Outcome {
    /// Of each read, or half of each round trip of sends or writes, as in perftest.
    Latencies(Vec<Duration>),
    /// Of all requests.
    Elapsed(Duration),
}

impl<E: End> Session<'_, E> {
    /// Runs the case after a tenth as many untimed requests. Only the client's outcome means anything.
    pub fn measure(&mut self) -> Result<Outcome> {
        self.run(self.case.iterations.div_ceil(10))?;
        self.run(self.case.iterations)
    }

    fn run(&mut self, count: u64) -> Result<Outcome> {
        self.repost()?;
        self.memory.exposed.write_at(self.case.size - 1, &[0])?;
        self.line_up()?;
        let start = Instant::now();
        let test = self.case.test;
        let latencies = match (test.operation, test.is_latency, self.is_client) {
            (Operation::Send, true, _) => self.ping_pong(count, Self::send, Self::await_message)?,
            (Operation::Write, true, _) => self.ping_pong(count, Self::write, Self::await_write)?,
            (Operation::Read, true, true) => self.read_one_by_one(count)?,
            (Operation::Send, false, true) => self.send_stream(count).map(|()| Vec::new())?,
            (Operation::Send, false, false) => self.receive_stream(count).map(|()| Vec::new())?,
            (_, false, true) => self.stream(count, |_, _| Ok(())).map(|()| Vec::new())?,
            (_, _, _) => Vec::new(),
        };
        self.settle()?;
        let elapsed = start.elapsed();
        self.meet()?;
        Ok(if test.is_latency { Outcome::Latencies(latencies) } else { Outcome::Elapsed(elapsed) })
    }

    fn ping_pong(
        &mut self,
        count: u64,
        ping: impl Fn(&mut Self, u64) -> Result,
        await_pong: impl Fn(&mut Self, u64) -> Result,
    ) -> Result<Vec<Duration>> {
        if !self.is_client {
            let mut answer = |round| await_pong(self, round).and_then(|()| ping(self, round));
            return (0..count).try_for_each(&mut answer).map(|()| Vec::new());
        }
        let times = laps(count, |round| ping(self, round).and_then(|()| await_pong(self, round)))?;
        Ok(times.into_iter().map(|round_trip| round_trip / 2).collect())
    }

    /// The receive that was used is posted again while the message travels.
    fn send(&mut self, _round: u64) -> Result {
        let source = self.spare()?;
        self.post(Request { operation: Operation::Send, signalled: true }, source)?;
        // Nothing has been polled since the post, so the answer is not among these.
        self.arrived.pop().into_iter().try_for_each(|sink| self.post_receive(sink))
    }

    fn await_message(&mut self, _round: u64) -> Result {
        self.spin(|session| Ok(!session.arrived.is_empty()))
    }

    /// The other end watches the last byte.
    fn write(&mut self, round: u64) -> Result {
        let (mut source, last) = (self.spare()?, self.case.size - 1);
        match &mut source {
            Payload::Buffer(buffer) => buffer[last] = mark(round),
            _ => self.memory.local.write_at(last, &[mark(round)])?,
        }
        self.post(Request { operation: Operation::Write, signalled: true }, source)
    }

    fn await_write(&mut self, round: u64) -> Result {
        self.spin(|session| {
            let mut last = [0];
            session.memory.exposed.read_at(session.case.size - 1, &mut last)?;
            Ok(last == [mark(round)])
        })
    }

    fn read_one_by_one(&mut self, count: u64) -> Result<Vec<Duration>> {
        laps(count, |_| {
            let sink = self.spare()?;
            self.post(Request { operation: Operation::Read, signalled: true }, sink)?;
            self.settle()
        })
    }

    /// Keeps the queue full. `before` is told how many requests have been posted.
    fn stream(&mut self, count: u64, mut before: impl FnMut(&mut Self, u64) -> Result) -> Result {
        let (operation, cq_mod) = (self.case.test.operation, self.case.cq_mod);
        let mut unsignalled = 0;
        for posted in 0..count {
            before(self, posted)?;
            let signalled = unsignalled + 1 == cq_mod || posted + 1 == count;
            unsignalled = if signalled { 0 } else { unsignalled + 1 };
            let payload = self.spare()?;
            self.post(Request { operation, signalled }, payload)?;
        }
        Ok(())
    }

    /// Not every fabric retries for ever when no receive is posted. So the receiver says when it has
    /// had `depth` more messages, or the last, and the sender stays within the posted receives.
    fn send_stream(&mut self, count: u64) -> Result {
        let (depth, window) = (u64::from(self.case.depth), u64::from(self.case.recv_depth()));
        let mut confirmed = 0;
        let mut await_confirmed = |session: &mut Self, least: u64| {
            session.spin(|session| {
                confirmed += depth * session.repost()?;
                Ok(confirmed >= least)
            })
        };
        self.stream(count, |session, posted| {
            await_confirmed(session, (posted + 1).saturating_sub(window))
        })?;
        await_confirmed(self, count)
    }

    fn receive_stream(&mut self, count: u64) -> Result {
        let (depth, mut received) = (u64::from(self.case.depth), 0);
        for step in 1..=count.div_ceil(depth) {
            self.spin(|session| {
                received += session.repost()?;
                Ok(received >= count.min(step * depth))
            })?;
            // An empty message, in place of a spare.
            drop(self.spare()?);
            self.post(Request { operation: Operation::Send, signalled: true }, Payload::None)?;
        }
        Ok(())
    }
}

/// Never zero, and never the same twice in a row.
fn mark(round: u64) -> u8 {
    (round % 255) as u8 + 1
}

/// Times each run of `lap`, with one look at the clock for each.
fn laps(count: u64, mut lap: impl FnMut(u64) -> Result) -> Result<Vec<Duration>> {
    let mut times = vec![Duration::MAX; count as usize];
    let mut start = Instant::now();
    for (round, time) in (0..).zip(&mut times) {
        lap(round)?;
        let end = Instant::now();
        (*time, start) = (end - start, end);
    }
    Ok(times)
}
