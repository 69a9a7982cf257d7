//! The few system calls that the standard library lacks.

use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd, RawFd};
use std::ptr::null_mut;
use std::sync::OnceLock;
use std::time::Duration;

use super::Errno;

pub(crate) fn errno_of(error: io::Error) -> Errno {
    error.raw_os_error().unwrap_or(libc::EIO)
}

pub(crate) fn page_size() -> usize {
    // SAFETY: no memory is involved.
    unsafe { libc::sysconf(libc::_SC_PAGESIZE) as usize }
}

/// Takes the result of a call that makes a descriptor.
///
/// # Safety
///
/// `fd` must be negative, or open and owned by nothing else.
pub(crate) unsafe fn own(fd: RawFd) -> io::Result<OwnedFd> {
    // SAFETY: the caller vouches for it.
    if fd < 0 { Err(io::Error::last_os_error()) } else { Ok(unsafe { OwnedFd::from_raw_fd(fd) }) }
}

/// Starts a thread that gets none of the program's signals.
pub(crate) fn spawn(name: &str, body: impl FnOnce() + Send + 'static) -> io::Result<()> {
    // SAFETY: both sets are plain data that the calls fill. The thread inherits the mask.
    unsafe {
        let (mut all, mut old) = (std::mem::zeroed(), std::mem::zeroed());
        libc::sigfillset(&mut all);
        libc::pthread_sigmask(libc::SIG_SETMASK, &all, &mut old);
        let thread = std::thread::Builder::new().name(name.into()).spawn(body);
        libc::pthread_sigmask(libc::SIG_SETMASK, &old, null_mut());
        thread.map(drop)
    }
}

/// Asks the scheduler to let this thread in promptly, ahead of one that spins. Kernels before 6.12
/// take no notice.
pub(crate) fn prefer_short_turns() {
    // SAFETY: the record is plain data of the size that is passed.
    unsafe {
        let (mut attr, size): (libc::sched_attr, _) =
            (std::mem::zeroed(), size_of::<libc::sched_attr>());
        if libc::syscall(libc::SYS_sched_getattr, 0, &mut attr, size, 0) == 0
            && attr.sched_policy == libc::SCHED_OTHER as u32
        {
            attr.sched_runtime = 100_000;
            libc::syscall(libc::SYS_sched_setattr, 0, &attr, 0);
        }
    }
}

/// Runs `body`, whose calls of the C library would otherwise let the program cancel this thread.
pub(crate) fn uncancellable<R>(body: impl FnOnce() -> R) -> R {
    unsafe extern "C" {
        fn pthread_setcancelstate(state: i32, old: *mut i32) -> i32;
    }
    const DISABLED: i32 = 1;
    let mut old = 0;
    // SAFETY: one integer is written.
    unsafe { pthread_setcancelstate(DISABLED, &mut old) };
    let result = body();
    // SAFETY: as above. A deferred cancellation waits for the next cancellation point.
    unsafe { pthread_setcancelstate(old, &mut old) };
    result
}

pub(crate) fn user() -> libc::uid_t {
    // SAFETY: no memory is involved.
    unsafe { libc::geteuid() }
}

/// A zeroed file that lives in memory, has no name and cannot shrink.
pub(crate) fn memory_file(length: usize) -> io::Result<OwnedFd> {
    let flags = libc::MFD_CLOEXEC | libc::MFD_ALLOW_SEALING;
    // SAFETY: the name is a C string, and the descriptor is new.
    let file = File::from(unsafe { own(libc::memfd_create(c"rdma-mock".as_ptr(), flags)) }?);
    file.set_len(length as u64)?;
    // SAFETY: the command takes an integer.
    if unsafe { libc::fcntl(file.as_raw_fd(), libc::F_ADD_SEALS, libc::F_SEAL_SHRINK) } != 0 {
        return Err(io::Error::last_os_error());
    }
    Ok(file.into())
}

/// A shared mapping of the start of a file.
#[derive(Debug)]
pub(crate) struct Mapping {
    start: usize,
    length: usize,
}

impl Mapping {
    pub fn new(fd: RawFd, length: usize, protection: i32) -> io::Result<Self> {
        // SAFETY: `stat` is plain data, and the kernel picks a free address.
        unsafe {
            let mut status: libc::stat = std::mem::zeroed();
            if libc::fstat(fd, &mut status) != 0 {
                return Err(io::Error::last_os_error());
            }
            // Touching pages beyond the end would raise SIGBUS.
            if (status.st_size as u64) < length as u64 {
                return Err(io::Error::from_raw_os_error(libc::EINVAL));
            }
            match libc::mmap(null_mut(), length, protection, libc::MAP_SHARED, fd, 0) {
                libc::MAP_FAILED => Err(io::Error::last_os_error()),
                start => Ok(Self { start: start as usize, length }),
            }
        }
    }

