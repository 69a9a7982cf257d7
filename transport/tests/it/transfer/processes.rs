//! A peer in another process, which is killed in the middle of a transfer.

use std::io::{BufRead, BufReader};
use std::net::SocketAddr;
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};

use super::support::*;

const ROLE: &str = "TRANSFER_TEST_PEER";

macro_rules! kinds {
    ($($(#[$attribute:meta])? $name:ident: $kind:ident,)*) => {$(
        #[test]
        $(#[$attribute])?
        fn $name() {
            match std::env::var(ROLE) {
                Ok(orders) => be_the_peer(Kind::$kind, &orders),
                Err(_) => outlive_the_peer(Kind::$kind),
            }
        }
    )*};
}

kinds! {
    verbs: Verbs,
    urma: UrmaCtp,
    efa: Efa,
    #[ignore = "needs Soft-RoCE"] softroce: SoftRoce,
    #[ignore = "needs libfabric"] libfabric: Libfabric,
}

/// This test again, as the peer.
struct Peer(Child);

impl Peer {
    /// Gives it once it has published its segment, with its address.
    fn spawn(
        folder: &Folder,
        listen: SocketAddr,
        lease: Option<(SocketAddr, SegmentId)>,
    ) -> (Self, SocketAddr) {
        let lease =
            lease.map_or(String::new(), |(address, id)| format!("{address}\n{}", u64::from(id)));
        let mut child = Command::new(std::env::current_exe().unwrap())
            .args([
                std::thread::current().name().unwrap(),
                "--exact",
                "--include-ignored",
                "--nocapture",
            ])
            .env(ROLE, format!("{}\n{listen}\n{lease}", folder.0.display()))
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()
            .unwrap();
        let mut lines = BufReader::new(child.stdout.as_mut().unwrap()).lines().map(Result::unwrap);
        let address = lines.find_map(|line| line.split_once("listening at ")?.1.parse().ok());
        (Self(child), address.unwrap())
    }
}

impl Drop for Peer {
    fn drop(&mut self) {
        self.0.kill().and_then(|()| self.0.wait()).unwrap();
    }
}

struct Folder(PathBuf);

impl Drop for Folder {
    fn drop(&mut self) {
        drop(std::fs::remove_dir_all(&self.0));
    }
}

/// Publishes an arena, and floods the lease if it is given one, until it is killed or orphaned.
fn be_the_peer(kind: Kind, orders: &str) {
    let orders: Vec<_> = orders.lines().collect();
    let net = Net::with(kind, Builder::default().shared(orders[0]));
    let transport = Transport::new(net.host(1)).unwrap();
    let engine = Engine::builder(&transport).bind(orders[1].parse().unwrap()).wait().unwrap();
    let [arena, source] = [(); 2].map(|()| engine.allocate(LEN, BOTH).wait().unwrap());
    source.write_at(0, &pattern(LEN)).unwrap();
    let _segment = engine.publish("all", &arena, BOTH).unwrap();
    let _flood = orders.get(2).map(|address| {
        let id = orders[3].parse::<u64>().unwrap().into();
        let remote = engine.open_id(address.parse().unwrap(), id).wait().unwrap();
        remote.submit(Batch::new(vec![Request::put(source.clone(), 0); 3000]).timeout(HELD))
    });
    println!("listening at {}", engine.local_addr());
    drop(std::io::stdin().read_line(&mut String::new()));
}

fn outlive_the_peer(kind: Kind) {
    let folder =
        Folder(std::env::temp_dir().join(format!("transfer-{}-{kind:?}", std::process::id())));
    let net = Net::with(kind, Builder::default().shared(&folder.0));
    let engine = start(net.host(0).cooldown(HELD), |it| it);
    let [source, inbox] = [(); 2].map(|()| engine.allocate(LEN, BOTH).wait().unwrap());
    source.write_at(0, &pattern(LEN)).unwrap();
    let lease = engine.lend([inbox.clone()], BOTH).unwrap();

    let (peer, address) = Peer::spawn(&folder, loopback(), Some((engine.local_addr(), lease.id())));
    let remote = engine.open(address, "all").wait().unwrap();
    let flood =
        remote.submit(Batch::new(vec![Request::put(source.clone(), 0); 3000]).timeout(PATIENCE));
    until(|| flood.bytes_done() > 0 && contents(&inbox.slice(LEN - 1..).unwrap()) != [0]);
    assert_eq!(engine.peers()[0].fabric, Some(net.fabric()), "{:?}", engine.peers());
    drop(peer);

    lease.reclaim().wait().unwrap();
    inbox.write_at(0, &vec![0; LEN]).unwrap();
    let report = flood.wait();
    assert_eq!(report.result().unwrap_err().kind(), ErrorKind::Unreachable);
    report.into_requests().wait().unwrap();
    assert_eq!(count(&engine, Counter::Cooldowns), 1);

    let _successor = Peer::spawn(&folder, address, None);
    assert_eq!(failure(remote.put(&source, 0)), ErrorKind::Stale);
    assert!(contents(&inbox).iter().all(|byte| *byte == 0));
    engine.transport().policy().set_cooldown(Duration::ZERO);
    let fresh = engine.open(address, "all").wait().unwrap();
    succeed(fresh.get(&source, 0));
    assert!(
        contents(&source).iter().all(|byte| *byte == 0),
        "nothing was written into the new process"
    );
    assert_eq!(engine.peers()[0].fabric, Some(net.fabric()), "{:?}", engine.peers());
}
