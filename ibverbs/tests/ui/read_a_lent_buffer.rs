// A peer may be writing a lent buffer.
use ibverbs::*;

pub fn case(loan: Loan) {
    let _bytes: &[u8] = &loan;
}

fn main() {}
