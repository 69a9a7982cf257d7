// Others may be reading a frozen buffer.
use ibverbs::*;

pub fn case(qp: &mut QueuePair, window: MemoryWindow, buffer: Buffer) {
    drop(qp.post_lend(window, buffer.freeze(), Access::REMOTE_WRITE, 0));
}

fn main() {}
