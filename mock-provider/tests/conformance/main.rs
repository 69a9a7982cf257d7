//! One suite of raw verbs calls, run on the mock's rxe-like profile and on the kernel's Soft-RoCE.
//!
//! The `softroce` cases are ignored unless run by `.ci/steps/30-conformance`. They expect Linux 6.12
//! and rdma-core 44, quirks included. In each case A sends and B responds.

// Every pointer here is one that the library gave out, or memory that is never freed.
#![allow(clippy::undocumented_unsafe_blocks)]

/// Makes two tests of each function that takes a `&Bench`. One listed after `softroce only` is a
/// known difference, which `docs/mock-fidelity.md` explains.
macro_rules! cases {
    ($($case:ident)* $(; softroce only: $($real:ident)*)?) => {
        mod mock {
            $(#[test]
            fn $case() {
                super::$case(&crate::harness::Bench::mock());
            })*
        }
        mod softroce {
            $(cases!(@softroce $case);)*
            $($(cases!(@softroce $real);)*)?
        }
    };
    (@softroce $case:ident) => {
        #[test]
        #[ignore = "needs Soft-RoCE"]
        fn $case() {
            super::$case(&crate::harness::Bench::softroce());
        }
    };
}

mod harness;

mod completions;
mod connection_manager;
mod conventions;
mod datagrams;
mod destruction;
mod extended;
mod failures;
mod mock_only;
mod notification;
mod posting;
mod registration;
mod shared_receive;
