//! Random posts, polls, faults, drops and forgets on a hostile fabric. Every buffer must come back
//! once or be leaked on purpose, and the checker must stay silent.

use std::collections::BTreeMap;
use std::time::Duration;

use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::RngSeed;

use crate::support::*;

#[derive(Clone, Debug)]
enum Action {
    Post { operation: Operation, len: usize, signalled: bool },
    Batch { len: u64, submit: bool },
    Poll { most: usize },
    Inject(Fault),
    Advance,
    Revoke,
    ForgetCompletion,
    Reconnect(Exit),
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Exit {
    Close,
    Drop,
    Drain,
    Reset,
    Forget,
}

fn action() -> impl Strategy<Value = Action> {
    use {Exit::*, Operation::*};
    let faults = vec![
        Fault::complete_send(Status::RemoteAccess),
        Fault::complete_receive(Status::Fatal),
        Fault::refuse_posts().nth(2),
        Fault::drop_acks().times(9),
        Fault::drop_messages().times(2),
        Fault::partition(0, 1),
        Fault::heal(),
    ];
    let exits = [[Close, Drop, Drain, Reset].repeat(3), vec![Forget]].concat();
    prop_oneof![
        16 => (select(vec![Send, Receive, Receive, Write, Read]), 0..=SIZE, any::<bool>())
            .prop_map(|(operation, len, signalled)| Action::Post { operation, len, signalled }),
        2 => (0..4u64, any::<bool>()).prop_map(|(len, submit)| Action::Batch { len, submit }),
        8 => (0..6usize).prop_map(|most| Action::Poll { most }),
        1 => select(faults).prop_map(Action::Inject),
        2 => select(vec![Action::Advance, Action::Advance, Action::Revoke, Action::ForgetCompletion]),
        2 => select(exits).prop_map(Action::Reconnect),
    ]
}

struct Side {
    qp: Option<QueuePair>,
    shared: Option<SharedReceiveQueue>,
    host: Host,
    memory: (ExposedMemory, RemoteRegion),
    /// By tag: the buffer's address, and the connection unless it is a shared receive.
    owed: BTreeMap<u64, (usize, Option<ConnectionId>)>,
    /// Queue pairs that were forgotten, whose requests may never come back.
    abandoned: Vec<ConnectionId>,
    forgotten: usize,
    /// Zeroed when it was revoked, and never to be touched again.
    revoked: Vec<Pages>,
}

impl Side {
    fn new(host: Host, is_shared: bool) -> Self {
        let shared = is_shared.then(|| SharedReceiveQueue::new(&host.domain, DEPTH).unwrap());
        let memory = host.expose(SIZE, Access::REMOTE_READ_WRITE);
        let (owed, abandoned, revoked) = Default::default();
        Self { qp: None, shared, host, memory, owed, abandoned, forgotten: 0, revoked }
    }

    fn account(&mut self, completion: &Completion) {
        let buffer = completion.buffer().unwrap();
        let (address, connection) =
            self.owed.remove(&completion.tag()).expect("it came back twice");
        assert_eq!(address, buffer.as_ptr().addr(), "{completion:?}");
        assert!(connection.is_none_or(|id| id == completion.connection()), "{completion:?}");
        if completion.operation() == Operation::Receive {
            // A message is its length's low byte throughout.
            assert!(buffer.iter().all(|&byte| byte == buffer.len() as u8), "{completion:?}");
        }
    }

    fn post(&mut self, remote: RemoteSlice, operation: Operation, options: SendOptions, tag: u64) {
        let Ok(buffer) = self.host.pool.take_copy(&vec![remote.len() as u8; remote.len()]) else {
            return;
        };
        let (address, qp) = (buffer.as_ptr().addr(), self.qp.as_mut().unwrap());
        let (posted, connection) = match (operation, &mut self.shared) {
            (Operation::Send, _) => (qp.post_send_with(buffer, tag, &options), Some(qp.id())),
            (Operation::Write, _) => {
                (qp.post_write_with(buffer, remote, tag, &options), Some(qp.id()))
            }
            (Operation::Read, _) => {
                (qp.post_read_with(buffer, remote, tag, &options), Some(qp.id()))
            }
            (_, Some(shared)) => (shared.post_recv(buffer, tag), None),
            (_, None) => (qp.post_recv(buffer, tag), Some(qp.id())),
        };
        if posted.err().and_then(Refused::into_inner).is_none() {
            self.owed.insert(tag, (address, connection));
        }
    }

    fn batch(&mut self, tags: std::ops::Range<u64>, submit: bool) {
        let qp = self.qp.as_mut().unwrap();
        let (id, mut batch, mut staged) = (qp.id(), qp.batch(), BTreeMap::new());
        for (tag, buffer) in tags.map_while(|tag| Some((tag, self.host.pool.take_copy(&[1]).ok()?)))
        {
            let address = buffer.as_ptr().addr();
            let added = match tag % 3 {
                0 => batch.post_recv(buffer, tag),
                odd => batch.post_send_with(buffer, tag, &PLAIN.signalled(odd == 1)),
            };
            staged.extend(added.ok().map(|()| (tag, (address, Some(id)))));
        }
        if submit {
            for (tag, _) in batch.submit().err().and_then(Refused::into_inner).unwrap_or_default() {
                staged.remove(&tag).unwrap();
            }
            self.owed.extend(staged);
        }
    }

