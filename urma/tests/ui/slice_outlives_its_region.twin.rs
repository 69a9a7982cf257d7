use urma::{Jetty, RemoteRegion, Target};

pub fn case(jetty: &mut Jetty, target: &Target, region: RemoteRegion) {
    let slice = region.slice(..).unwrap();
    let _ = jetty.post_write(target, (), slice, 0);
    drop(region);
}
