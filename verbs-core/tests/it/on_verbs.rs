//! libibverbs.

use std::pin::pin;

use ibverbs::tokio::{AsyncEvents, AsyncQueuePair, Driver};
use ibverbs::{
    CompletionQueue, Datagram, Device, Event, Init, ProtectionDomain, QueuePair, QueuePairBuilder,
    Rc, RemoteRegion, SendOptions, SharedReceiveQueue, Ud, cm,
};
use rdma_mock::Builder;

use crate::support::*;

fn mocked(builder: Builder) -> Network<()> {
    Network { kind: (), mock: Some(builder.build()) }
}

fn softroce_network() -> Network<()> {
    Network { kind: (), mock: None }
}

on_the_mock!(Verbs, mocked);
tests!(
    quiet,
    Verbs,
    [],
    mocked(Mock::builder().watch_buffers(false)),
    [warm_requests_allocate_nothing]
);
on_any_device!(softroce, Verbs, [ignore = "needs Soft-RoCE"], softroce_network());

/// Runs this file's scenarios on the mock and on Soft-RoCE.
macro_rules! scenarios {
    ($($test:ident),*) => {$(
        mod $test {
            #[test]
            fn mock() {
                super::$test(&super::mocked(super::Mock::builder()));
            }

            #[test]
            #[ignore = "needs Soft-RoCE"]
            fn softroce() {
                super::$test(&super::softroce_network());
            }
        }
    )*};
}

scenarios!(
    atomics_give_the_old_value,
    datagrams_are_sent_and_received,
    rdma_cm_connects_and_disconnects_on_one_thread,
    one_driver_wakes_the_right_task_among_many,
    a_message_that_comes_before_attaching_is_kept
);

struct Host {
    domain: ProtectionDomain,
    driver: Driver,
    memory: Memory,
}

fn context(network: &Network<()>, index: usize) -> ibverbs::Context {
    match &network.mock {
        Some(mock) => ibverbs::devices_in(&mock.verbs()).unwrap()[index].open().unwrap(),
        None => Device::named(&format!("rxe{index}")).unwrap().open().unwrap(),
    }
}

impl Host {
    fn pair(network: &Network<()>, polling: Polling) -> [Self; 2] {
        [0, 1].map(|index| {
            let context = context(network, index);
            let queue = CompletionQueue::builder(&context, 16_384).events(polling.uses_events());
            let driver = Driver::spawn_with(queue.build().unwrap(), polling).unwrap();
            let domain = ProtectionDomain::new(&context).unwrap();
            Self { memory: Memory::new(&domain), domain, driver }
        })
    }

    fn builder(&self) -> QueuePairBuilder {
        let depth = DEPTH as u32;
        QueuePair::builder(&self.domain, &self.driver).send_depth(depth).recv_depth(depth)
    }

    fn import(&self, from: &Self, memory: &ExposedMemory) -> RemoteRegion {
        self.domain.import_region(&from.domain.describe(memory).unwrap()).unwrap()
    }

    fn attach(&self, queue: QueuePair) -> AsyncQueuePair {
        AsyncQueuePair::new(&self.driver, queue).unwrap()
    }
}

fn connect(a: QueuePair<Rc, Init>, b: QueuePair<Rc, Init>) -> (QueuePair, QueuePair) {
    let (to_a, to_b) = (a.descriptor(), b.descriptor());
    (a.connect(&to_b).unwrap(), b.connect(&to_a).unwrap())
}

pub struct Verbs {
    queue: AsyncQueuePair,
    remote: RemoteRegion,
    memory: Memory,
}

impl End for Verbs {
    type Kind = ();
    type Queue = QueuePair;
    const DEREGISTER: &str = "ibv_dereg_mr";

    async fn pair(network: &Network<()>, polling: Polling) -> (Self, Self) {
        let [a, b] = Host::pair(network, polling);
        let queues = connect(a.builder().build().unwrap(), b.builder().build().unwrap());
        let remotes = (a.import(&b, &b.memory.exposed), b.import(&a, &a.memory.exposed));
        (
            Self { queue: a.attach(queues.0), remote: remotes.0, memory: a.memory },
            Self { queue: b.attach(queues.1), remote: remotes.1, memory: b.memory },
        )
    }

    fn completion_queue(network: &Network<()>) -> CompletionQueue {
        CompletionQueue::builder(&context(network, 0), 64).events(true).build().unwrap()
    }

