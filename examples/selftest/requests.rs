//! Scenarios of single requests. Both ends run each function; the client acts, and the server is
//! acted on.
//!
//! What the crates promise is checked. What devices may do differently is only described.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use rdma_examples::Result;
use verbs_core::{Access, Buffer, ErrorKind, ExposedMemory, Operation, Pool};

use crate::ends::{DEPTH, Done, End, Work};
use crate::site::Site;
use crate::talk::Talk;
use crate::{Script, sabotage};

/// How long something that must happen may take.
pub const PATIENCE: Duration = Duration::from_secs(30);
/// How long a device is watched for something that it may never do.
const WATCH: Duration = Duration::from_secs(4);
/// How long one end's completion may lag behind the other's.
const LAG: Duration = Duration::from_millis(300);
/// The longest send on every fabric.
const MESSAGE: usize = 4096;
const BULK: usize = 1 << 20;
const BUFFERS: usize = 4 * DEPTH as usize;
/// Bonded URMA carries only 20 bits.
const IMMEDIATE: u32 = 0xa_bcde;

pub fn all<E: End>() -> Vec<(&'static str, Script)> {
    macro_rules! list {
        ($($name:literal => $script:ident,)*) => {
            vec![$(($name, (|site, talk| Session::<E>::run(site, talk, $script)) as Script)),*]
        };
    }
    let mut all = list! {
        "sends of 0 to 4096 bytes" => sends,
        "a full window of sends" => window,
        "a send with an immediate" => send_with_immediate,
        "a write and a read of 1 MiB" => write_and_read,
        "a write with an immediate" => write_with_immediate,
        "a send before its receive" => early_send,
        "a receive that is too short" => short_receive,
        "a write to revoked memory" => revoked_write,
        "a full receive queue" => full_queue,
        "a send to a closed peer" => closed_peer,
        "an injected send failure" => injected_failure,
    };
    all.extend(list! { "fetch-and-add" => fetch_add, }.into_iter().filter(|_| E::HAS_ATOMICS));
    all
}

/// Its period is prime, so that a shifted or repeated piece shows.
pub fn pattern(len: usize) -> Vec<u8> {
    let byte = |at: usize| ((at + len).wrapping_mul(2_654_435_761) >> 13) as u8;
    let mut bytes = Vec::from_iter((0..len.min(8191)).map(byte)).repeat(len.div_ceil(8191));
    bytes.truncate(len);
    bytes
}

pub fn ensure(holds: bool, broken: &str) -> Result {
    if holds { Ok(()) } else { Err(broken.into()) }
}

fn contents(memory: &ExposedMemory) -> Result<Vec<u8>> {
    let mut bytes = vec![0; memory.len()];
    memory.read_at(0, &mut bytes)?;
    Ok(bytes)
}

fn describe(done: Option<Done>) -> String {
    match done.map(|done| done.outcome) {
        Some(Ok(())) => "success".into(),
        Some(Err(kind)) => format!("{kind:?}"),
        None => "no completion".into(),
    }
}

struct Session<'a, 'b, E> {
    /// `None` once it is closed.
    end: Option<E>,
    pool: Pool,
    seen: VecDeque<Done>,
    talk: &'a mut Talk<'b>,
}

impl<'a, 'b, E: End> Session<'a, 'b, E> {
    fn run(
        site: &Site,
        talk: &'a mut Talk<'b>,
        script: fn(&mut Self) -> Result<String>,
    ) -> Result<String> {
        let end = E::connect(site, talk)?;
        let withholds = end.withholds_buffers();
        let mut session =
            Self { pool: end.pool(BUFFERS, MESSAGE)?, end: Some(end), seen: VecDeque::new(), talk };
        session.meet()?;
        let seen = script(&mut session)?;
        session.meet()?;
        session.close()?;
        session.seen.clear();
        ensure(
            withholds || session.pool.available() == BUFFERS,
            "closing the queue did not give every buffer back",
        )?;
        Ok(seen)
    }

    fn is_server(&self) -> bool {
        self.talk.is_server
    }

    fn end(&mut self) -> Result<&mut E> {
        Ok(self.end.as_mut().ok_or("the queue is closed")?)
    }

    fn close(&mut self) -> Result {
        self.seen.extend(self.end.take().map(E::close).transpose()?.unwrap_or_default());
        Ok(())
    }

    fn poll(&mut self) -> Result {
        let done = self.end()?.poll()?;
        self.seen.extend(done);
        Ok(())
    }

    /// Polls while it waits, because on libfabric the other end's requests need that.
    fn swap(&mut self, ours: &[u8]) -> Result<Vec<u8>> {
        self.talk.tell(ours)?;
        let start = Instant::now();
        while self.end.is_some() && !self.talk.has_news()? && start.elapsed() < 2 * PATIENCE {
            self.poll()?;
        }
        self.talk.hear()
    }

    fn meet(&mut self) -> Result {
        self.swap(&[]).map(drop)
    }

