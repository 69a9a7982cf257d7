//! What a message costs, in things that can be counted.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;

use rdma_mock::Fabric;
use urma::{Access, CompletionQueue, Jetty, ReceiveQueue};

use crate::support::*;

thread_local!(static ALLOCATIONS: Cell<u64> = const { Cell::new(0) });

#[global_allocator]
static ALLOCATOR: Counting = Counting;

struct Counting;

// SAFETY: the system's allocator does the work.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.with(|count| count.set(count.get() + 1));
        // SAFETY: the contract is the same.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        // SAFETY: the contract is the same.
        unsafe { System.dealloc(block, layout) }
    }
}

/// The allocations and C calls of a hundred warm messages and writes, to one of many jetties.
fn cost(jetties: u32) -> (u64, u64) {
    let fabric = Fabric::new();
    let Pair { mut sender, mut a, mut b, .. } = Pair::new(&fabric);
    b.cq = CompletionQueue::new(&b.context, 2 * jetties + 8).unwrap();
    let shared = ReceiveQueue::builder(&b.cq).recv_depth(8).refill_from(&b.pool).build().unwrap();
    let builder = Jetty::builder(&b.cq).send_depth(1).receive_queue(&shared);
    let crowd: Vec<_> = (0..jetties).map(|_| builder.build().unwrap()).collect();
    let target = a.import(&crowd[0].descriptor().unwrap());
    let (_memory, remote) = b.expose(&a, Access::REMOTE_WRITE);
    let mut measure = || {
        let (calls, allocations) = (fabric.counters().total_calls(), ALLOCATIONS.get());
        for _ in 0..100 {
            sender.post_send(&target, a.holding(b"x"), 0).unwrap();
            sender.post_write(&target, a.holding(b"x"), remote.slice(..).unwrap(), 0).unwrap();
            assert_eq!(a.cq.poll().unwrap().count(), 2);
            assert_eq!(b.cq.poll().unwrap().next().unwrap().connection(), crowd[0].id());
        }
        (ALLOCATIONS.get() - allocations, fabric.counters().total_calls() - calls)
    };
    measure();
    measure()
}

#[test]
fn a_message_allocates_nothing_and_costs_the_same_among_a_thousand_jetties() {
    assert_eq!([cost(1), cost(1000)], [(0, 500); 2]);
}
