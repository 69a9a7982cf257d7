//! Finding the system's libraries.

use std::sync::OnceLock;

use crate::{CmLibrary, Library, LoadError};

/// Keeps the first success. A failure is not kept: the package may be installed meanwhile.
fn get_or_load<T>(
    cell: &OnceLock<T>,
    load: impl FnOnce() -> Result<T, LoadError>,
) -> Result<&T, LoadError> {
    match cell.get() {
        Some(library) => Ok(library),
        None => load().map(|library| cell.get_or_init(|| library)),
    }
}

// Symbols are taken at their default version, as a C program would link them. That skips the
// `IBVERBS_1.0` twins, whose records differ, and also loads substitutes that carry no versions.
impl Library {
    /// Opens the system's `libibverbs.so.1`. Every call gives a clone of the same library.
    pub fn load() -> Result<Self, LoadError> {
        static SYSTEM: OnceLock<Library> = OnceLock::new();
        // SAFETY: the soname fixes the ABI.
        get_or_load(&SYSTEM, || unsafe { Self::load_from("libibverbs.so.1") }).cloned()
    }
}

impl CmLibrary {
    /// Opens the system's `librdmacm.so.1`. Every call gives a clone of the same library.
    pub fn load() -> Result<Self, LoadError> {
        static SYSTEM: OnceLock<CmLibrary> = OnceLock::new();
        // SAFETY: the soname fixes the ABI.
        get_or_load(&SYSTEM, || unsafe { Self::load_from("librdmacm.so.1") }).cloned()
    }

    /// Makes a library from a table whose verbs objects belong to `verbs`.
    ///
    /// # Safety
    ///
    /// As for [`from_functions`](Self::from_functions), and the contexts and queue pairs that the
    /// functions give out must be valid for `verbs`.
    pub unsafe fn from_functions_over(
        verbs: Library,
        functions: crate::CmFunctions,
        owner: impl std::any::Any + Send + Sync,
    ) -> Result<Self, LoadError> {
        // SAFETY: the caller vouches for the functions.
        let library = unsafe { Self::from_functions(functions, owner) }?;
        library.state().get_or_init(|| verbs);
        Ok(library)
    }

    /// The libibverbs that this library's contexts and queue pairs belong to: the system's, unless
    /// it was made by [`from_functions_over`](Self::from_functions_over).
    pub fn verbs(&self) -> Result<&Library, LoadError> {
        get_or_load(self.state(), Library::load)
    }
}
