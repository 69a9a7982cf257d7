//! Raw bindings to liburma, the verbs library of UnifiedBus. For a safe API, use the `urma` crate.
//!
//! Building needs no header or library: [`Library::load`] opens `liburma.so.0` at run time, and has a
//! method for each C function. The declarations are those of openEuler 24.03 SP3;
//! [`Library::generation`] says whether they fit the library that was loaded.
//!
//! | In C | Here |
//! |---|---|
//! | An enum | An integer newtype and constants, since a driver may write any value |
//! | `flag.bs.fence` | `flag.fence()` and `flag.with_fence(1)`; the whole word is `flag.value` |
//! | An unnamed union | A named field: `wr.rw` is `wr.op.rw`, `cr.imm_data` is `cr.data.imm_data` |
//! | `type`, `ref`, `priv` | `type_`, `ref_`, `priv_` |
//! | `= {0}` | `Default::default()` |
//!
//! ```no_run
//! let library = urma_sys::Library::load()?;
//! assert!(library.generation().is_supported());
//! library.initialize().expect("a provider is installed");
//! let mut count = 0;
//! // SAFETY: the library is initialised, and the list is freed once.
//! unsafe { library.urma_free_device_list(library.urma_get_device_list(&mut count)) };
//! println!("{count} devices");
//! # Ok::<(), urma_sys::LoadError>(())
//! ```

// The items keep their C names, and UMDK's headers document them.
#![allow(non_camel_case_types, non_snake_case, missing_docs)]

#[macro_use]
mod macros;

mod aliases;
pub mod bonding;
mod constants;
mod enums;
mod flags;
mod functions;
mod generation;
mod library;
pub mod provider;
mod records;
#[cfg(all(test, feature = "verify-headers"))]
mod verify;

pub use aliases::*;
pub use constants::*;
pub use enums::*;
pub use flags::*;
pub use functions::{Functions, Library};
pub use generation::{AttributeBuffer, Generation};
pub use library::{DeviceScan, SONAME};
pub use rdma_sys_support::LoadError;
pub use records::*;