    fn queue(&self) -> &AsyncQueue<QueuePair> {
        &self.queue
    }

    fn memory(&self) -> &Memory {
        &self.memory
    }

    fn receives_in_flight(&self) -> usize {
        self.queue.with(|queue| queue.recvs_in_flight())
    }

    async fn post_send(&self, buffer: Buffer) -> Posted<'_, Self> {
        self.queue.post_send(buffer).await
    }

    async fn write(&self, buffer: Buffer) -> Result<Buffer, Refused<Buffer>> {
        // An unsignalled request would never finish.
        let options = SendOptions::new().signalled(false);
        self.queue.write_with(buffer, self.remote.slice(..).unwrap(), options).await
    }

    async fn read(&self, buffer: Buffer, len: usize) -> Result<Buffer, Refused<Buffer>> {
        self.queue.read(buffer, self.remote.slice(..len).unwrap()).await
    }

    async fn close(self) -> (Vec<ibverbs::Completion>, Memory) {
        (self.queue.close().await.unwrap(), self.memory)
    }
}

fn atomics_give_the_old_value(network: &Network<()>) {
    run(async {
        let [a, b] = Host::pair(network, Polling::default());
        let (near, _far) = connect(a.builder().build().unwrap(), b.builder().build().unwrap());
        let counter = ExposedMemory::new(&b.domain, 8, Access::REMOTE_ATOMIC).unwrap();
        let (near, word) = (a.attach(near), a.import(&b, &counter).slice(..).unwrap());
        let buffer = near.fetch_add(a.memory.pool.take().unwrap(), word, 5).await.unwrap();
        let buffer = near.compare_swap(buffer, word, 5, 9).await.unwrap();
        assert_eq!(buffer[..], 5u64.to_ne_bytes());
        assert_eq!(near.fetch_add(buffer, word, 0).await.unwrap()[..], 9u64.to_ne_bytes());
    });
}

fn datagrams_are_sent_and_received(network: &Network<()>) {
    run(async {
        let hosts = Host::pair(network, Polling::default());
        let [a, b] = hosts.each_ref().map(|host| {
            let queue = host.builder().build_ud().unwrap().activate().unwrap();
            AsyncQueuePair::<Ud>::new(&host.driver, queue).unwrap()
        });
        let theirs = b.with(|queue| queue.descriptor());
        let peer = a.with(|queue| queue.add_peer(&theirs)).unwrap();
        b.post_recv(hosts[1].memory.pool.take().unwrap()).await.unwrap();
        a.send(&peer, hosts[0].memory.pool.take_copy(b"datagram").unwrap()).await.unwrap();
        let message = b.next_message().await.unwrap();
        assert_eq!(Datagram::new(&message).unwrap().message(), b"datagram");
    });
}

fn rdma_cm_connects_and_disconnects_on_one_thread(network: &Network<()>) {
    let (manager, [from, to]) = match &network.mock {
        Some(mock) => (cm::Manager::with_library(&mock.cm()), ["127.0.0.1:0", "127.0.0.2:0"]),
        None => (cm::Manager::new().unwrap(), ["192.0.2.1:0", "192.0.2.2:0"]),
    };
    run(async {
        let [a, b] = Host::pair(network, Polling::default());
        let mut listener = manager.listen(to.parse().unwrap()).unwrap();
        let address = listener.local_addr();
        assert!(poll_once(pin!(listener.wait_async())).await.is_pending());
        let server = async {
            let request = listener.wait_async().await.unwrap();
            assert!(request.private_data().starts_with(b"knock"));
            let mut queue = b.builder().build().unwrap();
            queue.post_recv(b.memory.pool.take().unwrap(), 0).unwrap();
            let (queue, connection) =
                request.accept(queue, b"").unwrap().wait_async().await.unwrap();
            let queue = b.attach(queue);
            (queue.next_message().await.unwrap(), connection, queue)
        };
        let client = async {
            let mut resolving = manager.resolve_from(from.parse().unwrap(), address).unwrap();
            let route = resolving.wait_async().await.unwrap();
            let mut handshake = route.connect(a.builder().build().unwrap(), b"knock").unwrap();
            let (queue, connection) = handshake.wait_async().await.unwrap();
            let queue = a.attach(queue);
            queue.send(a.memory.pool.take_copy(b"hello").unwrap()).await.unwrap();
            connection
        };
        let ((message, mut served, _queue), mut calling) = tokio::join!(server, client);
        assert_eq!(&message.buffer().unwrap()[..], b"hello");
        calling.disconnect().unwrap();
        assert_eq!(served.wait_async().await.unwrap(), cm::Ending::ClosedByPeer);
    });
}

