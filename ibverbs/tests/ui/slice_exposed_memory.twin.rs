use ibverbs::*;

pub fn case(memory: ExposedMemory) {
    let _bytes: &[u8] = &memory.revoke().unwrap();
}
