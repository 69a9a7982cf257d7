//! The fallback: chunks are calls on the control socket, which the target's CPU carries out.

use std::sync::Arc;

use super::{Chunk, Flight, Post, Setback};
use crate::Fabric;
use crate::fields::Violation;
use crate::transfer::gate::Gate;
use crate::transfer::session::Session;
use crate::transfer::wire::{Call, MAX_DATA_LEN, Reply, violated};
use crate::transfer::{Error, Result, shut_down};

pub(in crate::transfer) struct TcpLink {
    session: Arc<Session>,
    /// Lets in copies into local memory, which a hook may go on with after its future has gone.
    copies: Arc<Gate>,
}

impl TcpLink {
    pub fn new(session: Arc<Session>) -> Self {
        Self { session, copies: Arc::default() }
    }

    fn setback(&self, error: Error) -> Setback {
        if self.session.breakage().is_some() {
            Setback::Path(error)
        } else {
            Setback::Request(error)
        }
    }
}

impl Post for TcpLink {
    const FABRIC: Fabric = Fabric::Tcp;
    const DEPTH: usize = 8;

    fn max_len(&self) -> usize {
        MAX_DATA_LEN
    }

    async fn post(&self, chunk: Chunk) -> Result<impl Flight, Setback> {
        let Chunk { is_put, local, grant, offset, .. } = chunk;
        let (hook, pass) = (self.session.core.settings.device_copy.as_ref(), self.copies.enter());
        let pass = pass.ok_or_else(shut_down)?;
        let (call, sink) = match is_put {
            true => (Call::Write { grant, offset, data: local.copy_out(hook, pass).await? }, None),
            false => (Call::Read { grant, offset, len: local.len as u32 }, Some((local, pass))),
        };
        let reply = self.session.start_call(call).await.map_err(|error| self.setback(error))?;
        Ok(Box::pin(async move {
            match (reply.await.map_err(|error| self.setback(error))?, sink) {
                (Reply::Done(_), None) => Ok(()),
                (Reply::Done(data), Some((sink, pass))) if data.len() == sink.len => {
                    Ok(sink.copy_in(hook, data, pass).await?)
                }
                _ => Err(Setback::Path(self.session.reject(violated(Violation("a wrong reply"))))),
            }
        }))
    }

    async fn close(self, _: bool) -> Result<()> {
        self.copies.drain().await;
        Ok(())
    }
}
