//! The functions that libfabric's headers define inline. Most call through an object's own table.

#![allow(clippy::missing_safety_doc, clippy::too_many_arguments)]

/// Declares functions that pass their arguments on to one slot of an operations table.
///
/// `if TABLE` marks a slot that came late: a provider's table may be too short for it, or leave it
/// empty. Arguments after the slot replace the function's own.
macro_rules! forward {
    ($(
        fn $name:ident($($arg:ident: $type:ty),*) -> $result:ty
            = [$table:expr].$slot:ident $(($($passed:expr),*))? $(if $layout:ident)?;
    )*) => {$(
        #[doc = concat!("`", stringify!($name), "`, under its C contract.")]
        #[inline(always)]
        pub unsafe fn $name($($arg: $type),*) -> $result {
            // SAFETY: the caller passes live objects, whose providers fill every slot that is not
            // checked here.
            unsafe {
                let table = $table;
                $(if !has_slot!(table, $layout, $slot) {
                    return -crate::FI_ENOSYS as _;
                })?
                forward!(@call (*table).$slot.unwrap_unchecked(), ($($arg),*) $(($($passed),*))?)
            }
        }
    )*
        /// Runs each function beside its C twin.
        #[cfg(all(test, feature = "verify-headers"))]
        pub(crate) fn compare_forwards() {
            crate::verify::compare(&[$(stringify!($name)),*], |fake| {$(
                let count = forward!(@count ($($arg),*) $(($($passed),*))?);
                let mut arguments = fake.arguments();
                // SAFETY: the first argument is an object whose every operation is a spy.
                let calls = unsafe {
                    rdma_sys_support::assert_same!(
                        fake.spy, $name($(arguments.take::<$type>()),*), compare count, $name
                    )
                };
                assert!(calls.len() == 1 || fake.has_short_tables, stringify!($name));
            )*});
        }
    };
    (@count ($($arg:expr),*)) => { [$(stringify!($arg)),*].len() };
    (@count $own:tt $passed:tt) => { forward!(@count $passed) };
    (@call $function:expr, ($($arg:expr),*)) => { $function($($arg),*) };
    (@call $function:expr, $own:tt ($($arg:expr),*)) => { $function($($arg),*) };
}

/// `FI_CHECK_OP`.
macro_rules! has_slot {
    ($table:expr, $layout:ident, $slot:ident) => {
        !$table.is_null()
            && (*$table).size > std::mem::offset_of!($layout, $slot)
            && (*$table).$slot.is_some()
    };
}

pub(crate) mod collective;
mod composite;
pub(crate) mod objects;
pub(crate) mod queues;
pub(crate) mod transfer;

pub use collective::*;
pub use composite::*;
pub use objects::*;
pub use queues::*;
pub use transfer::*;
