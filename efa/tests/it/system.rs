//! The real libfabric as a guest in the process.

use std::process::Command;

use efa::*;

use crate::support::*;

fn handlers() -> [usize; 6] {
    use libc::{SIGABRT, SIGBUS, SIGILL, SIGINT, SIGSEGV, SIGTERM};
    // SAFETY: the call only reads the disposition, and zeros are a valid `sigaction`.
    [SIGINT, SIGTERM, SIGSEGV, SIGBUS, SIGILL, SIGABRT].map(|signal| unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        libc::sigaction(signal, std::ptr::null(), &mut action);
        action.sa_sigaction
    })
}

#[test]
#[ignore = "needs libfabric"]
fn signal_handlers_are_put_back() {
    const IS_ALONE: &str = "EFA_TEST_IS_ALONE";
    if std::env::var_os(IS_ALONE).is_none() {
        // The library loads once, so this needs a process of its own.
        let mut test = Command::new(std::env::current_exe().unwrap());
        test.args(["--ignored", "--exact", "system::signal_handlers_are_put_back"]);
        let output = test.env(IS_ALONE, "1").output().unwrap();
        return assert!(String::from_utf8_lossy(&output.stdout).contains("1 passed"), "{output:?}");
    }
    let before = handlers();
    let _nodes = [Provider::Tcp, Provider::Shm].map(|provider| Network::new(provider).node(0));
    assert_eq!(handlers(), before);
}

#[test]
#[ignore = "needs libfabric"]
fn a_provider_that_is_not_audited_needs_unsafe() {
    let loopback = Discovery::new().source_address([127, 0, 0, 1].into());
    let device = loopback.provider("udp;ofi_rxd").first().unwrap();
    assert!(!device.is_audited());
    let error = device.open().unwrap_err();
    assert!(error.to_string().contains("open_unaudited"), "{error}");
    // SAFETY: the domain gets no endpoint, so it has no peers.
    unsafe { device.open_unaudited() }.unwrap();
}

#[test]
#[ignore = "needs libfabric"]
fn only_tcp_has_a_descriptor_to_sleep_on() {
    let has_one = |provider| Network::new(provider).node(0).cq.event_fd().is_some();
    assert_eq!([Provider::Tcp, Provider::Shm].map(has_one), [true, false]);
}

#[test]
#[ignore = "needs libfabric"]
fn an_unknown_provider_has_no_device() {
    let absent = Discovery::new().provider("absent");
    assert!(absent.devices().unwrap().is_empty());
    assert_eq!(absent.first().unwrap_err().kind(), ErrorKind::NoDevice);
}

#[test]
#[ignore = "needs libfabric"]
fn a_peer_in_this_process_is_refused_where_shm_would_crash() {
    let network = Network::new(Provider::Shm);
    let (a, b) = (network.node(0), network.node(1));
    let added = a.endpoint.add_peer(&b.endpoint.descriptor());
    let expected =
        (a.domain.device().library_version() >= (2, 5)).then_some(ErrorKind::Unsupported);
    assert_eq!(added.err().map(|error| error.kind()), expected);
}

on_every_provider!(a_child_can_be_spawned_under_traffic);

fn a_child_can_be_spawned_under_traffic(network: &Network) {
    let mut pair = network.pair();
    for round in 0..5 {
        pair.b.receive(0);
        pair.send(&[round], 0);
        assert!(Command::new("true").status().unwrap().success());
        assert_eq!(bytes_of(&pair.next_b()), [round]);
        pair.next_a().result().unwrap();
    }
}
