//! Breaks an RDMA stream, and shows the client fall back to TCP and return after the cooldown.

#![forbid(unsafe_code)]

use std::io;
use std::net::SocketAddr;
use std::num::NonZeroUsize;
use std::process::ExitCode;
use std::time::{Duration, Instant};

use rdma_examples::{Arguments, Devices, Fabric, Result, Selection};
use rdma_mock::{Fault, Status};
use rdma_transport::{Class, Listener, Stage, Stream, Transport};
use tokio::io::{AsyncReadExt, AsyncWriteExt};

const USAGE: &str = "\
Usage: recovery [OPTIONS]

  --fabric verbs|urma|efa  Only this fabric (default: each in turn)
  --size BYTES             The size of each request (default 1048576)
  --cooldown MILLISECONDS  How long a peer cools down (default 300; the library's is 5000)

It runs on the mock, which can make a send fail.";

const CLIENT: usize = 0;
const SERVER: usize = 1;

fn main() -> ExitCode {
    rdma_examples::run(USAGE, recovery)
}

fn recovery(mut arguments: Arguments) -> Result {
    let mut selection = Selection { mock: true, ..Selection::default() };
    let (mut size, mut cooldown) = (1 << 20, Duration::from_millis(300));
    while let Some(word) = arguments.next_word()? {
        match word.as_str() {
            "--size" => size = arguments.value::<NonZeroUsize>()?.get(),
            "--cooldown" => cooldown = Duration::from_millis(arguments.value::<u32>()?.into()),
            "--fabric" => selection.parse(&mut arguments)?,
            _ => return arguments.unknown(),
        }
    }
    let devices = Devices::new(selection);
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    for fabric in devices.fabrics()? {
        runtime.block_on(story(&devices, fabric, size, cooldown))?;
    }
    Ok(())
}

async fn story(devices: &Devices, fabric: Fabric, size: usize, cooldown: Duration) -> Result {
    let (ours, theirs) = (devices.transport(fabric, CLIENT)?, devices.transport(fabric, SERVER)?);
    println!("{fabric}: requests of {size} bytes from {}", ours.description);
    let listener = Listener::bind("127.0.0.1:0", &Transport::new(theirs.device)?).await?;
    let transport = Transport::new(ours.device.cooldown(cooldown).histograms(true))?;
    let (server, start) = (listener.local_addr(), Instant::now());
    let mut client = Client { transport, server, stream: None, size, start, requests: 0 };
    let serving = tokio::spawn(serve(listener, size));

    client.request().await?;
    for (culprit, name) in [(CLIENT, "client"), (SERVER, "server")] {
        client.say(&format!("-- a send of the {name}'s is about to fail"));
        devices.mock()?.inject(Fault::complete_send(Status::RetryExceeded).on_device(culprit));
        client.request().await?;
        client.request().await?;

        let left = client.transport.policy().cooldown_left(server, Instant::now());
        tokio::time::sleep(left.unwrap_or_default()).await;
        client
            .say("-- the cooldown is over: the TCP connection still serves, and a new one is made");
        client.request().await?;
        client.stream = None;
        client.request().await?;
    }
    serving.abort();
    let stats = client.transport.stats();
    println!("\n{}\n{}", stats.counters(), stats.latencies());
    Ok(())
}

/// Answers each request with its own bytes.
async fn serve(listener: Listener, size: usize) -> io::Result<()> {
    loop {
        let (mut stream, _) = listener.accept().await?;
        tokio::spawn(async move {
            let mut request = vec![0; size];
            while stream.read_exact(&mut request).await.is_ok()
                && stream.write_all(&request).await.is_ok()
            {}
        });
    }
}

/// Keeps one connection, and dials again after an error. That is all that recovery asks of it.
struct Client {
    transport: Transport,
    server: SocketAddr,
    stream: Option<Stream>,
    size: usize,
    start: Instant,
    requests: usize,
}

impl Client {
    async fn request(&mut self) -> Result {
        let mut stream = match self.stream.take() {
            Some(stream) => stream,
            None => Stream::connect(self.server, &self.transport).await?,
        };
        self.requests += 1;
        let request: Vec<_> =
            (self.requests..).take(self.size).map(|at| (at % 251) as u8).collect();
        let (mut reply, started) = (vec![0; self.size], Instant::now());
        let exchange = async {
            stream.write_all(&request).await?;
            stream.read_exact(&mut reply).await
        };
        let outcome = exchange.await;
        let heading = format!("request {} on {:<5}", self.requests, stream.fabric());
        if let Err(error) = outcome {
            self.say(&format!("{heading} FAILED: {error}"));
            return Ok(());
        } else if reply != request {
            return Err("a reply has wrong bytes".into());
        }
        let label = if stream.fabric().is_rdma() { "on RDMA" } else { "on TCP" };
        self.transport.stats().record(Stage::Request, Class::Label(label), started.elapsed());
        let why = stream.fallback().map(|fallback| format!(" ({fallback})")).unwrap_or_default();
        self.say(&format!("{heading} ok, every byte checked{why}"));
        self.stream = Some(stream);
        Ok(())
    }

    fn say(&self, what: &str) {
        println!("{:>7.3} s  {what}", self.start.elapsed().as_secs_f64());
    }
}
