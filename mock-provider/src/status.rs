//! How a request ended.

/// How a request ended, in no library's terms. Each library reports its nearest status.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Status {
    /// It was carried out.
    #[default]
    Success,
    /// Its queue failed first, or it was cancelled.
    Flushed,
    /// The message is too long for the device, or for the receive.
    LocalLength,
    /// A local buffer has a wrong key, range or right.
    LocalProtection,
    /// The queue cannot do this.
    LocalOperation,
    /// The write that consumed this receive had a wrong key, range or right.
    LocalAccess,
    /// A memory window could not be bound or invalidated.
    WindowBind,
    /// The peer's queue does not allow it, or it is malformed.
    RemoteInvalidRequest,
    /// The peer's receive was too short.
    RemoteLength,
    /// The remote key, range or right is wrong.
    RemoteAccess,
    /// The peer's receive was unusable.
    RemoteOperation,
    /// The peer never answered.
    RetryExceeded,
    /// The peer had no receive posted.
    ReceiverNotReady,
    /// The peer's device answered that the queue does not exist.
    PeerGone,
    /// The peer does not know the sender's address.
    UnknownSender,
    /// The device failed.
    Fatal,
    /// The library's own code, passed on unchanged: an `ibv_wc_status`, a `urma_cr_status_t` or an
    /// EFA `prov_errno`.
    Raw(u32),
}

/// Every status but `Raw`. The order is part of the format that processes exchange.
pub(crate) const NAMES: &[(Status, &str)] = &[
    (Status::Success, "success"),
    (Status::Flushed, "flushed"),
    (Status::LocalLength, "local-length"),
    (Status::LocalProtection, "local-protection"),
    (Status::LocalOperation, "local-operation"),
    (Status::LocalAccess, "local-access"),
    (Status::WindowBind, "window-bind"),
    (Status::RemoteInvalidRequest, "remote-invalid-request"),
    (Status::RemoteLength, "remote-length"),
    (Status::RemoteAccess, "remote-access"),
    (Status::RemoteOperation, "remote-operation"),
    (Status::RetryExceeded, "retry-exceeded"),
    (Status::ReceiverNotReady, "receiver-not-ready"),
    (Status::PeerGone, "peer-gone"),
    (Status::UnknownSender, "unknown-sender"),
    (Status::Fatal, "fatal"),
];
