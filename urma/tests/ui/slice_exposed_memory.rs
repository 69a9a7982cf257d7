// A peer may be writing exposed memory.
use urma::ExposedMemory;

pub fn case(memory: ExposedMemory) {
    let _bytes: &[u8] = &memory;
}

fn main() {}
