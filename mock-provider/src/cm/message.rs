//! What two identifiers say to each other, and its encoding between processes.

use std::net::{IpAddr, Ipv6Addr, SocketAddr};

use super::Key;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Kind {
    Request,
    Reply,
    Ready,
    Reject,
    Disconnect,
    Disconnected,
}

/// One side's terms, from its own point of view.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(super) struct Offer {
    pub qp_num: u32,
    pub psn: u32,
    pub responder_resources: u8,
    pub initiator_depth: u8,
    pub flow_control: u8,
    pub retry_count: u8,
    pub rnr_retry_count: u8,
    pub srq: u8,
    /// The vendor and options of enhanced connection establishment.
    pub ece: [u32; 2],
    /// At most 255 bytes.
    pub data: Vec<u8>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Message {
    pub kind: Kind,
    /// The connecting side's key, which names the connection in both directions.
    pub connection: Key,
    pub from_active: bool,
    pub space: u32,
    pub source: SocketAddr,
    pub destination: SocketAddr,
    /// Why a request is rejected.
    pub reason: i32,
    pub offer: Offer,
}

impl Message {
    pub const ENCODED_LEN: usize = 336;

    pub fn encode(&self, out: &mut Vec<u8>) {
        let (end, offer) = (out.len() + Self::ENCODED_LEN, &self.offer);
        out.extend([self.kind as u8, self.from_active.into()]);
        out.extend(self.connection.to_le_bytes());
        for word in
            [self.space, self.reason as u32, offer.qp_num, offer.psn].iter().chain(&offer.ece)
        {
            out.extend(word.to_le_bytes());
        }
        for address in [self.source, self.destination] {
            out.push(address.is_ipv4().into());
            out.extend(match address.ip() {
                IpAddr::V4(ip) => ip.to_ipv6_mapped().octets(),
                IpAddr::V6(ip) => ip.octets(),
            });
            out.extend(address.port().to_le_bytes());
        }
        out.extend([offer.responder_resources, offer.initiator_depth, offer.flow_control]);
        out.extend([offer.retry_count, offer.rnr_retry_count, offer.srq, offer.data.len() as u8]);
        out.extend(&offer.data);
        out.resize(end, 0);
    }

    pub fn decode(mut bytes: &[u8]) -> Option<Self> {
        use Kind::*;
        fn take<const N: usize>(bytes: &mut &[u8]) -> Option<[u8; N]> {
            let (taken, rest) = bytes.split_first_chunk()?;
            *bytes = rest;
            Some(*taken)
        }
        let bytes = &mut bytes;
        let [kind, from_active] = take(bytes)?;
        let kind = *[Request, Reply, Ready, Reject, Disconnect, Disconnected].get(kind as usize)?;
        let connection = Key::from_le_bytes(take(bytes)?);
        let mut word = || take(bytes).map(u32::from_le_bytes);
        let (space, reason, qp_num, psn) = (word()?, word()? as i32, word()?, word()?);
        let ece = [word()?, word()?];
        let mut address = || {
            let ([is_ipv4], ip) = (take(bytes)?, Ipv6Addr::from(take::<16>(bytes)?));
            let ip = if is_ipv4 == 1 { ip.to_canonical() } else { ip.into() };
            Some(SocketAddr::new(ip, u16::from_le_bytes(take(bytes)?)))
        };
        let (source, destination) = (address()?, address()?);
        let [responder_resources, initiator_depth, flow_control] = take(bytes)?;
        let [retry_count, rnr_retry_count, srq, length] = take(bytes)?;
        let offer = Offer {
            qp_num,
            psn,
            responder_resources,
            initiator_depth,
            flow_control,
            retry_count,
            rnr_retry_count,
            srq,
            ece,
            data: bytes.get(..length.into())?.to_vec(),
        };
        let from_active = from_active == 1;
        Some(Self { kind, connection, from_active, space, source, destination, reason, offer })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_longest_message_survives_encoding_and_a_cut_one_is_refused() {
        let message = Message {
            kind: Kind::Reject,
            connection: 7,
            from_active: true,
            space: 0x106,
            source: "192.0.2.1:1".parse().unwrap(),
            destination: "[::1]:2".parse().unwrap(),
            reason: -111,
            offer: Offer { qp_num: 3, srq: 1, ece: [4, 5], data: vec![9; 255], ..Offer::default() },
        };
        let mut bytes = Vec::new();
        message.encode(&mut bytes);
        assert_eq!(bytes.len(), Message::ENCODED_LEN);
        assert_eq!(Message::decode(&bytes[..300]), None);
        assert_eq!(Message::decode(&bytes), Some(message));
    }
}