fn one_driver_wakes_the_right_task_among_many(network: &Network<()>) {
    let connections: u32 = if network.mock.is_some() { 3000 } else { 50 };
    run_on(2, async {
        let [a, b] = Host::pair(network, Polling::default());
        let pool = Pool::new(&a.domain, connections as usize, 64).unwrap();
        let shared = SharedReceiveQueue::builder(&b.domain, 64).refill_from(&b.memory.pool);
        let shared = shared.build().unwrap();
        let (mut clients, mut servers) = (Vec::new(), Vec::new());
        for number in 0..connections {
            let client = a.builder().send_depth(1).recv_depth(1).build().unwrap();
            let server = b.builder().send_depth(1).receive_queue(&shared).build().unwrap();
            let (client, server) = connect(client, server);
            let (client, server) = (a.attach(client), b.attach(server));
            servers.push(tokio::spawn(async move {
                let request = server.next_message().await.unwrap().into_buffer().unwrap();
                assert_eq!(request[..], number.to_le_bytes());
                drop(server.send(request).await.unwrap());
                server
            }));
            clients.push((number, client));
        }
        for (number, client) in clients.iter().rev() {
            let buffer = client.send(pool.take_copy(&number.to_le_bytes()).unwrap()).await.unwrap();
            let reply = client.recv(buffer).await.unwrap();
            assert_eq!(reply.buffer().unwrap()[..], number.to_le_bytes());
        }
        let last = servers.pop().unwrap().await.unwrap();
        assert!(last.close().await.unwrap().is_empty());
        for server in servers {
            server.await.unwrap();
        }
    });
}

fn a_message_that_comes_before_attaching_is_kept(network: &Network<()>) {
    run(async {
        let [a, b] = Host::pair(network, Polling::default());
        let mut early = Vec::new();
        for _ in 0..2 {
            let mut far = b.builder().build().unwrap();
            far.post_recv(b.memory.pool.take().unwrap(), 0).unwrap();
            let (near, far) = connect(a.builder().build().unwrap(), far);
            a.attach(near).send(a.memory.pool.take_copy(b"early").unwrap()).await.unwrap();
            until(|| far.recvs_in_flight() == 0).await;
            early.push(far);
        }
        let late = b.attach(early.pop().unwrap());
        assert_eq!(&late.next_message().await.unwrap().buffer().unwrap()[..], b"early");
        // The other is never attached.
        drop(early);
        until(|| b.memory.pool.available() == BUFFERS).await;
    });
}

#[test]
fn a_slow_destroy_holds_up_neither_worker_nor_driver() {
    let network = mocked(Mock::builder());
    run(async {
        let [a, b] = Host::pair(&network, Polling::default());
        let [(doomed, _), (near, far)] =
            [(); 2].map(|()| connect(a.builder().build().unwrap(), b.builder().build().unwrap()));
        let (doomed, near, far) = (a.attach(doomed), a.attach(near), b.attach(far));
        doomed.post_recv(a.memory.pool.take().unwrap()).await.unwrap();
        let slow = Fault::slow_call("ibv_destroy_qp", SLOW).on_device(0).times(1);
        let slow = network.mock().inject(slow);
        drop(doomed);
        until(|| slow.hits() == 1).await;
        far.post_recv(b.memory.pool.take().unwrap()).await.unwrap();
        near.send(a.memory.pool.take_copy(b"meanwhile").unwrap()).await.unwrap();
        assert_eq!(a.memory.pool.available(), BUFFERS - 1, "the destroy has not returned");
        slow.remove();
        until(|| a.memory.pool.available() == BUFFERS).await;
    });
}

#[test]
fn device_events_are_awaited() {
    let network = mocked(Mock::builder());
    run(async {
        let mut events = AsyncEvents::new(&context(&network, 0)).unwrap();
        let mut next = pin!(events.next());
        assert!(poll_once(next.as_mut()).await.is_pending());
        network.mock().inject(Fault::port_down(0, 1));
        assert_eq!(next.await.unwrap(), Event::PortDown(1));
    });
}
