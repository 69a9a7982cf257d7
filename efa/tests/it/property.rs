//! Random posts, polls, faults, drops and forgets on a hostile fabric. Every buffer must come back
//! once or be leaked on purpose, and the checker must stay silent.

use std::collections::BTreeMap;
use std::time::Duration;

use efa::*;
use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::RngSeed;
use rdma_mock::{Fault, Status};

use crate::support::*;

#[derive(Clone, Debug)]
enum Action {
    Post(Operation, usize),
    Batch { len: usize, submit: bool },
    Cancel,
    Poll { most: usize },
    Inject(Fault),
    Advance,
    DropPeer,
    Revoke,
    ForgetCompletion,
    Restart(Exit),
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Exit {
    Close,
    EndpointFirst,
    QueueFirst,
    Forget,
}

fn action() -> impl Strategy<Value = Action> {
    use {Exit::*, Operation::*};
    let faults = vec![
        Fault::complete_send(Status::RemoteAccess),
        Fault::complete_receive(Status::Fatal),
        Fault::refuse_posts().nth(2),
        Fault::refuse_posts().errno(libc::EIO),
        Fault::fail_call("fi_cq_readfrom"),
        Fault::fail_call("fi_cq_readerr"),
        Fault::fail_call("fi_av_remove"),
        Fault::drop_acks().times(9),
        Fault::partition(0, 1),
        Fault::heal(),
    ];
    // Forgetting is rare, because it leaks descriptors.
    let exits = [[Close, EndpointFirst, QueueFirst].repeat(3), vec![Forget]].concat();
    prop_oneof![
        16 => (select(vec![Send, Receive, Write, Read]), 0..=4096usize)
            .prop_map(|(operation, len)| Action::Post(operation, len)),
        2 => (0..4usize, any::<bool>()).prop_map(|(len, submit)| Action::Batch { len, submit }),
        8 => (0..6usize).prop_map(|most| Action::Poll { most }),
        2 => select(faults).prop_map(Action::Inject),
        5 => select(vec![
            Action::Cancel,
            Action::Advance,
            Action::DropPeer,
            Action::Revoke,
            Action::ForgetCompletion,
        ]),
        1 => select(exits).prop_map(Action::Restart),
    ]
}

struct Side {
    node: Node,
    peer: Option<Peer>,
    memory: ExposedMemory,
    /// The address of the buffer of each request in flight, by tag.
    owed: BTreeMap<u64, usize>,
    forgotten: usize,
}

#[derive(Default)]
struct History {
    last_tag: u64,
    /// Memory that was zeroed when it was revoked, and that nothing may touch again.
    revoked: Vec<Pages>,
    revoking: Vec<Revoking>,
    has_forgotten: bool,
}

fn account(owed: &mut BTreeMap<u64, usize>, completion: &Completion) {
    let buffer = completion.buffer().unwrap();
    assert_eq!(owed.remove(&completion.tag()), Some(buffer.as_ptr().addr()), "{completion:?}");
    if completion.operation() == Operation::Receive {
        // A message is its length's low byte throughout.
        assert!(buffer.iter().all(|&byte| byte == buffer.len() as u8), "{completion:?}");
    }
}

fn expose(node: &Node) -> ExposedMemory {
    ExposedMemory::new(&node.domain, 4096, Access::REMOTE_READ_WRITE).unwrap()
}

impl Side {
    fn new(node: Node) -> Self {
        Self { memory: expose(&node), node, peer: None, owed: BTreeMap::new(), forgotten: 0 }
    }

    fn peer(&mut self, other: &Self) -> Peer {
        self.peer.get_or_insert_with(|| self.node.add(&other.node)).clone()
    }

    fn post(&mut self, other: &Self, operation: Operation, len: usize, tag: u64) {
        let Ok(buffer) = self.node.pool.take_copy(&vec![len as u8; len]) else { return };
        let (address, peer) = (buffer.as_ptr().addr(), self.peer(other));
        let descriptor = other.node.domain.describe(&other.memory).unwrap();
        let remote = self.node.domain.import_region(&descriptor).unwrap().slice(..len).unwrap();
        let endpoint = &mut self.node.endpoint;
        let posted = match operation {
            Operation::Send => endpoint.post_send(&peer, buffer, tag),
            Operation::Write => endpoint.post_write(&peer, buffer, remote, tag),
            Operation::Read => endpoint.post_read(&peer, buffer, remote, tag),
            _ => endpoint.post_recv(buffer, tag),
        };
        if posted.err().and_then(Refused::into_inner).is_none() {
            self.owed.insert(tag, address);
        }
    }

