// Nothing shows that the memory is valid.
use ibverbs::*;

pub fn case(bytes: &mut [u8]) {
    drop(ForeignMemory::host(bytes.as_mut_ptr(), bytes.len(), ()));
}

fn main() {}
