//! The dialling end's part.

use std::io;
use std::net::SocketAddr;

use tokio::io::AsyncReadExt;
use tokio::net::TcpStream;
use tokio::time::{Instant, timeout_at};

use super::{
    Agreement, OUT_OF_TURN, fall_back, greet, rdma_required, receive, receive_greeting, send,
    setup_failed, step, too_slow, usable,
};
use crate::stream::connection::Attachment;
use crate::stream::hub::Hubs;
use crate::stream::wire::{Greeting, MAGIC, Message, Versions, Violation};
use crate::transport::now;
use crate::{Counter, Fabric, Fallback, FallbackReason, Ticket, Transport, Verdict};

/// What this end has to offer a peer.
pub struct Offer(Result<(Ticket, Vec<Fabric>), Fallback>);

/// A handshake that did not end in an agreement. The socket is spent.
pub struct Failed {
    pub error: io::Error,
    /// Why to dial again and speak plain TCP, if that is allowed and may help.
    pub retry: Option<Fallback>,
}

impl Offer {
    pub async fn new(peer: SocketAddr, transport: &Transport) -> io::Result<Self> {
        let ticket = match transport.policy().dial(peer, now()) {
            Ok(ticket) => ticket,
            Err(reason) => return Ok(Self(Err(reason.into()))),
        };
        match usable(transport, &transport.config().fabrics).await {
            Err(fallback) if !ticket.may_fall_back() => Err(rdma_required(&fallback)),
            fabrics => Ok(Self(fabrics.map(|fabrics| (ticket, fabrics)))),
        }
    }

    /// Why no handshake is needed. A peer that is cooling down is known to speak it, so it is told.
    pub fn is_pointless(&self) -> Option<&Fallback> {
        self.0.as_ref().err().filter(|fallback| fallback.reason != FallbackReason::CoolingDown)
    }

    fn allows_tcp(&self) -> bool {
        self.0.as_ref().map_or(true, |(ticket, _)| ticket.may_fall_back())
    }

    fn greeting(&self) -> Greeting {
        Greeting {
            versions: Versions::OURS,
            allows_tcp: self.allows_tcp(),
            fabrics: self.0.as_ref().map(|(_, fabrics)| fabrics.clone()).unwrap_or_default(),
            fallback: self.0.as_ref().err().cloned(),
        }
    }

    pub async fn make(
        self,
        socket: &mut TcpStream,
        transport: &Transport,
    ) -> Result<Agreement, Failed> {
        let limit = transport.config().handshake_timeout;
        let (deadline, allows_tcp) = (Instant::now() + limit, self.allows_tcp());
        let failed = |reason: Option<_>, error: io::Error| {
            let retry = reason.filter(|_| allows_tcp).map(|reason| Fallback::new(reason, &error));
            Failed { error, retry }
        };
        let answered = timeout_at(deadline, open(socket, self.greeting())).await;
        (answered.unwrap_or_else(|_| Err(too_slow(limit))))
            .map_err(|error| failed(Some(FallbackReason::PlainPeer), error))?;
        let agreed = timeout_at(deadline, self.negotiate(socket, transport)).await;
        agreed.unwrap_or_else(|_| Err(too_slow(limit))).map_err(|error| {
            use io::ErrorKind::{ConnectionRefused, InvalidData};
            let is_final = matches!(error.kind(), ConnectionRefused | InvalidData);
            failed((!is_final).then_some(FallbackReason::SetupFailed), error)
        })
    }

    async fn negotiate(
        self,
        socket: &mut TcpStream,
        transport: &Transport,
    ) -> io::Result<Agreement> {
        let answer = receive_greeting(socket).await?;
        let allows_tcp = self.allows_tcp() && answer.allows_tcp;
        let offered = self.0.as_ref().map_or(&[][..], |(_, fabrics)| fabrics);
        let is_understood = Versions::OURS.highest_common(answer.versions).is_some();
        if !answer.fabrics.iter().all(|fabric| is_understood && offered.contains(fabric)) {
            return Err(Violation("a fabric or a version that was not offered").into());
        }
        let ticket = match self.0 {
            Ok((ticket, _)) => ticket,
            Err(fallback) => return fall_back(allows_tcp, fallback),
        };
        let mut fallback = answer.fallback.unwrap_or(FallbackReason::NoCommonFabric.into());
        let mut has_dead_path = false;
        for &fabric in &answer.fabrics {
            let mut attachment = match propose(fabric, socket, transport).await? {
                Ok(attachment) => attachment,
                Err(reason) => {
                    fallback = reason;
                    continue;
                }
            };
            if let Err(cause) = step(fabric, transport, attachment.check_path()).await {
                (fallback, has_dead_path) = (setup_failed(transport, cause), true);
                continue;
            }
            send(socket, Message::Ready).await?;
            return Ok(Agreement::Rdma(fabric, attachment, ticket));
        }
        if !answer.fabrics.is_empty() {
            send(socket, Message::Decline(fallback.clone())).await?;
        }
        // Finding that out is slow, so the next connections are spared it.
        if has_dead_path && transport.policy().report(&ticket, now()) == Verdict::Cooled {
            transport.stats().count(Counter::Cooldowns);
        }
        fall_back(allows_tcp, fallback)
    }
}

/// Greets the server, and finds out whether it speaks the handshake at all.
async fn open(socket: &mut TcpStream, greeting: Greeting) -> io::Result<()> {
    greet(socket, greeting).await?;
    for expected in MAGIC {
        if socket.read_u8().await? != expected {
            return Err(Violation("something other than a handshake").into());
        }
    }
    Ok(())
}

/// Connects a queue of `fabric` to one of the server's.
async fn propose(
    fabric: Fabric,
    socket: &mut TcpStream,
    transport: &Transport,
) -> io::Result<Result<Attachment, Fallback>> {
    let prepare = async {
        let mut attachment = Hubs::attach(fabric, transport).await?;
        attachment.prepare(fabric).await.map(|ours| (attachment, ours))
    };
    let (mut attachment, ours) = match step(fabric, transport, prepare).await {
        Ok(prepared) => prepared,
        Err(cause) => return Ok(Err(setup_failed(transport, cause))),
    };
    send(socket, Message::Endpoint(ours)).await?;
    let theirs = match receive(socket).await? {
        Message::Endpoint(theirs) if theirs.fabric == fabric => theirs,
        Message::Decline(fallback) => return Ok(Err(fallback)),
        _ => return Err(OUT_OF_TURN.into()),
    };
    let connected = step(fabric, transport, attachment.connect(theirs, true)).await;
    Ok(connected.map(|()| attachment).map_err(|cause| setup_failed(transport, cause)))
}
