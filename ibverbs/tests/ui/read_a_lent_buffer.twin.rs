use ibverbs::*;

pub fn case(loan: Loan) {
    let _bytes: &[u8] = &loan.revoke().unwrap();
}
