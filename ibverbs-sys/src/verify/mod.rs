//! Compares the bindings with the installed headers and libraries.

// The tests hand C only the objects that `Fake` keeps alive, and addresses that nothing follows.
#![allow(clippy::undocumented_unsafe_blocks, clippy::needless_update)]

mod cm;
mod fake;
mod verbs;

use rdma_sys_support::probe::Headers;

use crate::generated::{constants::CONSTANTS, layouts::RECORDS};
use crate::*;

fn headers() -> Headers {
    Headers::installed(
        &["libibverbs", "librdmacm"],
        &["infiniband/verbs.h", "rdma/rdma_cma.h", "rdma/rdma_verbs.h", "rdma/rsocket.h"],
    )
}

#[test]
fn layouts_and_constants_match() {
    let by_hand = [
        ("__VERBS_ABI_IS_EXTENDED", __VERBS_ABI_IS_EXTENDED as i128),
        ("IBV_ALLOCATOR_USE_DEFAULT", IBV_ALLOCATOR_USE_DEFAULT as i128),
        ("IBV_ACCESS_OPTIONAL_FIRST", IBV_ACCESS_OPTIONAL_FIRST.into()),
    ];
    let constants = [CONSTANTS, aliases::listed::CONSTANTS, &by_hand].concat();
    assert_eq!(headers().differences(RECORDS, &constants), [""; 0]);
}

#[test]
fn installed_libraries_have_every_function() {
    let (verbs, cm) = (Library::load().unwrap(), CmLibrary::load().unwrap());
    let tables = format!("{:#?}{:#?}", verbs.functions(), cm.functions());
    let missing: Vec<_> = tables.lines().filter(|line| line.ends_with("None,")).collect();
    assert_eq!(missing, [""; 0]);
    assert!(cm.verbs().unwrap().is_same(&verbs));
}

#[test]
fn installed_library_is_bound_at_the_current_abi() {
    let origin = rdma_sys_support::Origin { soname: "libibverbs.so.1", package: "libibverbs1" };
    let object = unsafe { rdma_sys_support::SharedObject::open(origin.soname.as_ref(), origin) };
    let object = object.unwrap();
    let at = |version| object.symbol("ibv_create_qp", Some(version)).unwrap().as_ptr() as usize;
    let bound = Library::load().unwrap().functions().ibv_create_qp.unwrap() as usize;
    assert_eq!(bound, at("IBVERBS_1.1"));
    assert_ne!(bound, at("IBVERBS_1.0"));
}
