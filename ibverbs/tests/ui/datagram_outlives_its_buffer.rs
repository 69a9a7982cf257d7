// Its buffer could be posted again.
use ibverbs::*;

pub fn case(completion: Completion) {
    let datagram = Datagram::new(&completion);
    drop(completion);
    println!("{datagram:?}");
}

fn main() {}
