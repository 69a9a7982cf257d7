//! The TCP connection over which two ends exchange their descriptors.

use std::io::{self, Read, Write};
use std::net::{Ipv4Addr, SocketAddr, TcpListener, TcpStream, ToSocketAddrs};
use std::time::{Duration, Instant};

use crate::Result;

const MAX_MESSAGE_LEN: usize = u16::MAX as usize;
/// How long a client waits for its server to start, and either end for the other's message.
const PATIENCE: Duration = Duration::from_secs(60);

/// Which ends of an example run in this process.
#[derive(Clone, Copy, Debug, Default)]
pub enum Role {
    /// Both, on two threads.
    #[default]
    Both,
    /// The server.
    Listen(SocketAddr),
    /// The client.
    Connect(SocketAddr),
}

impl Role {
    /// Resolves `HOST:PORT`.
    pub fn address(text: &str) -> Result<SocketAddr> {
        let mut found = text.to_socket_addrs().map_err(|error| format!("{text}: {error}"))?;
        Ok(found.next().ok_or_else(|| format!("{text} has no address"))?)
    }

    /// Opens the server's end, the client's end, or both.
    pub fn open(self) -> Result<(Option<Channel>, Option<Channel>)> {
        let accept = |listener: TcpListener| Channel::new(listener.accept()?.0).map(Some);
        Ok(match self {
            Self::Both => {
                let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?;
                let client = Channel::connect(listener.local_addr()?)?;
                (accept(listener)?, Some(client))
            }
            Self::Listen(address) => {
                let listener =
                    TcpListener::bind(address).map_err(|error| format!("{address}: {error}"))?;
                println!("listening on {}", listener.local_addr()?);
                (accept(listener)?, None)
            }
            Self::Connect(address) => (None, Some(Channel::connect(address)?)),
        })
    }
}

/// One end of a connection that carries messages of up to 65,535 bytes.
#[derive(Debug)]
pub struct Channel(TcpStream);

impl Channel {
    fn new(stream: TcpStream) -> Result<Self> {
        stream.set_nodelay(true)?;
        stream.set_read_timeout(Some(PATIENCE))?;
        Ok(Self(stream))
    }

    fn connect(address: SocketAddr) -> Result<Self> {
        let start = Instant::now();
        loop {
            match TcpStream::connect(address) {
                Err(error)
                    if error.kind() == io::ErrorKind::ConnectionRefused
                        && start.elapsed() < PATIENCE / 6 =>
                {
                    std::thread::sleep(Duration::from_millis(20));
                }
                connected => {
                    return Self::new(connected.map_err(|error| format!("{address}: {error}"))?);
                }
            }
        }
    }

    /// This end's address, and the other's.
    pub fn addresses(&self) -> Result<(SocketAddr, SocketAddr)> {
        Ok((self.0.local_addr()?, self.0.peer_addr()?))
    }

    /// The server's port, and whether the other end is on this host.
    pub fn meeting_place(&self, is_server: bool) -> Result<(u16, bool)> {
        let (ours, theirs) = self.addresses()?;
        let is_local = theirs.ip().is_loopback() || theirs.ip() == ours.ip();
        Ok((if is_server { ours.port() } else { theirs.port() }, is_local))
    }

    /// The address of this host that the other end reached.
    pub fn local_ip(&self) -> Result<std::net::IpAddr> {
        Ok(self.0.local_addr()?.ip())
    }

    /// Gives the other end `ours`, and waits for its own.
    pub fn swap(&mut self, ours: &[u8]) -> Result<Vec<u8>> {
        Ok(self.send(ours).and_then(|()| self.receive()).map_err(gone)?)
    }

    /// Gives the other end a message.
    pub fn send(&mut self, ours: &[u8]) -> io::Result<()> {
        if ours.len() > MAX_MESSAGE_LEN {
            return Err(io::Error::other("the message is too long for the side channel"));
        }
        self.0.write_all(&[&(ours.len() as u16).to_be_bytes(), ours].concat())
    }

    /// Waits for the other end's next message.
    pub fn receive(&mut self) -> io::Result<Vec<u8>> {
        let mut len = [0; 2];
        self.0.read_exact(&mut len)?;
        let mut theirs = vec![0; u16::from_be_bytes(len).into()];
        self.0.read_exact(&mut theirs).map(|()| theirs)
    }

    /// Waits until the other end has come this far too.
    pub fn meet(&mut self) -> Result {
        self.swap(&[]).map(drop)
    }

    /// As [`meet`](Self::meet), however long the other end takes.
    pub fn meet_eventually(&mut self) -> Result {
        self.0.set_read_timeout(None)?;
        self.meet()?;
        Ok(self.0.set_read_timeout(Some(PATIENCE))?)
    }

    /// As [`meet`](Self::meet), repeating `work` meanwhile. Both ends may use either.
    pub fn meet_while(&mut self, mut work: impl FnMut() -> Result) -> Result {
        self.send(&[]).map_err(gone)?;
        while !self.has_news()? {
            work()?;
        }
        Ok(self.receive().map(drop).map_err(gone)?)
    }

    /// Whether the other end has sent a message or hung up.
    pub fn has_news(&self) -> Result<bool> {
        self.0.set_nonblocking(true)?;
        let peeked = self.0.peek(&mut [0]);
        self.0.set_nonblocking(false)?;
        Ok(!peeked.is_err_and(|error| error.kind() == io::ErrorKind::WouldBlock))
    }
}

fn gone(error: io::Error) -> String {
    format!("the other end has gone: {error}")
}

/// Runs the ends that this process has, each on a thread, and gives what the client gave.
pub fn run_ends<T>(
    server: Option<impl FnOnce() -> Result + Send>,
    client: Option<impl FnOnce() -> Result<T>>,
) -> Result<Option<T>> {
    let (served, called) = std::thread::scope(|scope| {
        let served = scope.spawn(|| server.map_or(Ok(()), |serve| serve()));
        let called = client.map(|call| call()).transpose();
        (served.join(), called)
    });
    match (served.map_err(|_| "the server panicked")?, called) {
        (Err(server), Err(client)) => Err(format!("{client}; other end: {server}").into()),
        (served, called) => served.and(called),
    }
}
