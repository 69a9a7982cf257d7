//! The life of one path, at its initiator: set-up, work, and an end that accounts for every request.

use std::sync::Arc;

use tokio::sync::oneshot;
use verbs_core::tokio::unblock;

use super::gate::Pass;
use super::job::Task;
use super::pump::{Halt, Stop, Work};
use super::rail::{Chunk, Link, TcpLink, replaced};
use super::remote::{reroute, retry};
use super::session::{Session, wrong_reply};
use super::wire::{Call, Ending, Reply};
use super::{Blame, Error, ErrorKind, Result, within};
use crate::{Counter, Failure};

/// One attempt to use a pair of NICs.
pub(super) struct Path {
    pub session: Arc<Session>,
    pub id: u32,
    /// The NICs' places among all of their engines'.
    pub local: usize,
    pub remote: u8,
    /// Keeps the session from ending before the path has.
    pub _pass: Pass,
}

/// How a path ended.
pub(super) struct Verdict {
    pub error: Error,
    /// Nobody is to blame if the path was merely replaced, or a request was at fault.
    pub blame: Option<Blame>,
    pub failure: Failure,
}

fn local_nic_down() -> Error {
    Error::new(ErrorKind::NoDevice, "transfer", "the local NIC is down")
}

fn ending() -> Error {
    Error::new(ErrorKind::Cancelled, "transfer", "the connection was closed")
}

impl Path {
    pub async fn run(self, mut stop: oneshot::Receiver<Stop>) {
        let (session, nic) = (&self.session, &self.session.core.fleet.nics[self.local]);
        let mut stop = Box::pin(async {
            tokio::select! {
                biased;
                stop = &mut stop => stop.unwrap_or(Stop::Unwanted),
                () = nic.outage.notified() => Stop::Outage(Blame::LocalNic, local_nic_down()),
            }
        });
        let (mut link, limit) = (None, session.core.config().handshake_timeout);
        let connected = tokio::select! {
            biased;
            stop = &mut stop => Err(stop),
            connected = within(limit, "connect", self.connect(&mut link)) => connected.map_err(Stop::Failed),
        };
        let (mut work, intake) = Work::new(session, session.place_in_fabric(self.remote));
        let halt = match (connected, &link) {
            (Ok(()), Some(link)) => {
                session.route().path_is_ready(session, self.id, intake);
                link.serve(&mut work, stop).await
            }
            (connected, _) => {
                Halt { stop: connected.err().unwrap_or(Stop::Unwanted), is_idle: true }
            }
        };
        session.route().path_is_ending(self.id);
        let closed = match link {
            Some(link) => link.shut(halt.is_idle).await,
            None => Ok(()),
        };
        let (verdict, ending) = self.judge(halt.stop).await;
        let is_sealed = ending != Ending::Open;
        let tasks =
            conclude(session, &mut work, closed.err().filter(|_| !halt.is_idle), is_sealed).await;
        let waiting = session.route().path_is_down(session, self.id, &verdict);
        retry(tasks, &verdict.error);
        reroute(work.take_queued());
        session.dispatch(waiting);
    }

    /// Sets the path up, and reads through it.
    async fn connect(&self, link: &mut Option<Box<dyn Link>>) -> Result<()> {
        let (core, session) = (&self.session.core, &self.session);
        let rail = core.fleet.nics[self.local].rail.clone();
        let dial = move || if rail.is_up() { rail.dial() } else { Err(local_nic_down()) };
        let (descriptor, connect) = unblock(dial).await?;
        let call = Call::Dial { path: self.id, nic: self.remote, descriptor };
        let Reply::Answer { descriptor, probe } = session.call(call).await? else {
            return Err(session.reject(wrong_reply()));
        };
        let link = link.insert(unblock(move || connect(&descriptor)).await?);
        let (first, rest, key) = (core.probe.slice(64..72)?, Vec::new(), Some(probe.into()));
        link.probe(Chunk { is_put: false, len: first.len, first, rest, grant: 0, offset: 0, key })
            .await
    }

