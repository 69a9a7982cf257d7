//! Memory that the CPU cannot touch: a GPU's, and a dmabuf.

use std::ffi::{CStr, c_int};
use std::fs::File;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use crate::support::*;

/// Writes to `memory` from a peer, at offset 2, and reads that back.
fn write_and_read(network: &Network, memory: ForeignMemory) {
    let [mut a, b] = network.pair();
    let memory =
        ExposedMemory::register(&[&b.host.domain], memory, Access::REMOTE_READ_WRITE).unwrap();
    let remote = a.host.import(b.host.domain.describe(&memory).unwrap()).slice(2..8).unwrap();
    a.qp.post_write(a.host.filled(b"tensor"), remote, 1).unwrap();
    drop(a.host.succeed(Operation::Write, 1));
    a.qp.post_read(a.host.empty(), remote, 2).unwrap();
    assert_eq!(*a.host.succeed(Operation::Read, 2).into_buffer().unwrap(), *b"tensor");
    assert_eq!(memory.read_at(0, &mut [0; 6]).unwrap_err().kind(), ErrorKind::LocalAccess);
}

#[test]
fn device_memory_is_moved_but_never_touched() {
    let network = Network::mock(Fabric::builder());
    let device = Arc::new(network.fabric().device_memory(SIZE).unwrap());
    // SAFETY: the owner keeps it allocated.
    let memory = unsafe { ForeignMemory::device(device.as_ptr().addr(), SIZE, device.clone()) };
    write_and_read(&network, memory);
    let mut bytes = [0; 6];
    device.read(2, &mut bytes);
    assert_eq!(&bytes, b"tensor");
}

/// Memory of the first NVIDIA GPU, which is never freed.
fn cuda_memory(len: usize) -> usize {
    macro_rules! call {
        ($library:ident, $name:literal, $($argument:expr => $kind:ty),*) => {{
            let (name, function): (&CStr, _) = ($name, libc::dlsym($library, $name.as_ptr()));
            assert!(!function.is_null(), "{name:?} is missing");
            let function: unsafe extern "C" fn($($kind),*) -> c_int = std::mem::transmute(function);
            assert_eq!(function($($argument),*), 0, "{name:?} failed");
        }};
    }
    let (mut device, mut context, mut address) = (0, 0, 0);
    // SAFETY: each function has this signature in `cuda.h`, where a context is a pointer.
    unsafe {
        let cuda = libc::dlopen(c"libcuda.so.1".as_ptr(), libc::RTLD_NOW);
        assert!(!cuda.is_null(), "libcuda.so.1 is missing");
        call!(cuda, c"cuInit", 0 => u32);
        call!(cuda, c"cuDeviceGet", &mut device => *mut c_int, 0 => c_int);
        call!(cuda, c"cuDevicePrimaryCtxRetain", &mut context => *mut usize, device => c_int);
        call!(cuda, c"cuCtxSetCurrent", context => usize);
        call!(cuda, c"cuMemAlloc_v2", &mut address => *mut usize, len => usize);
    }
    address
}

#[test]
#[ignore = "needs an NVIDIA GPU, and a device with nvidia-peermem"]
fn hardware_gpu_memory_is_moved_but_never_touched() {
    const GPU_PAGE: usize = 64 << 10;
    // SAFETY: it is never freed.
    let memory = unsafe { ForeignMemory::device(cuda_memory(GPU_PAGE), GPU_PAGE, ()) };
    write_and_read(&Network::system(), memory);
}

/// Large enough for any page size.
const HALF: usize = 64 << 10;

/// A file of two halves, which cannot shrink.
fn sealed_file() -> File {
    // SAFETY: the name ends in a zero, and the descriptor is new.
    unsafe {
        let fd = libc::memfd_create(c"dmabuf".as_ptr(), libc::MFD_ALLOW_SEALING);
        assert!(fd >= 0);
        let file = File::from_raw_fd(fd);
        file.set_len(2 * HALF as u64).unwrap();
        assert_eq!(libc::fcntl(fd, libc::F_ADD_SEALS, libc::F_SEAL_SHRINK), 0);
        file
    }
}

/// Has the kernel export a whole file as a dmabuf.
fn export(file: &File) -> OwnedFd {
    const UDMABUF_CREATE: libc::Ioctl = 0x4018_7542;
    #[repr(C)]
    struct Create {
        memfd: c_int,
        flags: u32,
        offset: u64,
        size: u64,
    }
    let exporter = File::options().read(true).write(true).open("/dev/udmabuf").unwrap();
    let request = Create { memfd: file.as_raw_fd(), flags: 0, offset: 0, size: 2 * HALF as u64 };
    // SAFETY: the request is a `udmabuf_create`, and the result a new descriptor.
    unsafe {
        let fd = libc::ioctl(exporter.as_raw_fd(), UDMABUF_CREATE, &request);
        assert!(fd >= 0, "{}", std::io::Error::last_os_error());
        OwnedFd::from_raw_fd(fd)
    }
}

fn second_half(dmabuf: OwnedFd) -> ForeignMemory {
    // SAFETY: the descriptor holds the memory, and the address is only its name.
    unsafe { ForeignMemory::device(0x7000_0000, HALF, ()).dmabuf(dmabuf, HALF as u64) }
}

beyond_soft_roce!("needs a device with dmabuf, and /dev/udmabuf": a_dmabuf_is_registered_by_its_descriptor);

fn a_dmabuf_is_registered_by_its_descriptor(network: &Network) {
    let file = sealed_file();
    // The mock takes any file for a dmabuf.
    let dmabuf = if network.is_mock() { file.try_clone().unwrap().into() } else { export(&file) };
    write_and_read(network, second_half(dmabuf));
    let mut bytes = [0; 6];
    file.read_exact_at(&mut bytes, HALF as u64 + 2).unwrap();
    assert_eq!(&bytes, b"tensor");
}

like_soft_roce!(a_dmabuf_is_unsupported);

fn a_dmabuf_is_unsupported(network: &Network) {
    let ([host, _], memory) = (network.hosts(), second_half(sealed_file().into()));
    let refused = ExposedMemory::register(&[&host.domain], memory, Access::REMOTE_WRITE);
    assert_eq!(refusal(refused), ErrorKind::Unsupported);
}
