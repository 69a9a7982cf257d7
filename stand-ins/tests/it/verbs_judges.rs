//! Other people's programs for libibverbs and librdmacm, unmodified.

use crate::harness::*;

fn pingpong(transport: &str) {
    for flags in ["", "-e", "-c"] {
        let program = format!("ibv_{transport}_pingpong -g 0 -p PORT -n 200 {flags}");
        let [client, server] = Shared::new(&["--strict"])
            .pair(&format!("{program} -d mock0"), &format!("{program} -d mock1 127.0.0.1"));
        for outcome in [client, server] {
            outcome.expect_clean("200 iters in");
            assert!(!outcome.text.contains("invalid data"), "{}", outcome.text);
        }
    }
}

fn perftest(operation: &str) {
    for (kind, heading) in [("bw", "BW average"), ("lat", "t_typical")] {
        for flags in ["", "-R"] {
            let program = format!("ib_{operation}_{kind} -F -p PORT -n 200 {flags}");
            // It gives up if the machine is too busy for it to calibrate its clock.
            let miscalibrated =
                |outcome: &Outcome| outcome.text.contains("Correlation coefficient");
            let attempt = || Shared::new(&[]).pair(&program, &format!("{program} 127.0.0.1"));
            let mut attempts = std::iter::repeat_with(attempt).take(20);
            let outcomes = attempts.find(|outcomes| !outcomes.iter().any(miscalibrated));
            let [client, server] = outcomes.expect("the clock was never calibrated");
            println!("{program}");
            client.expect(0, heading);
            server.expect(0, "remote address");
        }
    }
}

dist_tests! {
    ibv_devices {
        let listing = outcome(run(&["--strict"]).arg("ibv_devices"));
        ["mock0", "mock1"].into_iter().for_each(|name| listing.expect_clean(name));
    }
    ibv_devinfo {
        let listing = outcome(run(&["--strict"]).args(["ibv_devinfo", "-v"]));
        ["mock1", "PORT_ACTIVE", "GID[  0]"].into_iter().for_each(|text| listing.expect_clean(text));
    }
    ibv_rc_pingpong { pingpong("rc") }
    ibv_uc_pingpong { pingpong("uc") }
    ibv_ud_pingpong { pingpong("ud") }
    ibv_srq_pingpong { pingpong("srq") }
    ibv_rc_pingpong_with_builders {
        let program = "ibv_rc_pingpong -g 0 -p PORT -n 200 -N";
        judge(program, &format!("{program} 127.0.0.1"), "200 iters in");
    }
    a_changed_receive_buffer_is_a_finding_on_request {
        let program = "ibv_rc_pingpong -g 0 -p PORT -n 2 -c";
        let [client, _] = Shared::new(&["--receives"]).pair(program, &format!("{program} 127.0.0.1"));
        client.expect(0, "BufferChanged");
    }
    ibv_rc_pingpong_by_lid {
        let program = "ibv_rc_pingpong -p PORT -n 200";
        let [client, _] = Shared::new(&["--infiniband"]).pair(program, &format!("{program} -d mock1 127.0.0.1"));
        client.expect_clean("200 iters in");
    }
    ib_send { perftest("send") }
    ib_write { perftest("write") }
    ib_read { perftest("read") }
    ib_atomic { perftest("atomic") }
    rping { judge("rping -s -V -C 20", "rping -c -a 127.0.0.1 -V -v -C 20", "rdma-ping-19") }
    rping_with_its_own_queue_pair_over_ipv6 {
        judge("rping -s -a ::1 -q -V -C 20", "rping -c -a ::1 -q -V -v -C 20", "rdma-ping-19");
    }
    rping_on_iwarp_and_on_a_hostile_fabric {
        for options in [["--strict", "--profile=iwarp"], ["--strict", "--seed=1"]] {
            let outcomes = Shared::new(&options).pair("rping -s -V -C 9", "rping -c -a 127.0.0.1 -V -C 9");
            outcomes.iter().for_each(|outcome| outcome.expect_clean(""));
        }
    }
    ucmatose { judge("ucmatose -c 8", "ucmatose -c 8 -s 127.0.0.2", "return status 0") }
    ucmatose_migrating { judge("ucmatose -m", "ucmatose -m -s 127.0.0.1", "return status 0") }
    rdma_server_and_client { judge("rdma_server", "rdma_client", "end 0") }
    udaddy { judge("udaddy", "udaddy -s 127.0.0.1", "return status 0") }
}