    fn batch(&mut self, other: &Self, tags: impl Iterator<Item = u64>, submit: bool) {
        let peer = self.peer(other);
        let (mut batch, mut staged) = (self.node.endpoint.batch(), BTreeMap::new());
        for tag in tags {
            let Ok(buffer) = self.node.pool.take_copy(&[1]) else { break };
            let address = buffer.as_ptr().addr();
            let added = if tag % 3 == 0 {
                batch.post_recv(buffer, tag)
            } else {
                batch.post_send(&peer, buffer, tag)
            };
            staged.extend(added.ok().map(|()| (tag, address)));
        }
        if submit {
            for (tag, _) in batch.submit().err().and_then(Refused::into_inner).unwrap_or_default() {
                staged.remove(&tag).unwrap();
            }
            self.owed.extend(staged);
        }
    }

    fn poll(&mut self, most: usize) -> Vec<Completion> {
        let taken: Vec<_> = self.node.cq.poll().into_iter().flatten().take(most).collect();
        taken.iter().for_each(|completion| account(&mut self.owed, completion));
        taken
    }

    fn leave(self, exit: Exit) {
        let Self { node: Node { endpoint, mut cq, pool, .. }, mut owed, forgotten, .. } = self;
        let mut rest = Vec::new();
        match exit {
            Exit::Close => rest = endpoint.close([&mut cq]).unwrap_or_default(),
            Exit::EndpointFirst => drop(endpoint),
            Exit::Forget => return std::mem::forget(endpoint),
            Exit::QueueFirst => {
                drop((cq, endpoint));
                return assert_eq!(pool.available(), BUFFERS - forgotten);
            }
        }
        until(|| {
            rest.extend(cq.poll().into_iter().flatten());
            (rest.len() >= owed.len()).then_some(())
        });
        rest.into_iter().for_each(|completion| account(&mut owed, &completion));
        assert_eq!(pool.available(), BUFFERS - forgotten);
    }
}

impl History {
    fn act(&mut self, network: &Network, action: Action, side: &mut Side, other: &mut Side) {
        self.last_tag += 4;
        let tag = self.last_tag;
        match action {
            Action::Post(operation, len) => side.post(other, operation, len, tag),
            Action::Batch { len, submit } => side.batch(other, (tag..).take(len), submit),
            Action::Cancel => {
                let oldest = side.owed.keys().next().copied().unwrap_or(0);
                let cancelled = side.node.endpoint.cancel_recv(oldest);
                assert!(cancelled.is_ok() || network.provider == Provider::Direct);
            }
            Action::Poll { most } => drop(side.poll(most)),
            Action::Inject(fault) => drop(network.mock().inject(fault)),
            Action::Advance => network.mock().advance(Duration::from_millis(200)),
            Action::DropPeer => side.peer = None,
            Action::Revoke => {
                let old = std::mem::replace(&mut side.memory, expose(&side.node));
                self.keep(old.revoke());
            }
            Action::ForgetCompletion => {
                let taken = side.poll(1);
                side.forgotten += taken.len();
                self.has_forgotten |= !taken.is_empty();
                taken.into_iter().for_each(std::mem::forget);
            }
            Action::Restart(exit) => {
                let successor = Side::new(Node::new(side.node.domain.clone()));
                std::mem::replace(side, successor).leave(exit);
                self.has_forgotten |= exit == Exit::Forget;
                other.peer = None;
                std::mem::take(&mut self.revoking).into_iter().for_each(|it| self.keep(it.retry()));
            }
        }
    }

    fn keep(&mut self, revoked: Result<Pages, Revoking>) {
        match revoked {
            Ok(mut pages) => {
                pages.fill(0);
                self.revoked.push(pages);
            }
            Err(revoking) => self.revoking.push(revoking),
        }
    }
}

proptest! {
    #![proptest_config(ProptestConfig {
        failure_persistence: None,
        rng_seed: RngSeed::Fixed(1),
        ..ProptestConfig::default()
    })]

    #[test]
    fn every_buffer_comes_back_once(
        fabric in select(&FABRICS[..]),
        seed: u64,
        actions in prop::collection::vec((any::<bool>(), action()), 0..150),
    ) {
        let network = Network::on(fabric, Mock::builder().hostile(seed));
        let [mut a, mut b] = [0, 1].map(|index| Side::new(network.node(index)));
        let mut history = History::default();
        for (is_a, action) in actions {
            let (side, other) = if is_a { (&mut a, &mut b) } else { (&mut b, &mut a) };
            history.act(&network, action, side, other);
        }
        a.leave(Exit::Close);
        network.mock().run();
        b.leave(Exit::EndpointFirst);
        prop_assert!(history.revoked.iter().all(|pages| **pages == [0; 4096]));
        if history.has_forgotten {
            network.mock().take_leaks();
        } else {
            prop_assert!(history.revoking.into_iter().all(|revoking| revoking.retry().is_ok()));
        }
    }
}
