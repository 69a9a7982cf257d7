// A peer may be writing exposed memory.
use efa::ExposedMemory;

pub fn case(memory: ExposedMemory) {
    let _bytes: &[u8] = &memory;
}

fn main() {}
