//! Opening a C library at run time.

use std::ffi::{CStr, CString, OsStr, c_void};
use std::fmt;
use std::os::unix::ffi::OsStrExt;
use std::ptr::NonNull;

/// Names a C library and how to get it, for error messages.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Origin {
    /// The library's soname.
    pub soname: &'static str,
    /// The package to install.
    pub package: &'static str,
}

/// A C library, or one of its functions, is not there.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum LoadError {
    /// The library could not be opened.
    #[non_exhaustive]
    MissingLibrary {
        /// The name or path that was tried.
        library: String,
        /// The package that provides it.
        package: &'static str,
        /// The dynamic loader's explanation.
        reason: String,
    },
    /// The library lacks a function, usually because it is too old.
    #[non_exhaustive]
    MissingSymbol {
        /// The library's soname.
        library: &'static str,
        /// The package that provides it.
        package: &'static str,
        /// The function's C name.
        symbol: &'static str,
    },
}

impl Origin {
    /// The error for a function that this library lacks.
    #[cold]
    pub fn missing(self, symbol: &'static str) -> LoadError {
        LoadError::MissingSymbol { library: self.soname, package: self.package, symbol }
    }
}

impl fmt::Display for LoadError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::MissingLibrary { library, package, reason } => {
                write!(f, "cannot load {library} ({reason}); install {package}")
            }
            Self::MissingSymbol { library, package, symbol } => {
                write!(f, "{library} has no function {symbol}; install a newer {package}")
            }
        }
    }
}

impl std::error::Error for LoadError {}

/// An open C library. It is never unloaded: drivers leave threads and exit handlers behind.
#[derive(Debug)]
pub struct SharedObject(NonNull<c_void>);

impl SharedObject {
    /// Opens a library by soname or path.
    ///
    /// # Safety
    ///
    /// The library's initialisers run, and must be harmless.
    pub unsafe fn open(name: &OsStr, origin: Origin) -> Result<Self, LoadError> {
        let failure = |reason: String| LoadError::MissingLibrary {
            library: name.to_string_lossy().into_owned(),
            package: origin.package,
            reason,
        };
        let path = CString::new(name.as_bytes()).map_err(|error| failure(error.to_string()))?;
        let flags = libc::RTLD_NOW | libc::RTLD_LOCAL | libc::RTLD_NODELETE;
        // SAFETY: `path` is a C string, and the caller vouches for the initialisers.
        let handle = unsafe { libc::dlopen(path.as_ptr(), flags) };
        NonNull::new(handle).map(Self).ok_or_else(|| failure(loader_message()))
    }

    /// Looks a symbol up, at `version` if one is given and at its default version otherwise.
    pub fn symbol(&self, name: &str, version: Option<&str>) -> Option<NonNull<c_void>> {
        let name = CString::new(name).ok()?;
        let version = version.map(CString::new).transpose().ok()?;
        // SAFETY: the handle is open for good, and both names are C strings.
        NonNull::new(unsafe {
            match version {
                Some(version) => libc::dlvsym(self.0.as_ptr(), name.as_ptr(), version.as_ptr()),
                None => libc::dlsym(self.0.as_ptr(), name.as_ptr()),
            }
        })
    }
}

fn loader_message() -> String {
    // SAFETY: `dlerror` gives null or a C string that lasts until this thread's next loader call.
    unsafe {
        let message = libc::dlerror();
        if message.is_null() {
            return "no reason given".to_owned();
        }
        CStr::from_ptr(message).to_string_lossy().into_owned()
    }
}
