//! What holds on every fabric.

use std::collections::BTreeSet;
use std::future::poll_fn;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use verbs_core::tokio::AsyncCompletionQueue;

pub use crate::reentry::*;
use crate::support::*;

pub fn requests_give_their_buffers_back_however_the_queue_is_polled<E: End>(
    network: &Network<E::Kind>,
) {
    for polling in [Polling::adaptive(), Polling::events(), Polling::interval(), Polling::busy()] {
        run(async {
            let (a, b) = E::pair(network, polling).await;
            let receive = b.queue().recv(b.pool().take().unwrap());
            let (message, sent) = tokio::join!(receive, a.send(b"hello"));
            assert_eq!(&message.unwrap().buffer().unwrap()[..], b"hello");

            let written = a.write(sent).await.unwrap();
            let mut landed = [0; 5];
            b.memory().exposed.read_at(0, &mut landed).unwrap();
            assert_eq!(&landed, b"hello");

            b.memory().exposed.write_at(0, b"answer").unwrap();
            assert_eq!(&a.read(written, 6).await.unwrap()[..], b"answer");
        });
    }
}

pub fn a_full_queue_makes_many_tasks_wait<E: End>(network: &Network<E::Kind>) {
    const TASKS: u8 = 100;
    run_on(2, async {
        let (a, b) = E::pair(network, Polling::default()).await;
        b.stock().await;
        let a = Arc::new(a);
        // Writes fill the queue. Sends need credit, since a device may give up on a slow receiver.
        let credit = Arc::new(tokio::sync::Semaphore::new(DEPTH));
        let senders: Vec<_> = (0..TASKS)
            .map(|number| {
                let (a, credit) = (a.clone(), credit.clone());
                tokio::spawn(async move {
                    let buffer = a.write(a.pool().take_copy(&[number]).unwrap()).await.unwrap();
                    assert_eq!(buffer[..], [number]);
                    credit.acquire().await.unwrap().forget();
                    assert_eq!(a.send(&buffer).await[..], [number]);
                })
            })
            .collect();
        let mut seen = BTreeSet::new();
        for _ in 0..TASKS {
            assert!(seen.insert(b.take().await));
            credit.add_permits(1);
        }
        for sender in senders {
            sender.await.unwrap();
        }
    });
}

pub fn a_cancelled_wait_for_room_passes_its_turn_on<E: End>(network: &Network<E::Kind>) {
    run(async {
        let (a, _b) = E::pair(network, Polling::default()).await;
        let write = || Box::pin(a.write(a.pool().take_copy(b"x").unwrap()));
        let mut writes: Vec<_> = (0..3 * DEPTH).map(|_| write()).collect();
        for write in &mut writes {
            // The driver has no chance to run, so none can finish.
            assert!(poll_once(write.as_mut()).await.is_pending());
        }
        let last = writes.pop().unwrap();
        drop(writes);
        drop(last.await.unwrap());
        until(|| a.pool().available() == BUFFERS).await;
    });
}

pub fn cancelled_receives_lose_nothing_and_do_not_pile_up<E: End>(network: &Network<E::Kind>) {
    run(async {
        let (a, b) = E::pair(network, Polling::default()).await;
        let receive = || b.queue().recv(b.pool().take().unwrap());
        for number in 0..20 {
            for _ in 0..3 * DEPTH {
                assert!(poll_once(pin!(receive())).await.is_pending());
                yield_now().await;
            }
            assert_eq!(b.pool().available(), BUFFERS - 1);
            // This one is dropped after its message has come.
            let mut abandoned = Box::pin(receive());
            assert!(poll_once(abandoned.as_mut()).await.is_pending());
            a.send(&[number]).await;
            drop(abandoned);
            assert_eq!(receive().await.unwrap().buffer().unwrap()[..], [number]);
        }
    });
}

pub fn closing_gives_unread_messages_and_unused_receives<E: End>(network: &Network<E::Kind>) {
    run(async {
        let (a, b) = E::pair(network, Polling::default()).await;
        b.stock().await;
        a.send(b"unread").await;
        until(|| b.receives_in_flight() < DEPTH).await;
        let (completions, memory) = b.close().await;
        assert_eq!(completions.iter().filter_map(|it| it.buffer()).count(), DEPTH);
        let unread: Vec<_> = completions.iter().filter(|it| it.is_ok()).collect();
        assert!(matches!(unread[..], [one] if one.buffer().unwrap()[..] == *b"unread"));
        drop(completions);
        assert_eq!(memory.pool.available(), BUFFERS);
    });
}

pub fn dropping_releases_posted_receives<E: End>(network: &Network<E::Kind>) {
    run(async {
        let (_a, b) = E::pair(network, Polling::default()).await;
        b.stock().await;
        let (pool, _driver) = (b.pool().clone(), b.queue().driver().clone());
        drop(b);
        until(|| pool.available() == BUFFERS).await;
    });
}

pub fn a_copy_that_races_with_a_write_sees_only_written_bytes<E: End>(network: &Network<E::Kind>) {
    run(async {
        let (a, b) = E::pair(network, Polling::default()).await;
        let range = b.memory().exposed.range(..).unwrap();
        let reader = unblock(move || {
            let mut seen = [0; SIZE];
            while seen != [255; SIZE] {
                range.read_at(0, &mut seen).unwrap();
                assert!(seen.iter().all(|byte| byte % 15 == 0));
                std::thread::yield_now();
            }
        });
        let writer = async {
            for byte in (0..=255).step_by(15) {
                a.write(a.pool().take_copy(&[byte; SIZE]).unwrap()).await.unwrap();
            }
        };
        let _ = tokio::join!(reader, writer);
    });
}

