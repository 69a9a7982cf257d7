//! The system's libraries, with a send that can be made to fail.

use std::cell::Cell;
use std::ffi::{c_int, c_void};
use std::sync::OnceLock;

use efa::sys::*;
use ibverbs::sys::{ibv_context, ibv_device, ibv_qp, ibv_send_wr};

/// Frames with no payload are shorter, and are left alone.
const LONG: usize = 41;

thread_local! {
    static COUNTDOWN: Cell<u32> = const { Cell::new(0) };
}

/// Fails the second frame with a payload that this thread posts from now on.
pub fn fail_second_send() {
    COUNTDOWN.set(2);
}

fn strikes(len: usize) -> bool {
    len >= LONG && COUNTDOWN.replace(COUNTDOWN.get().saturating_sub(1)) == 1
}

/// Defines a function to stand in for a C one, whose body calls the real one as `real`.
macro_rules! stand_in {
    ($name:ident($($argument:ident: $type:ty),*) -> $result:ty, |$real:ident| $body:expr) => {
        /// Puts the stand-in in `entry`.
        fn $name(entry: &mut Option<unsafe extern "C" fn($($type),*) -> $result>) {
            static REAL: OnceLock<unsafe extern "C" fn($($type),*) -> $result> = OnceLock::new();
            unsafe extern "C" fn call($($argument: $type),*) -> $result {
                let $real = REAL.get().unwrap();
                // SAFETY: the arguments are the C caller's, and what is changed was made by the call.
                unsafe { $body }
            }
            REAL.get_or_init(|| entry.unwrap());
            *entry = Some(call);
        }
    };
}

/// Points `table` at a copy of itself, and gives the copy.
unsafe fn copied<T: Copy>(table: &mut *mut T) -> &'static mut T {
    // SAFETY: the caller passes a live table, which nothing writes to.
    let copy = Box::leak(Box::new(unsafe { **table }));
    *table = copy;
    copy
}

stand_in!(open_device(device: *mut ibv_device) -> *mut ibv_context, |real| {
    let context = real(device);
    context.as_mut().into_iter().for_each(|context| post_send(&mut context.ops.post_send));
    context
});

// With a wrong key, the kernel completes the request with an error and fails the queue pair.
stand_in!(post_send(qp: *mut ibv_qp, request: *mut ibv_send_wr, bad: *mut *mut ibv_send_wr) -> c_int, |real| {
    let (mut request, mut piece) = (*request, *(*request).sg_list);
    piece.lkey ^= if strikes(piece.length as usize) { 0x55_5500 } else { 0 };
    request.sg_list = &mut piece;
    real(qp, &mut request, bad)
});

stand_in!(fabric(attributes: *mut fi_fabric_attr, made: *mut *mut fid_fabric, context: *mut c_void) -> c_int, |real| {
    let status = real(attributes, made, context);
    (status == 0).then(|| domain(&mut copied(&mut (**made).ops).domain));
    status
});

stand_in!(domain(parent: *mut fid_fabric, info: *mut fi_info, made: *mut *mut fid_domain, context: *mut c_void) -> c_int, |real| {
    let status = real(parent, info, made, context);
    (status == 0).then(|| endpoint(&mut copied(&mut (**made).ops).endpoint));
    status
});

stand_in!(endpoint(parent: *mut fid_domain, info: *mut fi_info, made: *mut *mut fid_ep, context: *mut c_void) -> c_int, |real| {
    let status = real(parent, info, made, context);
    (status == 0).then(|| send(&mut copied(&mut (**made).msg).send));
    status
});

stand_in!(send(from: *mut fid_ep, start: *const c_void, len: usize, key: *mut c_void, to: fi_addr_t, context: *mut c_void) -> isize, |real| {
    if strikes(len) { -FI_EIO as isize } else { real(from, start, len, key, to, context) }
});

pub fn verbs() -> ibverbs::Library {
    let mut functions = *ibverbs::Library::load().unwrap().functions();
    open_device(&mut functions.ibv_open_device);
    // SAFETY: they are the system's, which stays loaded, and fail only as it might.
    unsafe { ibverbs::Library::from_functions(functions, ()) }.unwrap()
}

pub fn libfabric() -> efa::Library {
    let mut functions = *efa::Library::load().unwrap().functions();
    fabric(&mut functions.fi_fabric);
    // SAFETY: as above.
    unsafe { efa::Library::from_functions(functions, ()) }.unwrap()
}
