// Another provider may ignore keys.
use efa::Device;

pub fn case(device: &Device) {
    let _ = device.open_unaudited();
}

fn main() {}
