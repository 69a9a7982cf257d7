use efa::Device;

pub fn case(device: &Device) {
    let _ = device.open();
}