    /// Has the target close its end, and weighs what both NICs say of themselves.
    async fn judge(&self, stop: Stop) -> (Verdict, Ending) {
        let (session, nic) = (&self.session, &self.session.core.fleet.nics[self.local]);
        let call = session.call(Call::Hangup { path: self.id, nic: self.remote });
        let limit = session.core.config().keepalive_timeout;
        let (is_remote_up, ending) = match within(limit, "hangup", call).await {
            Ok(Reply::HungUp { is_nic_up, ending }) => (is_nic_up, ending),
            other => {
                // Without an answer, only the end of the connection makes the target close its end.
                session.cut_off(other.err().unwrap_or_else(wrong_reply));
                (true, Ending::Open)
            }
        };
        let (error, blame) = match stop {
            Stop::Unwanted => (self::ending(), None),
            Stop::Replaced => (replaced(), None),
            Stop::Outage(blame, error) => (error, Some(blame)),
            Stop::Failed(error) => {
                let rail = nic.rail.clone();
                let blame = match (unblock(move || rail.is_up()).await, is_remote_up) {
                    (false, _) => Some(Blame::LocalNic),
                    (true, false) => Some(Blame::RemoteNic),
                    _ if ending == Ending::Replaced || is_requests_fault(&error) => None,
                    _ => Some(Blame::Path),
                };
                if blame == Some(Blame::LocalNic) {
                    nic.outage.notify_waiters();
                }
                (error, blame)
            }
        };
        let failure = match (blame, error.kind()) {
            (Some(Blame::LocalNic), _) => Failure::Queue,
            (_, ErrorKind::TimedOut) => Failure::Keepalive,
            (_, kind) => Failure::of_completion(kind),
        };
        (Verdict { error, blame, failure }, ending)
    }
}

fn is_requests_fault(error: &Error) -> bool {
    matches!(error.kind(), ErrorKind::RemoteAccess | ErrorKind::LocalAccess)
}

/// Of the requests that a closed path had begun, ends those that cannot be tried again and gives the rest.
async fn conclude(
    session: &Session,
    work: &mut Work,
    withheld: Option<Error>,
    is_sealed: bool,
) -> Vec<Task> {
    let mut tasks = Vec::new();
    for running in std::mem::take(&mut work.interrupted) {
        let Some(permit) = running.permit() else { continue };
        if running.is_doubtful && !is_sealed {
            permit.binding.loan.doubt();
        }
        let mut error = withheld.clone().or_else(|| session.breakage());
        if let (None, Some(own)) =
            (&error, running.setback.as_ref().filter(|it| is_requests_fault(it)))
        {
            // The target may have changed its keys.
            error = match permit.binding.refresh(&permit.map).await {
                Ok(has_changed) => (!has_changed).then(|| own.clone()),
                Err(error) => Some(error),
            };
            let is_access = error.as_ref().is_some_and(is_requests_fault);
            session.core.stats().add(Counter::AccessErrors, is_access.into());
        }
        match (running.release(withheld.clone()), error) {
            (Some(task), Some(error)) => task.end(Err(error)),
            (task, _) => tasks.extend(task),
        }
    }
    session.core.stats().add(Counter::TransferRetries, tasks.len() as u64);
    tasks
}

/// Carries requests over the control socket, until `stop` is dropped.
pub(super) async fn run_tcp(
    session: Arc<Session>,
    mut work: Work,
    stop: oneshot::Receiver<Stop>,
    _pass: Pass,
) {
    let link: Box<dyn Link> = Box::new(TcpLink::new(session.clone()));
    let halt =
        link.serve(&mut work, Box::pin(async { stop.await.unwrap_or(Stop::Unwanted) })).await;
    if let Stop::Failed(error) = halt.stop {
        session.cut_off(error);
    }
    let closed = link.shut(halt.is_idle).await;
    retry(conclude(&session, &mut work, closed.err(), true).await, &ending());
    reroute(work.take_queued());
}
