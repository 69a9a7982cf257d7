use ibverbs::*;

pub fn case(bytes: &mut [u8]) {
    // SAFETY: it is never registered.
    drop(unsafe { ForeignMemory::host(bytes.as_mut_ptr(), bytes.len(), ()) });
}
