//! URMA, which runs only on the mock.

use std::pin::pin;

use rdma_mock::Builder;
use urma::tokio::{AsyncEvents, AsyncJetty, Driver};
use urma::{CompletionQueue, Context, Event, Jetty, Rc, RemoteRegion, Rm, Target};

use crate::support::*;

fn mocked(builder: Builder) -> Network<()> {
    Network { kind: (), mock: Some(builder.build()) }
}

on_the_mock!(Urma, mocked);
tests!(
    quiet,
    Urma,
    [],
    mocked(Mock::builder().watch_buffers(false)),
    [a_refusal_with_nothing_in_flight_is_retried, warm_requests_allocate_nothing]
);

fn open(network: &Network<()>, index: usize) -> Context {
    urma::devices_in(&network.mock().urma()).unwrap()[index].open().unwrap()
}

fn driver(context: &Context, polling: Polling) -> Driver {
    let queue = CompletionQueue::builder(context, 32_768).events(polling.uses_events());
    Driver::spawn_with(queue.build().unwrap(), polling).unwrap()
}

fn builder(driver: &Driver) -> urma::JettyBuilder {
    Jetty::builder(driver).send_depth(DEPTH as u32).recv_depth(DEPTH as u32)
}

fn jetty(driver: &Driver) -> AsyncJetty {
    AsyncJetty::new(driver, builder(driver).build().unwrap()).unwrap()
}

pub struct Urma {
    jetty: AsyncJetty,
    target: Target,
    remote: RemoteRegion,
    memory: Memory,
    context: Context,
}

impl End for Urma {
    type Kind = ();
    type Queue = Jetty;
    const DEREGISTER: &str = "urma_unregister_seg";

    async fn pair(network: &Network<()>, polling: Polling) -> (Self, Self) {
        let [a, b] = [0, 1].map(|index| {
            let context = open(network, index);
            let (jetty, memory) = (jetty(&driver(&context, polling)), Memory::new(&context));
            let described = (jetty.descriptor(), context.describe(&memory.exposed).unwrap());
            ((context, jetty, memory), described)
        });
        let mut ends = Vec::new();
        for ((context, jetty, memory), (address, region)) in [(b.0, a.1), (a.0, b.1)] {
            let target = context.import_target_async(&address).await.unwrap();
            let remote = context.import_region_async(&region).await.unwrap();
            ends.push(Self { jetty, target, remote, memory, context });
        }
        (ends.pop().unwrap(), ends.pop().unwrap())
    }

    fn completion_queue(network: &Network<()>) -> CompletionQueue {
        CompletionQueue::builder(&open(network, 0), 64).events(true).build().unwrap()
    }

    fn queue(&self) -> &AsyncQueue<Jetty> {
        &self.jetty
    }

    fn memory(&self) -> &Memory {
        &self.memory
    }

    fn receives_in_flight(&self) -> usize {
        self.jetty.with(|jetty| jetty.recvs_in_flight())
    }

    async fn post_send(&self, buffer: Buffer) -> Posted<'_, Self> {
        self.jetty.post_send(&self.target, buffer).await
    }

    async fn write(&self, buffer: Buffer) -> Result<Buffer, Refused<Buffer>> {
        self.jetty.write(&self.target, buffer, self.remote.slice(..).unwrap()).await
    }

    async fn read(&self, buffer: Buffer, len: usize) -> Result<Buffer, Refused<Buffer>> {
        self.jetty.read(&self.target, buffer, self.remote.slice(..len).unwrap()).await
    }

    async fn close(self) -> (Vec<urma::Completion>, Memory) {
        (self.jetty.close().await.unwrap(), self.memory)
    }
}