    /// Posts through back-pressure, and gives the refusal if there is one in the end.
    fn try_post(
        &mut self,
        work: Work,
        mut buffer: Buffer,
        limit: Duration,
    ) -> Result<verbs_core::Result<()>> {
        let start = Instant::now();
        loop {
            buffer = match self.end()?.post(work, buffer)?.map_err(|refused| refused.into_parts()) {
                Err((error, Some(buffer)))
                    if error.kind() == ErrorKind::QueueFull && start.elapsed() < limit =>
                {
                    buffer
                }
                posted => return Ok(posted.map_err(|(error, _)| error)),
            };
            self.poll()?;
        }
    }

    fn post(&mut self, work: Work, bytes: &[u8]) -> Result {
        Ok(self.try_post(work, self.pool.take_copy(bytes)?, PATIENCE)??)
    }

    fn next(&mut self, limit: Duration) -> Result<Option<Done>> {
        let start = Instant::now();
        while self.seen.is_empty() && start.elapsed() < limit {
            self.poll()?;
        }
        Ok(self.seen.pop_front())
    }

    fn success(&mut self) -> Result<Done> {
        let done = self.next(PATIENCE)?.ok_or("a request never completed")?;
        done.outcome.map_err(|kind| format!("a {:?} failed with {kind:?}", done.operation))?;
        Ok(done)
    }

    fn bytes(&mut self) -> Result<Vec<u8>> {
        Ok(self.success()?.buffer.ok_or("a completion lacks its buffer")?.to_vec())
    }

    /// Posts a request that may fail in any way, and says what became of it.
    fn attempt(&mut self, work: Work, len: usize) -> Result<String> {
        Ok(match self.try_post(work, self.pool.take_copy(&pattern(len))?, WATCH)? {
            Ok(()) => describe(self.next(WATCH)?),
            Err(error) => format!("refused with {:?}", error.kind()),
        })
    }

    /// The server posts this many receives, and then the client goes on.
    fn offer(&mut self, count: usize) -> Result {
        if self.is_server() {
            (0..count).try_for_each(|_| self.post(Work::Receive, &[]))?;
        }
        self.meet()
    }

    /// The server exposes memory and gets it, and the client imports it.
    fn share(&mut self, len: usize, access: Access) -> Result<Option<ExposedMemory>> {
        if self.is_server() {
            let (memory, descriptor) = self.end()?.expose(len, access)?;
            return self.swap(&descriptor).map(|_| Some(memory));
        }
        let descriptor = self.swap(&[])?;
        self.end()?.import(&descriptor).map(|()| None)
    }
}

fn sends<E: End>(s: &mut Session<E>) -> Result<String> {
    for len in [0, 1, 64, 1025, MESSAGE] {
        s.offer(1)?;
        if !s.is_server() {
            s.post(Work::Send, &pattern(len))?;
        }
        ensure(s.bytes()? == pattern(len), "a message has changed")?;
    }
    Ok(String::new())
}

fn window<E: End>(s: &mut Session<E>) -> Result<String> {
    let sent: Vec<_> = (0..DEPTH as u8).map(|index| vec![index; 1000]).collect();
    s.offer(sent.len())?;
    if !s.is_server() {
        sent.iter().try_for_each(|message| s.post(Work::Send, message))?;
    }
    let mut seen = sent.iter().map(|_| s.bytes()).collect::<Result<Vec<_>>>()?;
    let order = if seen.is_sorted() { "in order" } else { "out of order" };
    seen.sort();
    ensure(seen == sent, "a message was lost, repeated or changed")?;
    Ok(order.into())
}

fn send_with_immediate<E: End>(s: &mut Session<E>) -> Result<String> {
    notify(s, Work::SendWith(IMMEDIATE))
}

fn write_and_read<E: End>(s: &mut Session<E>) -> Result<String> {
    let memory = s.share(BULK, Access::REMOTE_READ_WRITE)?;
    if memory.is_none() {
        let pool = s.end()?.pool(2, BULK)?;
        for (work, buffer) in
            [(Work::Write(BULK), pool.take_copy(&pattern(BULK))?), (Work::Read(BULK), pool.take()?)]
        {
            s.try_post(work, buffer, PATIENCE)??;
            ensure(s.bytes()? == pattern(BULK), "what was read is not what was written")?;
        }
    }
    s.meet()?;
    let written = memory.as_ref().map(contents).transpose()?;
    ensure(written.is_none_or(|bytes| bytes == pattern(BULK)), "the write did not land intact")?;
    Ok(String::new())
}

/// The client posts `work`, and the server says what it was told.
fn notify<E: End>(s: &mut Session<E>, work: Work) -> Result<String> {
    s.offer(1)?;
    let sent = if s.is_server() { None } else { Some(s.attempt(work, 64)?) };
    s.meet()?;
    if let Some(sent) = sent {
        return Ok(sent);
    }
    let Some(done) = s.next(WATCH)? else { return Ok(describe(None)) };
    ensure(
        done.outcome.is_err() || done.immediate == Some(IMMEDIATE.into()),
        "the immediate has changed",
    )?;
    let operation = done.operation;
    Ok(format!("{operation:?} {}", describe(Some(done))))
}

