//! The server: a poller, and an acceptor for another thread.

use std::collections::VecDeque;
use std::sync::{Arc, Weak};
use std::time::Duration;

use ibverbs::{
    Buffer, CompletionQueue, Demux, DemuxHandle, Device, ErrorKind, Operation, Pool,
    ProtectionDomain, QueuePair, QueuePairBuilder, QueuePairDescriptor, SharedReceiveQueue,
};
use rdma_examples::Result;

pub const MESSAGE_SIZE: usize = 64;
const SHARED_DEPTH: u32 = 256;
const SEND_DEPTH: u32 = 2;

/// What the server keeps for each connection.
struct Client {
    qp: QueuePair,
    /// Replies that wait for room in the send queue.
    replies: VecDeque<Buffer>,
    messages: u32,
}

pub struct Server {
    clients: Demux<Client>,
    cq: CompletionQueue,
    acceptor: Weak<()>,
}

pub struct Acceptor {
    builder: QueuePairBuilder,
    clients: DemuxHandle<Client>,
    _alive: Arc<()>,
}

pub fn start(device: &Device, connections: u32) -> Result<(Server, Acceptor)> {
    let context = device.open()?;
    let domain = ProtectionDomain::new(&context)?;
    let pool = Pool::new(&domain, 2 * SHARED_DEPTH as usize, MESSAGE_SIZE)?;
    let shared = SharedReceiveQueue::builder(&domain, SHARED_DEPTH).refill_from(&pool).build()?;
    let capacity = connections.saturating_mul(SEND_DEPTH).saturating_add(SHARED_DEPTH);
    let cq = CompletionQueue::builder(&context, capacity).events(true).build()?;
    let builder = QueuePair::builder(&domain, &cq).send_depth(SEND_DEPTH).receive_queue(&shared);

    let (clients, alive) = (Demux::new(), Arc::new(()));
    let acceptor = Acceptor { builder, clients: clients.handle(), _alive: alive.clone() };
    Ok((Server { clients, cq, acceptor: Arc::downgrade(&alive) }, acceptor))
}

impl Acceptor {
    /// Connects to a client, and gives the descriptor for it to connect to.
    pub fn accept(&self, client: &QueuePairDescriptor) -> Result<QueuePairDescriptor> {
        let qp = self.builder.build()?.connect(client)?;
        let (id, descriptor) = (qp.id(), qp.descriptor());
        let client = Client { qp, replies: VecDeque::new(), messages: 0 };
        self.clients.insert(id, client).map_err(|_| "the server has stopped")?;
        Ok(descriptor)
    }
}

impl Server {
    /// Echoes until the acceptor is dropped, and gives how many messages each client sent.
    pub fn serve(mut self) -> Result<Vec<u32>> {
        while self.acceptor.strong_count() > 0 {
            for completion in self.cq.wait(Some(Duration::from_millis(20)))? {
                let id = completion.connection();
                // A closed connection finds nothing, even if a new one has its `qp_num`.
                let Some(client) = self.clients.get_mut(id) else { continue };
                let outcome = completion.result().and_then(|()| {
                    if completion.operation() == Operation::Receive {
                        client.messages += 1;
                        client.replies.extend(completion.into_buffer());
                    }
                    client.send_replies()
                });
                if let Err(error) = outcome {
                    eprintln!("closing queue pair {}: {error}", client.qp.qp_num());
                    self.clients.remove(id);
                }
            }
        }
        Ok(self.clients.iter_mut().map(|(_, client)| client.messages).collect())
    }
}

impl Client {
    fn send_replies(&mut self) -> ibverbs::Result<()> {
        while let Some(reply) = self.replies.pop_front() {
            match self.qp.post_send(reply, 0).map_err(|refused| refused.into_parts()) {
                Ok(()) => {}
                Err((error, Some(reply))) if error.kind() == ErrorKind::QueueFull => {
                    self.replies.push_front(reply);
                    break;
                }
                Err((error, _)) => return Err(error),
            }
        }
        Ok(())
    }
}
