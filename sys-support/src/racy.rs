//! Copying memory that a device or a peer may be changing.

use std::arch::asm;
use std::ffi::c_void;

/// Copies `len` bytes like `memmove`, but is sound while others read or write either range.
///
/// The compiler cannot see through the assembly, so to Rust this is a series of relaxed atomic byte
/// loads and stores. A racing write may be seen in part.
///
/// # Safety
///
/// `from` must be mapped for reading and `to` for writing, `len` bytes each.
#[inline]
pub unsafe fn racy_copy(from: *const u8, to: *mut u8, len: usize) {
    if len == 0 {
        return;
    }
    let memmove: unsafe extern "C" fn(*mut c_void, *const c_void, usize) -> *mut c_void =
        libc::memmove;
    #[cfg(target_arch = "x86_64")]
    // SAFETY: an ordinary C call, on ranges that the caller vouches for.
    unsafe {
        asm!("call {}", in(reg) memmove, in("rdi") to, in("rsi") from, in("rdx") len, clobber_abi("C"));
    }
    #[cfg(target_arch = "aarch64")]
    // SAFETY: an ordinary C call, on ranges that the caller vouches for.
    unsafe {
        asm!("blr {}", in(reg) memmove, in("x0") to, in("x1") from, in("x2") len, clobber_abi("C"));
    }
}

#[cfg(not(all(target_os = "linux", any(target_arch = "x86_64", target_arch = "aarch64"))))]
compile_error!("only Linux on x86-64 and aarch64 is supported");
