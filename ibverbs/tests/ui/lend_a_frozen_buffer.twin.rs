use ibverbs::*;

pub fn case(qp: &mut QueuePair, window: MemoryWindow, buffer: Buffer) {
    drop(qp.post_lend(window, buffer, Access::REMOTE_WRITE, 0));
}