fn write_with_immediate<E: End>(s: &mut Session<E>) -> Result<String> {
    let memory = s.share(64, Access::REMOTE_READ_WRITE)?;
    let seen = notify(s, Work::WriteWith(64, IMMEDIATE))?;
    if let Some(memory) = memory.filter(|_| seen.ends_with("success")) {
        ensure(contents(&memory)? == pattern(64), "the immediate came before the data")?;
    }
    Ok(seen)
}

fn fetch_add<E: End>(s: &mut Session<E>) -> Result<String> {
    let _memory = s.share(8, Access::REMOTE_READ_WRITE | Access::REMOTE_ATOMIC)?;
    let mut seen = Vec::new();
    let addends: &[u64] = if s.is_server() { &[] } else { &[40, 2, 0] };
    for &addend in addends {
        match s.try_post(Work::FetchAdd(addend), s.pool.take()?, PATIENCE)? {
            Err(error) if error.kind() == ErrorKind::Unsupported => {
                seen = vec!["unsupported".into()]
            }
            posted => {
                posted?;
                let word = s.bytes()?.try_into().map_err(|_| "the result is not 8 bytes")?;
                seen.push(u64::from_ne_bytes(word).to_string());
            }
        }
    }
    s.meet()?;
    Ok(seen.join(", "))
}

fn early_send<E: End>(s: &mut Session<E>) -> Result<String> {
    if !s.is_server() {
        s.post(Work::Send, &pattern(64))?;
        s.meet()?;
        let seen = describe(s.next(WATCH)?);
        return s.meet().map(|()| seen);
    }
    s.meet()?;
    ensure(s.next(LAG)?.is_none(), "a completion came with no request")?;
    s.post(Work::Receive, &[])?;
    s.meet()?;
    Ok(describe(s.next(WATCH)?))
}

fn short_receive<E: End>(s: &mut Session<E>) -> Result<String> {
    if !s.is_server() {
        s.meet()?;
        let seen = s.attempt(Work::Send, 200)?;
        return s.meet().map(|()| seen);
    }
    let small = s.end()?.pool(1, 64)?;
    s.try_post(Work::Receive, small.take()?, PATIENCE)??;
    s.meet()?;
    s.meet()?;
    Ok(describe(s.next(WATCH)?))
}

fn revoked_write<E: End>(s: &mut Session<E>) -> Result<String> {
    let Some(memory) = s.share(64, Access::REMOTE_READ_WRITE)? else {
        s.meet()?;
        let seen = s.attempt(Work::Write(64), 64)?;
        return s.meet().map(|()| seen);
    };
    let revoked = memory.revoke();
    s.meet()?;
    s.meet()?;
    drop(s.next(LAG)?);
    let pages = match revoked {
        Ok(pages) => pages,
        Err(pending) => {
            s.close()?;
            return Ok(pending.retry().map(|_| "revoked after closing".to_owned())?);
        }
    };
    ensure(pages.iter().all(|&byte| byte == 0), "a write landed in revoked memory")?;
    Ok("revoked at once".into())
}

fn full_queue<E: End>(s: &mut Session<E>) -> Result<String> {
    let mut posted = 0;
    let refused = loop {
        let buffer = s.pool.take()?;
        match s.end()?.post(Work::Receive, buffer)? {
            Ok(()) => posted += 1,
            Err(refused) => break refused,
        }
    };
    ensure(refused.kind() == ErrorKind::QueueFull, &format!("a full queue gave {refused}"))?;
    ensure(refused.into_inner().is_some(), "a full queue kept the buffer")?;
    s.meet()?;
    s.close()?;
    let is_cancelled = |done: &&Done| {
        done.operation == Operation::Receive && done.outcome == Err(ErrorKind::Cancelled)
    };
    ensure(
        s.seen.iter().filter(is_cancelled).count() == posted,
        "closing did not cancel each receive once",
    )?;
    Ok(format!("took {posted}"))
}

fn closed_peer<E: End>(s: &mut Session<E>) -> Result<String> {
    if s.is_server() {
        s.close()?;
        return s.meet().map(|()| String::new());
    }
    s.meet()?;
    // A provider that has a connection needs a moment to see it end.
    drop(s.next(LAG)?);
    s.attempt(Work::Send, 64)
}

fn injected_failure<E: End>(s: &mut Session<E>) -> Result<String> {
    s.offer(2)?;
    if s.is_server() {
        let expected = usize::from(s.swap(&[])? == b"success");
        let mut arrived = 0;
        while let Some(done) = s.next(if arrived < expected { WATCH } else { LAG })? {
            ensure(
                done.buffer.is_none_or(|it| it.len() != 100),
                "the send that failed has arrived",
            )?;
            arrived += usize::from(done.outcome.is_ok());
        }
        return Ok(format!("{arrived} arrived"));
    }
    sabotage::fail_send(1);
    let first = s.attempt(Work::Send, 100)?;
    ensure(first != "success", "the failure was not reported")?;
    let second = s.attempt(Work::Send, 200)?;
    s.swap(second.as_bytes()).map(|_| format!("{first}, then {second}"))
}
