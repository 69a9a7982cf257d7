//! The envelope of every descriptor that peers exchange.
//!
//! | Bytes | Field |
//! |---|---|
//! | 0..3 | `RDM` |
//! | 3 | fabric: `V`, `U` or `E` |
//! | 4 | kind, numbered by the fabric |
//! | 5 | version |
//! | 6..8 | length of the body |
//!
//! Integers are big-endian. A later release may append fields to a body without raising the version,
//! so readers ignore what is left of one.

use crate::{Error, ErrorKind, Result};

/// The longest descriptor that any fabric makes or accepts, in bytes.
pub const MAX_DESCRIPTOR_LEN: usize = 8192;

const MAGIC: &[u8; 3] = b"RDM";
const HEADER_LEN: usize = 8;

/// Which fabric a descriptor is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
pub enum Fabric {
    /// libibverbs.
    Verbs = b'V',
    /// liburma.
    Urma = b'U',
    /// libfabric.
    Efa = b'E',
}

fn fabric_name(byte: u8) -> &'static str {
    match byte {
        b'V' => "verbs",
        b'U' => "URMA",
        b'E' => "EFA",
        _ => "an unknown fabric",
    }
}

/// One kind of descriptor.
#[derive(Clone, Copy, Debug)]
pub struct Format {
    /// Its fabric.
    pub fabric: Fabric,
    /// Its number within the fabric.
    pub kind: u8,
    /// Its version.
    pub version: u8,
    /// What it describes, for errors: "queue pair".
    pub name: &'static str,
}

impl Format {
    /// Starts a descriptor.
    pub fn writer(self) -> Writer {
        Writer([&MAGIC[..], &[self.fabric as u8, self.kind, self.version, 0, 0]].concat())
    }

    /// Checks the envelope, and gives a reader of the body.
    pub fn reader(self, bytes: &[u8]) -> Result<Reader<'_>> {
        if bytes.iter().zip(MAGIC).any(|(byte, magic)| byte != magic) {
            return Err(self.invalid("these bytes are not a descriptor"));
        }
        let mut reader = Reader { format: self, rest: bytes };
        let [_, _, _, fabric, kind, version] = reader.array()?;
        let (stated, actual) = (usize::from(reader.u16()?), reader.rest.len());
        let problem = if fabric != self.fabric as u8 {
            format!("it was made for {}", fabric_name(fabric))
        } else if kind != self.kind {
            "it describes another kind of object".to_owned()
        } else if version != self.version {
            format!("it has version {version}, and this release reads version {}", self.version)
        } else if stated + HEADER_LEN > MAX_DESCRIPTOR_LEN {
            format!("it is longer than {MAX_DESCRIPTOR_LEN} bytes")
        } else if actual < stated {
            format!("it is truncated: {} of {} bytes", bytes.len(), stated + HEADER_LEN)
        } else if actual > stated {
            format!("{} stray bytes follow it", actual - stated)
        } else {
            return Ok(reader);
        };
        Err(self.invalid(problem))
    }

    /// The error for a descriptor of this kind that has `problem`.
    #[cold]
    pub fn invalid(self, problem: impl std::fmt::Display) -> Error {
        let fabric = fabric_name(self.fabric as u8);
        let cause = format!("not a valid {fabric} {} descriptor: {problem}", self.name);
        Error::new(ErrorKind::InvalidDescriptor, "from_bytes", cause)
    }
}

/// Builds a descriptor. The fabric keeps it within [`MAX_DESCRIPTOR_LEN`].
#[derive(Debug)]
#[must_use]
pub struct Writer(Vec<u8>);

/// Reads a descriptor's body.
#[derive(Debug)]
pub struct Reader<'a> {
    format: Format,
    rest: &'a [u8],
}

macro_rules! integers {
    ($($type:ident),*) => {
        impl Writer {$(
            /// Appends an integer.
            pub fn $type(self, value: $type) -> Self {
                self.array(&value.to_be_bytes())
            }
        )*}

        impl Reader<'_> {$(
            /// Reads an integer.
            pub fn $type(&mut self) -> Result<$type> {
                self.array().map($type::from_be_bytes)
            }
        )*}
    };
}

integers!(u8, u16, u32, u64);

impl Writer {
    /// Appends bytes whose length the reader knows.
    pub fn array(mut self, bytes: &[u8]) -> Self {
        self.0.extend_from_slice(bytes);
        self
    }

    /// Appends a 16-bit length and that many bytes.
    pub fn blob(self, bytes: &[u8]) -> Self {
        self.u16(bytes.len() as u16).array(bytes)
    }

    /// The finished descriptor.
    pub fn finish(mut self) -> Vec<u8> {
        let body = u16::try_from(self.0.len() - HEADER_LEN).unwrap_or(u16::MAX);
        self.0[HEADER_LEN - 2..HEADER_LEN].copy_from_slice(&body.to_be_bytes());
        self.0
    }
}

impl<'a> Reader<'a> {
    /// Reads a fixed number of bytes.
    pub fn array<const N: usize>(&mut self) -> Result<[u8; N]> {
        let mut array = [0; N];
        array.copy_from_slice(self.take(N)?);
        Ok(array)
    }

    /// Reads a 16-bit length and that many bytes.
    pub fn blob(&mut self) -> Result<&'a [u8]> {
        let len = self.u16()?;
        self.take(len.into())
    }

    fn take(&mut self, len: usize) -> Result<&'a [u8]> {
        self.rest.split_off(..len).ok_or_else(|| self.format.invalid("it is truncated"))
    }
}