#[test]
fn bound_jetties_run_atomics() {
    let network = mocked(Mock::builder());
    run(async {
        let (near, far) = (open(&network, 0), open(&network, 1));
        let drivers = [&near, &far].map(|context| driver(context, Polling::default()));
        let [a, b] = drivers.each_ref().map(|driver| builder(driver).build_rc().unwrap());
        let (to_a, to_b) = (a.descriptor(), b.descriptor());
        let a = AsyncJetty::<Rc>::new(&drivers[0], a.bind_async(&to_b).await.unwrap()).unwrap();
        let _b = b.bind_async(&to_a).await.unwrap();

        let counter = ExposedMemory::new(&far, 8, Access::REMOTE_ATOMIC).unwrap();
        let remote = near.import_region_async(&far.describe(&counter).unwrap()).await.unwrap();
        let (word, buffer) = (remote.slice(..).unwrap(), Memory::new(&near).pool.take().unwrap());
        let buffer = a.fetch_add(buffer, word, 5u64).await.unwrap();
        let buffer = a.compare_swap(buffer, word, 5u64, 9).await.unwrap();
        assert_eq!(buffer[..], 5u64.to_ne_bytes());
        assert_eq!(a.read(buffer, word).await.unwrap()[..], 9u64.to_ne_bytes());
    });
}

#[test]
fn a_message_that_comes_before_attaching_is_kept() {
    let network = mocked(Mock::builder());
    run(async {
        let (a, b) = Urma::pair(&network, Polling::default()).await;
        let [mut late, mut never] = [(); 2].map(|()| builder(b.jetty.driver()).build().unwrap());
        for jetty in [&mut late, &mut never] {
            jetty.post_recv(b.pool().take().unwrap(), 0).unwrap();
            let target = a.context.import_target_async(&jetty.descriptor()).await.unwrap();
            a.jetty.send(&target, a.pool().take_copy(b"early").unwrap()).await.unwrap();
            until(|| jetty.recvs_in_flight() == 0).await;
        }
        let late = AsyncJetty::new(b.jetty.driver(), late).unwrap();
        assert_eq!(&late.next_message().await.unwrap().buffer().unwrap()[..], b"early");
        drop(never);
        until(|| b.pool().available() == BUFFERS).await;
    });
}

#[test]
fn a_slow_import_holds_up_no_traffic_and_can_be_abandoned() {
    let network = mocked(Mock::builder());
    run(async {
        let (a, b) = Urma::pair(&network, Polling::default()).await;
        let slow = network.mock().inject(Fault::slow_call("urma_import_jetty", SLOW));
        let descriptor = b.jetty.descriptor();
        let mut import = pin!(a.context.import_target_async::<Rm>(&descriptor));
        assert!(poll_once(import.as_mut()).await.is_pending());
        until(|| slow.hits() == 1).await;
        a.write(a.pool().take_copy(b"meanwhile").unwrap()).await.unwrap();
        assert!(poll_once(import).await.is_pending());
        slow.remove();
    });
}

#[test]
fn slow_deletions_hold_up_no_neighbour() {
    for call in ["urma_delete_jetty", "urma_delete_jfr", "urma_unimport_jetty"] {
        let network = mocked(Mock::builder());
        run(async {
            let (a, b) = Urma::pair(&network, Polling::default()).await;
            let doomed = jetty(a.jetty.driver());
            let target = b.context.import_target_async::<Rm>(&doomed.descriptor()).await;
            if call != "urma_delete_jfr" {
                doomed.post_recv(a.pool().take().unwrap()).await.unwrap();
            }
            let slow = network.mock().inject(Fault::slow_call(call, SLOW).times(1));
            drop((doomed, target));
            until(|| slow.hits() == 1).await;

            a.jetty.post_recv(a.pool().take().unwrap()).await.unwrap();
            a.write(a.pool().take_copy(b"outward").unwrap()).await.unwrap();
            b.jetty.send(&b.target, b.pool().take_copy(b"inward").unwrap()).await.unwrap();
            drop(a.jetty.next_message().await.unwrap());
            if call == "urma_delete_jetty" {
                assert_eq!(a.pool().available(), BUFFERS - 1, "the deletion has not returned");
            }
            slow.remove();
            until(|| a.pool().available() == BUFFERS).await;
        });
    }
}

