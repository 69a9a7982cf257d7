//! Scenarios of the transport's streams, and of their recovery from a failed send.

use std::net::SocketAddr;
use std::time::Duration;

use rdma_examples::Result;
use rdma_transport::{Fabric, FallbackReason, Listener, Polling, Stream, Transport};
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use crate::requests::{PATIENCE, ensure, pattern};
use crate::site::Site;
use crate::talk::Talk;
use crate::{Script, sabotage};

pub const ALL: [(&str, Script); 4] = [
    ("a stream, with events", |site, talk| run(site, talk, Polling::events(), echo)),
    ("a stream, with polling", |site, talk| run(site, talk, Polling::interval(), echo)),
    ("recovery from the client's send", |site, talk| {
        run(site, talk, Polling::events(), async |host| recover(host, false).await)
    }),
    ("recovery from the server's send", |site, talk| {
        run(site, talk, Polling::interval(), async |host| recover(host, true).await)
    }),
];

const REQUEST: usize = 256 << 10;

struct Host<'a, 'b> {
    transport: Transport,
    /// Both ends have one, and only the server's is used.
    listener: Listener,
    server: SocketAddr,
    fabric: Fabric,
    talk: &'a mut Talk<'b>,
}

fn run(
    site: &Site,
    talk: &mut Talk,
    polling: Polling,
    script: impl AsyncFnOnce(&mut Host) -> Result<String>,
) -> Result<String> {
    let (config, fabric) = site.transport();
    // Few buffers, to fit a small locked-memory limit.
    let config = config.polling(polling).receive_buffers(48).send_buffers(32).window(256 << 10);
    let config = config
        .cooldown(Duration::from_secs(3600))
        .handshake_timeout(PATIENCE)
        .greeting_timeout(PATIENCE);
    let play = async {
        let (transport, (ours, theirs)) = (Transport::new(config)?, talk.addresses()?);
        let listener = Listener::bind(SocketAddr::new(ours.ip(), 0), &transport).await?;
        let port = talk.swap(&listener.local_addr().port().to_be_bytes())?;
        let server = SocketAddr::new(theirs.ip(), u16::from_be_bytes(port[..].try_into()?));
        let mut host = Host { transport, listener, server, fabric, talk };
        let seen = script(&mut host).await?;
        host.meet().await.map(|()| seen)
    };
    // On one thread, so that a sabotaged send is this end's.
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let seen = runtime.block_on(async { tokio::time::timeout(PATIENCE, play).await });
    sabotage::fail_send(0);
    seen.map_err(|_| "it hung")?
}

impl Host<'_, '_> {
    /// Waits for the other end, while the transport's tasks run.
    async fn meet(&mut self) -> Result {
        self.talk.tell(&[])?;
        while !self.talk.has_news()? {
            tokio::time::sleep(Duration::from_millis(1)).await;
        }
        self.talk.hear().map(drop)
    }

    /// Connects on `fabric`, and has the server echo `len` bytes.
    async fn request(&mut self, fabric: Fabric, len: usize) -> Result<Stream> {
        self.meet().await?;
        let (bytes, mut read) = (pattern(len), vec![0; len]);
        let mut stream = match self.talk.is_server {
            true => self.listener.accept().await?.0,
            false => Stream::connect(self.server, &self.transport).await?,
        };
        let (got, why) = (stream.fabric(), stream.fallback());
        ensure(got == fabric, &format!("the stream is on {got} and not on {fabric}: {why:?}"))?;
        for sends in [!self.talk.is_server, self.talk.is_server] {
            if sends {
                stream.write_all(&bytes).await?;
                stream.flush().await?;
            } else {
                stream.read_exact(&mut read).await?;
            }
        }
        ensure(read == bytes, "the bytes have changed")?;
        self.meet().await.map(|()| stream)
    }
}

async fn echo(host: &mut Host<'_, '_>) -> Result<String> {
    let mut stream = host.request(host.fabric, 2 << 20).await?;
    stream.shutdown().await?;
    ensure(stream.read(&mut [0]).await? == 0, "bytes came after the end")?;
    host.meet().await.map(|()| String::new())
}

/// One request is lost, TCP serves during the cooldown, and RDMA after it.
async fn recover(host: &mut Host<'_, '_>, server_fails: bool) -> Result<String> {
    let (mut stream, bytes) = (host.request(host.fabric, REQUEST).await?, pattern(REQUEST));
    if host.talk.is_server == server_fails {
        sabotage::fail_send(2);
        let written = stream.write_all(&bytes).await.and(stream.flush().await);
        ensure(written.is_err(), "the writer was not told of the failure")?;
    } else {
        let mut read = Vec::new();
        ensure(stream.read_to_end(&mut read).await.is_err(), "the reader saw a clean end")?;
        ensure(bytes.starts_with(&read), "the reader got bytes from beyond the failure")?;
    }
    drop(stream);

    let reason = host.request(Fabric::Tcp, REQUEST).await?.fallback().map(|it| it.reason());
    ensure(reason == Some(FallbackReason::CoolingDown), &format!("TCP was chosen for {reason:?}"))?;
    host.transport.policy().set_cooldown(Duration::ZERO);
    host.request(host.fabric, REQUEST).await?;
    Ok("one request lost, then TCP, then RDMA".into())
}