    pub fn writable(fd: RawFd, length: usize) -> io::Result<Self> {
        Self::new(fd, length, libc::PROT_READ | libc::PROT_WRITE)
    }

    pub fn start(&self) -> *mut u8 {
        self.start as *mut u8
    }

    pub fn len(&self) -> usize {
        self.length
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: the mapping is ours, and its users hold this value.
        unsafe { libc::munmap(self.start().cast(), self.length) };
    }
}

/// Whether every page of a range is mapped, with any protection.
pub(crate) fn has_pages(address: usize, length: usize) -> bool {
    let start = address & !(page_size() - 1);
    let Some(end) = address.checked_add(length) else { return false };
    // SAFETY: the call changes no byte and no mapping.
    unsafe { libc::syscall(libc::SYS_msync, start, end - start, libc::MS_ASYNC) == 0 }
}

/// Faults a range in as pinning would, and tells whether it is mapped for the access.
pub(crate) fn is_mapped(address: usize, length: usize, write: bool) -> bool {
    static CAN_POPULATE: OnceLock<bool> = OnceLock::new();
    let start = address & !(page_size() - 1);
    let Some(end) = address.checked_add(length) else { return false };
    let advice = if write { libc::MADV_POPULATE_WRITE } else { libc::MADV_POPULATE_READ };
    // SAFETY: these calls change no byte and no mapping.
    unsafe {
        // Kernels before 5.14 refuse the advice, and can only say whether anything is mapped.
        let can_populate = *CAN_POPULATE.get_or_init(|| libc::madvise(null_mut(), 0, advice) == 0);
        has_pages(address, length)
            && (!can_populate || libc::madvise(start as *mut _, end - start, advice) == 0)
    }
}

/// Waits for events on descriptors, and gives how many have some.
///
/// This and [`Bell`] make raw system calls, which are not cancellation points: a C program may
/// cancel a thread that is inside the mock.
pub(crate) fn poll(fds: &mut [libc::pollfd], timeout: Option<Duration>) -> Result<usize, Errno> {
    let mut time = timeout.map(|time| libc::timespec {
        tv_sec: time.as_secs().min(i32::MAX as u64) as _,
        tv_nsec: time.subsec_nanos().into(),
    });
    let time = time.as_mut().map_or(null_mut(), std::ptr::from_mut);
    // SAFETY: both pointers are valid for the call.
    let ready = unsafe {
        libc::syscall(libc::SYS_ppoll, fds.as_mut_ptr(), fds.len(), time, 0_usize, 0_usize)
    };
    usize::try_from(ready).map_err(|_| rdma_sys_support::errno::get())
}

pub(crate) fn readable(fd: RawFd) -> libc::pollfd {
    libc::pollfd { fd, events: libc::POLLIN, revents: 0 }
}

/// A descriptor that is readable from when it is rung until it is silenced.
#[derive(Debug)]
pub(crate) struct Bell(OwnedFd);

impl Bell {
    pub fn new() -> io::Result<Self> {
        // SAFETY: the descriptor is new.
        unsafe { own(libc::eventfd(0, libc::EFD_CLOEXEC)) }.map(Self)
    }

    pub fn fd(&self) -> RawFd {
        self.0.as_raw_fd()
    }

    pub fn ring(&self) {
        // SAFETY: eight bytes are read from the value.
        unsafe { libc::syscall(libc::SYS_write, self.fd(), &1_u64, 8_usize) };
    }

    /// Never blocks, although the program chooses whether the descriptor does.
    pub fn silence(&self) {
        let mut count = 0_u64;
        let buffer = libc::iovec { iov_base: (&raw mut count).cast(), iov_len: 8 };
        // SAFETY: eight bytes are written to `count`.
        unsafe {
            let (fd, flags) = (self.fd(), libc::RWF_NOWAIT);
            let read =
                libc::syscall(libc::SYS_preadv2, fd, &buffer, 1_usize, -1_isize, 0_usize, flags);
            let unsupported = read < 0 && rdma_sys_support::errno::get() != libc::EAGAIN;
            if unsupported && poll(&mut [readable(fd)], Some(Duration::ZERO)) == Ok(1) {
                libc::syscall(libc::SYS_read, fd, buffer.iov_base, 8_usize);
            }
        }
    }
}
