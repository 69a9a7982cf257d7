// Sending on an unbound RC jetty crashes the driver.
use urma::{JettyDescriptor, UnboundJetty};

pub fn case(jetty: UnboundJetty, _peer: &JettyDescriptor) {
    let _ = jetty.post_send((), 0);
}

fn main() {}