#[test]
fn nothing_polls_during_the_deletion_of_a_queue_that_may_yet_receive() {
    for call in ["urma_delete_jetty", "urma_delete_jfr"] {
        let network = mocked(Mock::builder());
        run(async {
            let (a, b) = Urma::pair(&network, Polling::default()).await;
            let doomed = jetty(a.jetty.driver());
            doomed.post_recv(a.pool().take().unwrap()).await.unwrap();
            if call == "urma_delete_jetty" {
                network.mock().inject(Fault::fail_call("urma_modify_jetty").times(1));
            }
            let slow = network.mock().inject(Fault::slow_call(call, SLOW).times(1));
            drop(doomed);
            until(|| slow.hits() == 1).await;

            let neighbour = a.pool().take_copy(b"neighbour").unwrap();
            let mut neighbour = pin!(a.write(neighbour));
            for _ in 0..20 {
                assert!(poll_once(neighbour.as_mut()).await.is_pending(), "{call}");
                b.write(b.pool().take_copy(b"stranger").unwrap()).await.unwrap();
            }
            slow.remove();
            neighbour.await.unwrap();
            until(|| a.pool().available() == BUFFERS).await;
        });
    }
}

#[test]
fn a_slow_deletion_on_a_bonding_device_holds_up_no_worker() {
    let network = mocked(Mock::builder().profile(rdma_mock::Profile::UrmaBonding));
    run(async {
        let (a, b) = Urma::pair(&network, Polling::default()).await;
        let doomed = jetty(a.jetty.driver());
        doomed.post_recv(a.pool().take().unwrap()).await.unwrap();
        let slow = network.mock().inject(Fault::slow_call("urma_delete_jetty", SLOW).times(1));
        drop(doomed);
        until(|| slow.hits() == 1).await;

        // A neighbour's request must wait for the deletion, but its task and the driver do not block.
        let posted = network.mock().counters().sends_posted;
        let mut neighbour = pin!(a.write(a.pool().take_copy(b"neighbour").unwrap()));
        assert!(poll_once(neighbour.as_mut()).await.is_pending());
        b.write(b.pool().take_copy(b"stranger").unwrap()).await.unwrap();
        assert_eq!(network.mock().counters().sends_posted, posted + 1);
        assert_eq!(a.pool().available(), BUFFERS - 2, "the deletion has not returned");
        slow.remove();
        neighbour.await.unwrap();
        until(|| a.pool().available() == BUFFERS).await;
    });
}

#[test]
fn one_bad_poll_is_survived_and_a_dead_queue_ends_every_wait() {
    let network = mocked(Mock::builder());
    run(async {
        let (a, _b) = Urma::pair(&network, Polling::interval()).await;
        let failure = || Fault::fail_call("urma_poll_jfc").on_device(0);
        let once = network.mock().inject(failure());
        a.write(a.pool().take_copy(b"x").unwrap()).await.unwrap();
        assert_eq!(once.hits(), 1);
        network.mock().inject(failure().always());
        let refused = a.write(a.pool().take_copy(b"x").unwrap()).await.unwrap_err();
        assert_eq!(refused.error().call(), "urma_poll_jfc");
        assert!(refused.into_inner().is_none(), "the device may still have the buffer");
        assert!(a.jetty.driver().failure().is_some());
        network.mock().heal();
    });
}

#[test]
fn device_events_are_awaited() {
    let network = mocked(Mock::builder());
    run(async {
        let mut events = AsyncEvents::new(&open(&network, 0)).unwrap();
        let mut next = pin!(events.next());
        assert!(poll_once(next.as_mut()).await.is_pending());
        network.mock().inject(Fault::port_down(0, 1));
        assert!(matches!(next.await.unwrap(), Event::PortDown(_)));
    });
}
