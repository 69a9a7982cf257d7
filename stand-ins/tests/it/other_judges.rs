//! More of Debian's programs, each of which uses the libraries in a way of its own.

use std::process::Command;

use crate::harness::*;

/// The modules of rdma-core's test suite that need no vendor's device and no network interface.
const MODULES: &str =
    "addr atomic cq cq_events cqex device fork mr odp pd qp qpex relaxed_ordering";

dist_tests! {
    rdma_cores_own_tests {
        let folder = tempfile::tempdir().unwrap();
        let unpack = "cp -r /usr/share/doc/rdma-core/tests . && gunzip tests/*.gz";
        outcome(Command::new("sh").args(["-c", unpack]).current_dir(&folder)).expect(0, "");
        // Two of its cases expect a reset to purge completions, as ConnectX does.
        let mut suite = run(&["--profile", "mlx5"]);
        suite.args(["/usr/bin/python3", "tests/run_tests.py", "--dev", "mock0", "--gid", "1"]);
        suite.args(MODULES.split(' ').map(|module| format!("test_{module}")));
        let result = outcome(suite.current_dir(&folder));
        result.expect(0, "\nOK");
        // It skips what a device refuses, so a mock that refused everything would pass.
        let count = |before: &str| -> u32 {
            let mut words = result.text.rsplit(before).next().unwrap().split([' ', ')']);
            words.next().unwrap().parse().unwrap()
        };
        assert!(count("\nRan ") - count("skipped=") >= 100, "{}", result.text);
    }
}
