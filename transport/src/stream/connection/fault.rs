//! What broke a connection.

use std::sync::Arc;
use std::{fmt, io};

use verbs_core::{Error, ErrorKind};

use crate::Failure;
use crate::stream::wire::Violation;

#[derive(Clone, Debug)]
pub struct Fault {
    pub failure: Failure,
    /// The local queue is as good as it was.
    pub spares_queue: bool,
    kind: io::ErrorKind,
    cause: Arc<str>,
}

impl Fault {
    fn new(failure: Failure, kind: io::ErrorKind, cause: impl fmt::Display) -> Self {
        Self { failure, spares_queue: true, kind, cause: cause.to_string().into() }
    }

    pub fn of_device(failure: Failure, error: &Error) -> Self {
        use ErrorKind::{ReceiverNotReady, RemoteAccess, TooLong, Unreachable};
        let spares_queue =
            matches!(error.kind(), ReceiverNotReady | RemoteAccess | TooLong | Unreachable);
        Self { spares_queue, ..Self::new(failure, io::ErrorKind::ConnectionAborted, error) }
    }

    pub fn of_completion(error: &Error) -> Self {
        Self::of_device(Failure::of_completion(error.kind()), error)
    }

    pub fn abandoned() -> Self {
        Self::new(Failure::Control, io::ErrorKind::ConnectionReset, "the peer left without closing")
    }

    pub fn timed_out(cause: &str) -> Self {
        let cause = format_args!("the peer was given up, because {cause}");
        Self::new(Failure::Keepalive, io::ErrorKind::TimedOut, cause)
    }

    pub fn runtime_gone() -> Self {
        Self::new(Failure::Queue, io::ErrorKind::ConnectionAborted, "the runtime has shut down")
    }

    pub fn to_io(&self) -> io::Error {
        io::Error::new(self.kind, format!("the RDMA stream is broken: {self}"))
    }
}

impl From<Violation> for Fault {
    fn from(violation: Violation) -> Self {
        Self::new(Failure::Protocol, io::ErrorKind::InvalidData, violation)
    }
}

impl From<Error> for Fault {
    fn from(error: Error) -> Self {
        Self::of_device(Failure::Queue, &error)
    }
}

impl fmt::Display for Fault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.cause)
    }
}
