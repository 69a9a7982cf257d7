//! What the checker finds.

use std::fmt;

/// A rule of the checker.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Rule {
    /// A buffer changed between its post and its completion.
    BufferChanged,
    /// Memory was deregistered while a request named it.
    MemoryInUse,
    /// An object was destroyed before those that depend on it.
    DestroyOrder,
    /// An object was destroyed with an event unacknowledged, or too many were acknowledged.
    UnacknowledgedEvent,
    /// A handle was used after its object was destroyed.
    DeadHandle,
    /// More completions arrived than the completion queue holds.
    Overrun,
    /// The real library would crash or abort.
    Crash,
    /// The real library would hang.
    Hang,
    /// The real library would silently lose or corrupt work.
    LostWork,
    /// An object was never destroyed.
    Leak,
}

/// A breach of a [`Rule`].
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Violation {
    pub(crate) rule: Rule,
    pub(crate) object: String,
    pub(crate) call: &'static str,
    pub(crate) detail: String,
}

impl Violation {
    /// The rule that was broken.
    pub fn rule(&self) -> Rule {
        self.rule
    }

    /// The object's kind and serial number, as the trace shows them: `qp#7`.
    pub fn object(&self) -> &str {
        &self.object
    }

    /// The C function in which it was found. For a leak, the one that made the object.
    pub fn call(&self) -> &str {
        self.call
    }
}

impl fmt::Display for Violation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}: {}({}): {}", self.rule, self.call, self.object, self.detail)
    }
}
