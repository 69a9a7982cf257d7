// A write under way outlives its region, so only the caller can know that there is none.
use efa::{Domain, ExposedMemory};

pub fn case(domain: &Domain, memory: ExposedMemory) {
    let _ = domain.assume_no_remote_access(&memory);
    let _ = memory.revoke();
}

fn main() {}