    fn poll(&mut self, most: usize) -> Vec<Completion> {
        let taken: Vec<_> = self.host.cq.poll().unwrap().take(most).collect();
        taken.iter().for_each(|completion| self.account(completion));
        taken
    }

    /// Ends the queue pair, and gives the next.
    fn renew(&mut self, exit: Exit) -> QueuePair<Rc, Init> {
        let (queues, mut next) = ([&mut self.host.cq], None);
        let completions = match (self.qp.take(), exit) {
            (Some(qp), Exit::Close) => qp.close(queues).unwrap(),
            (Some(mut qp), Exit::Drain) => qp.drain(queues).unwrap(),
            (Some(qp), Exit::Reset) => {
                let (fresh, completions) = qp.reset(queues).unwrap();
                next = Some(fresh);
                completions
            }
            (Some(qp), Exit::Forget) => {
                self.abandoned.push(qp.id());
                std::mem::forget(qp);
                Vec::new()
            }
            _ => Vec::new(),
        };
        completions.iter().for_each(|completion| self.account(completion));
        let builder = self.shared.iter().fold(self.host.builder(), QueuePairBuilder::receive_queue);
        next.unwrap_or_else(|| builder.build().unwrap())
    }

    fn revoke(&mut self) {
        let (old, _) =
            std::mem::replace(&mut self.memory, self.host.expose(SIZE, Access::REMOTE_READ_WRITE));
        let mut pages = old.revoke().unwrap();
        pages.fill(0);
        self.revoked.push(pages);
    }

    /// Gives whether anything was leaked on purpose.
    fn finish(mut self) -> bool {
        self.qp = None;
        let queue = self.host.cq.handle();
        until(|| {
            self.poll(usize::MAX);
            let is_lost = |id: &Option<_>| id.is_none_or(|id| self.abandoned.contains(&id));
            self.owed.values().all(|(_, id)| is_lost(id))
                && (!self.abandoned.is_empty() || queue.unreserved() == queue.capacity())
        });
        self.poll(usize::MAX);
        if let (Some(shared), []) = (self.shared.take(), &self.abandoned[..]) {
            assert_eq!(
                shared.close([&mut self.host.cq]).unwrap().len(),
                std::mem::take(&mut self.owed).len()
            );
        }
        assert_eq!(self.host.pool.available(), BUFFERS - self.forgotten - self.owed.len());
        assert!(self.revoked.iter().all(|pages| pages.iter().all(|&byte| byte == 0)));
        self.forgotten > 0 || !self.abandoned.is_empty()
    }
}

fn reconnect(side: &mut Side, other: &mut Side, exit: Exit) {
    let [ours, theirs] = connect(side.renew(exit), other.renew(Exit::Drop));
    (side.qp, other.qp) = (Some(ours), Some(theirs));
}

fn run(profile: Profile, seed: u64, actions: Vec<(bool, Action)>) {
    let network = Network::mock(Fabric::builder().profile(profile).hostile(seed));
    let mut hosts = network.hosts();
    // Without descriptors, since a forgotten queue pair would keep them.
    hosts.iter_mut().for_each(|host| host.cq = CompletionQueue::new(host.context(), 1024).unwrap());
    let [client, server] = hosts;
    let (mut client, mut server) = (Side::new(client, false), Side::new(server, true));
    reconnect(&mut client, &mut server, Exit::Drop);
    for (tag, (is_client, action)) in (0..).step_by(4).zip(actions) {
        let (side, other) =
            if is_client { (&mut client, &mut server) } else { (&mut server, &mut client) };
        match action {
            Action::Post { operation, len, signalled } => {
                side.post(
                    other.memory.1.slice(..len).unwrap(),
                    operation,
                    PLAIN.signalled(signalled),
                    tag,
                );
            }
            Action::Batch { len, submit } => side.batch(tag..tag + len, submit),
            Action::Poll { most } => drop(side.poll(most)),
            Action::Inject(fault) => drop(network.fabric().inject(fault)),
            Action::Advance => network.fabric().advance(Duration::from_millis(700)),
            Action::Revoke => side.revoke(),
            Action::ForgetCompletion => {
                side.forgotten += side.poll(1).into_iter().map(std::mem::forget).count()
            }
            Action::Reconnect(exit) => reconnect(side, other, exit),
        }
    }
    if client.finish() | server.finish() {
        network.fabric().take_leaks();
    }
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::with_cases(150) })]

    #[test]
    fn every_buffer_comes_back_once(
        profile in select(vec![Profile::Strict, Profile::Mlx5, Profile::Rxe]),
        seed in any::<u64>(),
        actions in prop::collection::vec((any::<bool>(), action()), 0..120),
    ) {
        run(profile, seed, actions);
    }
}
