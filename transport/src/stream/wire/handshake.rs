//! The messages that choose a fabric.

use super::{Fields, MAX_CREDITS, Violation};
use crate::{Fabric, Fallback, FallbackReason};

/// What each end sends first. No text protocol starts like this, nor TLS.
pub const MAGIC: [u8; 8] = *b"\x89RDMA\r\n\0";

const MAX_BODY_LEN: usize = 9 << 10;
const MAX_DETAIL_LEN: usize = 512;
const MIN_MESSAGE_SIZE: u32 = 256;

const FABRICS: [(u8, Fabric); 3] =
    [(b'V', Fabric::Verbs), (b'U', Fabric::Urma), (b'E', Fabric::Efa)];
const REASONS: [(u8, FallbackReason); 6] = [
    (1, FallbackReason::TcpOnly),
    (2, FallbackReason::CoolingDown),
    (3, FallbackReason::NoDevice),
    (4, FallbackReason::NoCommonFabric),
    (5, FallbackReason::SetupFailed),
    (6, FallbackReason::PlainPeer),
];

/// The versions of the protocol that one end speaks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Versions {
    pub oldest: u8,
    pub newest: u8,
}

impl Versions {
    pub const OURS: Self = Self { oldest: 1, newest: 1 };

    pub fn highest_common(self, other: Self) -> Option<u8> {
        Some(self.newest.min(other.newest)).filter(|best| *best >= self.oldest.max(other.oldest))
    }
}

/// Each end's first message. Every version lays it out alike.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Greeting {
    pub versions: Versions,
    pub allows_tcp: bool,
    /// From the client, what it has, best first. From the server, those of them that it has too.
    pub fabrics: Vec<Fabric>,
    /// Why there are none.
    pub fallback: Option<Fallback>,
}

/// One end of a connection on one fabric.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Endpoint {
    pub fabric: Fabric,
    /// What frames to this end must start with.
    pub token: u64,
    /// The longest frame that it takes.
    pub message_size: u32,
    /// How many frames may be sent to it now.
    pub credits: u32,
    pub descriptor: Vec<u8>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Message {
    Greeting(Greeting),
    /// The server's ends the handshake.
    Endpoint(Endpoint),
    /// From the server, it cannot set this fabric up. From the client, it stays on TCP.
    Decline(Fallback),
}

impl Message {
    /// The length of what tells a message's kind and length.
    pub const PREFIX_LEN: usize = 3;

    pub fn encode(&self) -> Vec<u8> {
        let mut body = Vec::new();
        let kind = match self {
            Self::Greeting(Greeting { versions, allows_tcp, fabrics, fallback }) => {
                body.extend([versions.oldest, versions.newest, u8::from(*allows_tcp)]);
                let codes: Vec<_> = fabrics.iter().map(|it| code_of(&FABRICS, *it)).collect();
                put_blob(&mut body, &codes);
                put_fallback(&mut body, fallback.as_ref());
                1
            }
            Self::Endpoint(endpoint) => {
                body.push(code_of(&FABRICS, endpoint.fabric));
                body.extend(endpoint.token.to_be_bytes());
                body.extend(endpoint.message_size.to_be_bytes());
                body.extend(endpoint.credits.to_be_bytes());
                put_blob(&mut body, &endpoint.descriptor);
                2
            }
            Self::Decline(fallback) => {
                put_fallback(&mut body, Some(fallback));
                3
            }
        };
        let mut bytes = vec![kind];
        put_blob(&mut bytes, &body);
        bytes
    }

    /// How many bytes follow `prefix`.
    pub fn body_len(prefix: [u8; Self::PREFIX_LEN]) -> Result<usize, Violation> {
        let [kind, len @ ..] = prefix;
        match usize::from(u16::from_be_bytes(len)) {
            _ if !(1..=3).contains(&kind) => Err(Violation("an unknown handshake message")),
            len if len > MAX_BODY_LEN => Err(Violation("a handshake message over 9 KiB")),
            len => Ok(len),
        }
    }

    /// Reads a whole message. What follows the fields of its body is for later releases.
    pub fn decode(bytes: &[u8]) -> Result<Self, Violation> {
        let mut fields = Fields(bytes);
        let prefix = fields.array()?;
        if Self::body_len(prefix)? != fields.0.len() {
            return Err(Fields::TRUNCATED);
        }
        match prefix[0] {
            1 => greeting(fields).map(Self::Greeting),
            2 => endpoint(fields).map(Self::Endpoint),
            _ => fallback(fields)?.map(Self::Decline).ok_or(Violation("a refusal with no reason")),
        }
    }
}

fn greeting(mut fields: Fields<'_>) -> Result<Greeting, Violation> {
    let [oldest, newest, flags] = fields.array()?;
    if oldest == 0 || oldest > newest {
        return Err(Violation("an empty range of versions"));
    }
    let mut fabrics = Vec::new();
    // A later release may offer fabrics that this one has not heard of.
    for fabric in fields.blob()?.iter().filter_map(|code| named_by(&FABRICS, *code)) {
        if fabrics.contains(&fabric) {
            return Err(Violation("the same fabric twice"));
        }
        fabrics.push(fabric);
    }
    let (versions, allows_tcp) = (Versions { oldest, newest }, flags & 1 != 0);
    Ok(Greeting { versions, allows_tcp, fabrics, fallback: fallback(fields)? })
}

fn endpoint(mut fields: Fields<'_>) -> Result<Endpoint, Violation> {
    let fabric = named_by(&FABRICS, fields.u8()?).ok_or(Violation("an unknown fabric"))?;
    let (token, message_size, credits) = (fields.u64()?, fields.u32()?, fields.u32()?);
    if message_size < MIN_MESSAGE_SIZE {
        Err(Violation("a message size under 256 bytes"))
    } else if !(1..=MAX_CREDITS).contains(&credits.into()) {
        Err(Violation("an impossible number of credits"))
    } else {
        Ok(Endpoint { fabric, token, message_size, credits, descriptor: fields.blob()?.to_vec() })
    }
}

fn fallback(mut fields: Fields<'_>) -> Result<Option<Fallback>, Violation> {
    let (code, detail) = (fields.u8()?, String::from_utf8_lossy(fields.blob()?));
    Ok((code != 0).then(|| Fallback {
        reason: named_by(&REASONS, code).unwrap_or(FallbackReason::SetupFailed),
        detail: printable(&detail),
        from_peer: true,
    }))
}

fn put_fallback(bytes: &mut Vec<u8>, fallback: Option<&Fallback>) {
    bytes.push(fallback.map_or(0, |fallback| code_of(&REASONS, fallback.reason)));
    put_blob(bytes, printable(fallback.map_or("", |fallback| &fallback.detail)).as_bytes());
}

/// Short, and harmless in a log.
fn printable(text: &str) -> String {
    let plain = |it: char| if it.is_ascii_graphic() { it } else { ' ' };
    text.chars().take(MAX_DETAIL_LEN).map(plain).collect()
}

fn put_blob(bytes: &mut Vec<u8>, blob: &[u8]) {
    bytes.extend((blob.len() as u16).to_be_bytes());
    bytes.extend(blob);
}

fn code_of<T: PartialEq>(table: &[(u8, T)], wanted: T) -> u8 {
    table.iter().find(|(_, value)| *value == wanted).map_or(0, |(code, _)| *code)
}

fn named_by<T: Copy>(table: &[(u8, T)], wanted: u8) -> Option<T> {
    table.iter().find(|(code, _)| *code == wanted).map(|(_, value)| *value)
}