pub fn a_flood_starves_no_other_task<E: End>(network: &Network<E::Kind>) {
    run(async {
        let (a, _b) = E::pair(network, Polling::busy()).await;
        let (a, written) = (Arc::new(a), Arc::new(AtomicUsize::new(0)));
        for _ in 0..2 * DEPTH {
            let (a, written) = (a.clone(), written.clone());
            tokio::spawn(async move {
                let mut buffer = a.pool().take_copy(b"flood").unwrap();
                while let Ok(returned) = a.write(buffer).await {
                    buffer = returned;
                    written.fetch_add(1, Ordering::Relaxed);
                }
            });
        }
        until(|| written.load(Ordering::Relaxed) > 200).await;
        // This needs the runtime's I/O driver as well as its scheduler.
        let (left, right) = tokio::net::UnixStream::pair().unwrap();
        left.writable().await.unwrap();
        left.try_write(b"!").unwrap();
        right.readable().await.unwrap();
        assert_eq!(right.try_read(&mut [0; 2]).unwrap(), 1);
    });
}

pub fn an_idle_queue_is_seldom_polled<E: End>(network: &Network<E::Kind>) {
    run(async {
        for polling in [Polling::events(), Polling::interval().with_spin(Duration::ZERO)] {
            let mut queue =
                AsyncCompletionQueue::new(E::completion_queue(network), polling).unwrap();
            let (mut polls, start) = (0, std::time::Instant::now());
            let batch = poll_fn(|cx| {
                polls += 1;
                queue.poll_batch(cx, drop)
            });
            assert!(tokio::time::timeout(Duration::from_millis(100), batch).await.is_err());
            // Without backing off there would be 200 polls in each millisecond.
            assert!(polls < 200 + start.elapsed().as_millis(), "{polls} polls");
        }
    });
}

pub fn waits_end_when_the_drivers_runtime_does<E: End>(network: &Network<E::Kind>) {
    let first = runtime(2);
    let (a, _b) = first.block_on(E::pair(network, Polling::default()));
    run(async {
        let mut waiting = pin!(a.queue().next_message());
        assert!(poll_once(waiting.as_mut()).await.is_pending());
        unblock(move || drop(first)).await;
        assert_eq!(waiting.await.unwrap_err().kind(), ErrorKind::Cancelled);
        let refused = a.post_send(a.pool().take().unwrap()).await.unwrap_err();
        assert_eq!(refused.kind(), ErrorKind::Cancelled);
        assert!(refused.into_inner().is_some());
    });
}

pub fn a_failed_request_gives_its_buffer_back<E: End>(network: &Network<E::Kind>) {
    run(async {
        let (a, _b) = E::pair(network, Polling::default()).await;
        network.mock().inject(Fault::complete_send(Status::RemoteAccess));
        let refused = a.write(a.pool().take_copy(b"kept").unwrap()).await.unwrap_err();
        assert_eq!(refused.kind(), ErrorKind::RemoteAccess);
        assert_eq!(&refused.into_inner().unwrap()[..], b"kept");
    });
}

pub fn a_refusal_with_nothing_in_flight_is_retried<E: End>(network: &Network<E::Kind>) {
    run(async {
        let (a, _b) = E::pair(network, Polling::events()).await;
        let refusals = network.mock().inject(Fault::refuse_posts().times(5));
        a.write(a.pool().take_copy(b"at last").unwrap()).await.unwrap();
        assert_eq!(refusals.hits(), 5);
    });
}

pub fn a_slow_deregistration_blocks_no_worker<E: End>(network: &Network<E::Kind>) {
    run(async {
        let (a, b) = E::pair(network, Polling::default()).await;
        let _driver = b.queue().driver().clone();
        let (_, memory) = b.close().await;
        // Every such call, since the closed end's own teardown may still be making them.
        let slow = network.mock().inject(Fault::slow_call(E::DEREGISTER, SLOW));
        let before = network.mock().counters();
        drop(memory.exposed);
        until(|| slow.hits() > 0).await;
        assert_eq!(
            network.mock().counters().locked_bytes,
            before.locked_bytes,
            "the call has not returned"
        );
        slow.remove();
        drop(a);
    });
}

pub fn a_dropped_request_keeps_its_buffer_until_it_completes<E: End>(network: &Network<E::Kind>) {
    let mock = network.mock();
    run(async {
        let (a, b) = tokio::select! {
            pair = E::pair(network, Polling::default()) => pair,
            () = until(|| { mock.run(); false }) => unreachable!(),
        };
        b.stock().await;
        drop(a.post_send(a.pool().take_copy(b"late").unwrap()).await.unwrap());
        for _ in 0..100 {
            yield_now().await;
        }
        assert_eq!(a.pool().available(), BUFFERS - 1);
        until(|| !mock.step() && a.pool().available() == BUFFERS).await;
        assert_eq!(b.take().await, b"late");
    });
}

/// The mock's own allocations count too, so it needs a face that makes none.
pub fn warm_requests_allocate_nothing<E: End>(network: &Network<E::Kind>) {
    let runtime = runtime(1);
    let (a, b) = runtime.block_on(E::pair(network, Polling::default()));
    let exchange = || async {
        for _ in 0..50 {
            let (message, sent) =
                tokio::join!(b.queue().recv(b.pool().take().unwrap()), a.send(b"x"));
            drop((message.unwrap(), a.write(sent).await.unwrap()));
        }
    };
    let counts =
        [(); 8].map(|()| allocation_counter::measure(|| runtime.block_on(exchange())).count_total);
    assert!(counts.contains(&0), "{counts:?}");
}
