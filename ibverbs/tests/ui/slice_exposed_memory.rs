// A peer may be writing exposed memory.
use ibverbs::*;

pub fn case(memory: ExposedMemory) {
    let _bytes: &[u8] = &memory;
}

fn main() {}
