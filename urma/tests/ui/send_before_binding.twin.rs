use urma::{JettyDescriptor, UnboundJetty};

pub fn case(jetty: UnboundJetty, _peer: &JettyDescriptor) {
    let _ = jetty.bind(_peer).unwrap().post_send((), 0);
}
