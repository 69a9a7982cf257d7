//! Carries messages between the managers of one folder: a Unix socket for each pair that talks, and
//! a thread that sleeps until there is something to do. A socket's end tells of a process's end.

use std::collections::BTreeMap;
use std::fs::File;
use std::hash::{BuildHasher, RandomState};
use std::io::{self, ErrorKind, Read};
use std::os::fd::{AsRawFd, RawFd};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Weak};

use super::Manager;
use super::bell::Bell;
use super::directory::Directory;
use super::message::Message;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) struct Link(u64);

struct Neighbour {
    socket: UnixStream,
    /// Known if we made the connection.
    name: Option<u64>,
    inbox: Vec<u8>,
    /// Sending never blocks, or two busy managers could wait for each other.
    outbox: Vec<u8>,
}

impl Neighbour {
    fn flush(&mut self) {
        let (fd, bytes) = (self.socket.as_raw_fd(), &self.outbox);
        if !bytes.is_empty() {
            // SAFETY: the buffer has this length. A C program may not have SIGPIPE ignored.
            let sent =
                unsafe { libc::send(fd, bytes.as_ptr().cast(), bytes.len(), libc::MSG_NOSIGNAL) };
            self.outbox.drain(..sent.max(0) as usize);
        }
    }

    /// Adds the messages that have come, then `None` if the neighbour has gone or talks nonsense.
    fn receive(&mut self, mut deliver: impl FnMut(Option<Message>)) -> bool {
        let result = self.socket.read_to_end(&mut self.inbox);
        let mut alive = result.is_err_and(|error| error.kind() == ErrorKind::WouldBlock);
        let whole = self.inbox.len() - self.inbox.len() % Message::ENCODED_LEN;
        for bytes in self.inbox.drain(..whole).as_slice().chunks(Message::ENCODED_LEN) {
            match Message::decode(bytes) {
                Some(message) => deliver(Some(message)),
                None => alive = false,
            }
        }
        if !alive {
            deliver(None);
        }
        alive
    }
}

pub(super) struct Exchange {
    pub directory: Directory,
    folder: File,
    name: u64,
    listener: UnixListener,
    bell: Arc<Bell>,
    neighbours: BTreeMap<Link, Neighbour>,
    last_link: u64,
}

/// Goes through the descriptor, because a socket's path may have only 107 bytes.
fn socket_path(folder: &File, name: u64) -> PathBuf {
    format!("/proc/self/fd/{}/cm-{name:016x}", folder.as_raw_fd()).into()
}

impl Exchange {
    pub fn join(path: &Path, manager: Weak<Manager>) -> io::Result<Self> {
        let (folder, name) = (File::open(path)?, RandomState::new().hash_one(std::process::id()));
        let directory = Directory::open(&path.join("cm-ports"), name)?;
        let listener = UnixListener::bind(socket_path(&folder, name))?;
        listener.set_nonblocking(true)?;
        let (bell, neighbours) = (Arc::new(Bell::new()?), BTreeMap::new());
        let exchange = Self { directory, folder, name, listener, bell, neighbours, last_link: 0 };
        let bell = exchange.bell.clone();
        spawn_without_signals(move || serve(&manager, &bell))?;
        Ok(exchange)
    }

    fn add(&mut self, socket: UnixStream, name: Option<u64>) -> Option<Link> {
        socket.set_nonblocking(true).ok()?;
        self.last_link += 1;
        let neighbour = Neighbour { socket, name, inbox: Vec::new(), outbox: Vec::new() };
        self.neighbours.insert(Link(self.last_link), neighbour);
        self.wake();
        Some(Link(self.last_link))
    }

    pub fn link_to(&mut self, name: u64) -> Option<Link> {
        match self.neighbours.iter().find(|(_, neighbour)| neighbour.name == Some(name)) {
            Some((link, _)) => Some(*link),
            None => {
                self.add(UnixStream::connect(socket_path(&self.folder, name)).ok()?, Some(name))
            }
        }
    }

    pub fn send(&mut self, link: Link, message: &Message) {
        let Some(neighbour) = self.neighbours.get_mut(&link) else { return };
        message.encode(&mut neighbour.outbox);
        neighbour.flush();
        if !neighbour.outbox.is_empty() {
            self.wake();
        }
    }

    /// Has the thread look again at the sockets and timers.
    pub fn wake(&self) {
        self.bell.ring();
    }

    /// Does all the input and output that is possible now. `None` ends a link.
    fn pump(&mut self) -> Vec<(Link, Option<Message>)> {
        while let Ok((socket, _)) = self.listener.accept() {
            self.add(socket, None);
        }
        let mut news = Vec::new();
        self.neighbours.retain(|&link, neighbour| {
            neighbour.flush();
            neighbour.receive(|message| news.push((link, message)))
        });
        news
    }

    fn interests(&self) -> Vec<libc::pollfd> {
        let entry = |fd: RawFd, output: bool| {
            let events = libc::POLLIN | if output { libc::POLLOUT } else { 0 };
            libc::pollfd { fd, events, revents: 0 }
        };
        let sockets = self.neighbours.values();
        let sockets = sockets.map(|it| entry(it.socket.as_raw_fd(), !it.outbox.is_empty()));
        sockets
            .chain([self.listener.as_raw_fd(), self.bell.as_raw_fd()].map(|fd| entry(fd, false)))
            .collect()
    }
}

impl Drop for Exchange {
    fn drop(&mut self) {
        _ = std::fs::remove_file(socket_path(&self.folder, self.name));
        self.wake();
    }
}

fn serve(manager: &Weak<Manager>, bell: &Bell) -> Option<()> {
    loop {
        bell.silence();
        let (mut interests, pause) = {
            let manager = manager.upgrade()?;
            let mut state = manager.state();
            for (link, news) in state.exchange.as_mut()?.pump() {
                match news {
                    Some(message) => state.receive(Some(link), message),
                    None => state.lose(link),
                }
            }
            let pause = state.expire();
            (state.exchange.as_ref()?.interests(), pause)
        };
        let timeout = pause.map_or(-1, |pause| pause.as_millis() as i32 + 1);
        // SAFETY: the list has this length.
        unsafe { libc::poll(interests.as_mut_ptr(), interests.len() as libc::nfds_t, timeout) };
    }
}

/// The program's signals are for the program's threads.
fn spawn_without_signals(body: impl FnOnce() -> Option<()> + Send + 'static) -> io::Result<()> {
    // SAFETY: the sets are initialised before they are read.
    unsafe {
        let (mut all, mut before) = std::mem::zeroed();
        libc::sigfillset(&mut all);
        libc::pthread_sigmask(libc::SIG_SETMASK, &all, &mut before);
        let thread = std::thread::Builder::new().name("rdma-mock-cm".into()).spawn(body);
        libc::pthread_sigmask(libc::SIG_SETMASK, &before, std::ptr::null_mut());
        thread.map(drop)
    }
}
