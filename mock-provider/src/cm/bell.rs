//! A descriptor that can be made readable.

use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::{AsRawFd, FromRawFd, RawFd};

pub(super) struct Bell(File);

impl Bell {
    pub fn new() -> io::Result<Self> {
        // SAFETY: a new descriptor has no other owner.
        match unsafe { libc::eventfd(0, libc::EFD_CLOEXEC) } {
            -1 => Err(io::Error::last_os_error()),
            // SAFETY: as above.
            fd => Ok(Self(unsafe { File::from_raw_fd(fd) })),
        }
    }

    pub fn ring(&self) {
        _ = (&self.0).write(&1_u64.to_ne_bytes());
    }

    pub fn silence(&self) {
        if self.poll(0) {
            _ = (&self.0).read(&mut [0; 8]);
        }
    }

    /// Waits for a ring or a signal, unless the program has made the descriptor non-blocking.
    pub fn wait(&self) -> Result<(), i32> {
        // SAFETY: the call takes no pointer.
        match unsafe { libc::fcntl(self.as_raw_fd(), libc::F_GETFL) } {
            -1 => Err(libc::EBADF),
            flags if flags & libc::O_NONBLOCK != 0 => Err(libc::EAGAIN),
            _ => {
                self.poll(-1);
                Ok(())
            }
        }
    }

    fn poll(&self, timeout: i32) -> bool {
        let mut entry = libc::pollfd { fd: self.as_raw_fd(), events: libc::POLLIN, revents: 0 };
        // SAFETY: there is one entry.
        unsafe { libc::poll(&mut entry, 1, timeout) == 1 }
    }
}

impl AsRawFd for Bell {
    fn as_raw_fd(&self) -> RawFd {
        self.0.as_raw_fd()
    }
}
