//! What happens when the library is missing, or misbehaves as it loads.

use efa_sys::*;

#[test]
fn a_missing_library_names_itself_and_its_package() {
    // SAFETY: there is no such file.
    let error = unsafe { Library::load_from("libfabric.so.absent") }.unwrap_err();
    assert!(matches!(error, LoadError::MissingLibrary { .. }));
    let message = error.to_string();
    assert!(message.contains("libfabric.so.absent") && message.contains("libfabric1"), "{message}");
}

#[test]
fn another_library_is_refused_for_its_first_missing_function() {
    // SAFETY: it has none of the functions, so none gets a wrong type.
    let error = unsafe { Library::load_from("libc.so.6") }.unwrap_err();
    assert!(matches!(error, LoadError::MissingSymbol { symbol: "fi_version", .. }), "{error}");
}

#[test]
fn a_changed_signal_handler_is_put_back() {
    // SAFETY: the dispositions are the two that need no handler.
    let set = |disposition| unsafe { libc::signal(libc::SIGTERM, disposition) };
    set(libc::SIG_DFL);
    assert_eq!(keeping_signal_handlers(|| set(libc::SIG_IGN)), libc::SIG_DFL);
    assert_eq!(set(libc::SIG_DFL), libc::SIG_DFL);
}
