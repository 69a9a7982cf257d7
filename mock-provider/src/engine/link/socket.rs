//! A link's Unix socket. It hands over the shared memory, wakes the other side, and ends with it.

use std::io;
use std::mem::offset_of;
use std::os::fd::{AsRawFd, OwnedFd, RawFd};
use std::os::unix::net::UnixStream;

use super::wire::VERSION;
use crate::engine::os;

/// A control message with one descriptor.
#[repr(C)]
struct Rights {
    header: libc::cmsghdr,
    fd: RawFd,
}

const RIGHTS_LENGTH: usize = offset_of!(Rights, fd) + size_of::<RawFd>();

pub(super) struct Socket(UnixStream);

impl Socket {
    /// Refuses another user's process.
    pub fn new(stream: UnixStream) -> io::Result<Self> {
        let mut peer = libc::ucred { pid: 0, uid: !0, gid: !0 };
        let (to, mut size) = ((&raw mut peer).cast(), size_of::<libc::ucred>() as libc::socklen_t);
        // SAFETY: `size` bytes are written to `peer`.
        unsafe {
            libc::getsockopt(stream.as_raw_fd(), libc::SOL_SOCKET, libc::SO_PEERCRED, to, &mut size)
        };
        if peer.uid != os::user() {
            return Err(io::Error::other("the other process is another user's"));
        }
        stream.set_nonblocking(true)?;
        Ok(Self(stream))
    }

    pub fn fd(&self) -> RawFd {
        self.0.as_raw_fd()
    }

    /// Sends or receives the version and a descriptor, and gives the length of the control message.
    fn transfer(
        &self,
        call: libc::c_long,
        flags: i32,
        version: &mut [u8; 8],
        rights: &mut Rights,
    ) -> io::Result<usize> {
        let mut bytes =
            libc::iovec { iov_base: version.as_mut_ptr().cast(), iov_len: version.len() };
        // SAFETY: the message is plain data, and describes two buffers that outlive the call.
        unsafe {
            let mut message: libc::msghdr = std::mem::zeroed();
            (message.msg_iov, message.msg_iovlen) = (&mut bytes, 1);
            (message.msg_control, message.msg_controllen) =
                (std::ptr::from_mut(rights).cast(), RIGHTS_LENGTH as _);
            match libc::syscall(call, self.fd(), &mut message, flags) {
                -1 => Err(io::Error::last_os_error()),
                _ => Ok(message.msg_controllen as _),
            }
        }
    }

    pub fn send_memory(&self, file: &OwnedFd) -> io::Result<()> {
        // SAFETY: it is plain data.
        let mut rights: Rights = unsafe { std::mem::zeroed() };
        (rights.header.cmsg_len, rights.fd) = (RIGHTS_LENGTH as _, file.as_raw_fd());
        (rights.header.cmsg_level, rights.header.cmsg_type) = (libc::SOL_SOCKET, libc::SCM_RIGHTS);
        self.transfer(libc::SYS_sendmsg, libc::MSG_NOSIGNAL, &mut { VERSION }, &mut rights)
            .map(drop)
    }

    /// `None` if the other side left without a word.
    pub fn receive_memory(&self) -> io::Result<Option<OwnedFd>> {
        // SAFETY: it is plain data.
        let (mut rights, mut version): (Rights, _) = (unsafe { std::mem::zeroed() }, [0; 8]);
        let length =
            self.transfer(libc::SYS_recvmsg, libc::MSG_CMSG_CLOEXEC, &mut version, &mut rights)?;
        let has_file = length >= RIGHTS_LENGTH && rights.header.cmsg_type == libc::SCM_RIGHTS;
        // SAFETY: the kernel has just made the descriptor.
        match (version, has_file.then(|| unsafe { os::own(rights.fd) })) {
            (VERSION, Some(file)) => file.map(Some),
            (VERSION, None) => Err(io::Error::from_raw_os_error(libc::EMFILE)),
            ([0, ..], None) => Ok(None),
            _ => Err(io::Error::other("the other process has another version of the mock")),
        }
    }

    /// A raw call, like those of [`os::Bell`]. If the socket is full, the other side is woken already.
    pub fn ring(&self) {
        // SAFETY: one byte is read from the value.
        unsafe {
            libc::syscall(
                libc::SYS_sendto,
                self.fd(),
                &0_u8,
                1_usize,
                libc::MSG_NOSIGNAL,
                0_usize,
                0_usize,
            )
        };
    }

    /// Takes the rings, and tells whether the other side is still there.
    pub fn silence(&self) -> bool {
        match io::Read::read(&mut &self.0, &mut [0; 256]) {
            Ok(count) => count > 0,
            Err(error) => error.kind() == io::ErrorKind::WouldBlock,
        }
    }

    /// Makes both sides find the socket closed.
    pub fn hang_up(&self) {
        _ = self.0.shutdown(std::net::Shutdown::Both);
    }
}
