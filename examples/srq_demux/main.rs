//! An echo server for a thousand connections on one shared receive queue and one completion queue.
//!
//! One thread accepts connections while another serves those that are open.

#![forbid(unsafe_code)]

mod clients;
mod server;

use std::num::NonZeroU32;
use std::process::ExitCode;
use std::time::Instant;

use rdma_examples::{Arguments, Devices, Fabric, Result, Selection};

const USAGE: &str = "\
Usage: srq_demux [OPTIONS]

  --device NAME        This verbs device of the system, or an error
  --mock               The mock, even if the system has a device
  --connections COUNT  How many clients (default 1000)
  --messages COUNT     How many messages each sends (default 20)";

fn main() -> ExitCode {
    rdma_examples::run(USAGE, srq_demux)
}

fn srq_demux(mut arguments: Arguments) -> Result {
    let mut selection = Selection::default();
    let (mut connections, mut messages) = (1000, 20);
    while let Some(word) = arguments.next_word()? {
        match word.as_str() {
            "--connections" => connections = arguments.value::<NonZeroU32>()?.get(),
            "--messages" => messages = arguments.value::<NonZeroU32>()?.get(),
            _ => selection.parse(&mut arguments)?,
        }
    }
    if selection.provider.is_some()
        || selection.fabric.is_some_and(|fabric| fabric != Fabric::Verbs)
    {
        return Err("this example runs on verbs only".into());
    }
    let devices = Devices::new(selection);
    let [ours, theirs] = [devices.verbs(0)?, devices.verbs(1)?];
    println!("{connections} connections to {}", ours.description);

    let (server, acceptor) = server::start(&ours.device, connections)?;
    let start = Instant::now();
    let echoed = std::thread::scope(|scope| {
        let serving = scope.spawn(|| server.serve());
        // The server stops when the acceptor is dropped.
        let called = clients::run(&theirs.device, acceptor, connections, messages);
        serving
            .join()
            .map_err(|_| "the server panicked")?
            .and_then(|echoed| called.map(|()| echoed))
    })?;
    if echoed.len() != connections as usize || echoed.iter().any(|count| *count != messages) {
        return Err("a message was counted for the wrong connection".into());
    }
    println!("each had its own {messages} messages echoed, in {:.2?}", start.elapsed());
    Ok(())
}
