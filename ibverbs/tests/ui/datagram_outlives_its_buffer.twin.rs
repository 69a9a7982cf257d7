use ibverbs::*;

pub fn case(completion: Completion) {
    let datagram = Datagram::new(&completion);
    println!("{datagram:?}");
    drop(completion);
}
