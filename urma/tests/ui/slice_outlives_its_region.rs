// A request must be able to keep its segment imported.
use urma::{Jetty, RemoteRegion, Target};

pub fn case(jetty: &mut Jetty, target: &Target, region: RemoteRegion) {
    let slice = region.slice(..).unwrap();
    drop(region);
    let _ = jetty.post_write(target, (), slice, 0);
}

fn main() {}
