// A batch must be able to withdraw the newest requests.
use ibverbs::*;

pub fn case(qp: &mut QueuePair) {
    let batch = qp.batch();
    qp.post_send((), 0).unwrap();
    batch.submit().unwrap();
}

fn main() {}
