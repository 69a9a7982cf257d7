//! What happens when a library, or one of its functions, is missing.

// No function of a table is called unless it is missing.
#![allow(clippy::undocumented_unsafe_blocks)]

use std::ptr::null_mut;
use std::sync::Arc;

use ibverbs_sys::*;

/// A table with only the required functions, none of which may be called.
fn minimal() -> Functions {
    extern "C" fn never() {
        std::process::abort()
    }
    let mut table = Functions::default();
    macro_rules! fill {
        ($($name:ident)*) => {$(
            #[allow(clippy::missing_transmute_annotations)]
            let function = unsafe { std::mem::transmute(never as extern "C" fn()) };
            table.$name = Some(function);
        )*};
    }
    fill!(ibv_get_device_list ibv_free_device_list ibv_get_device_name ibv_open_device
        ibv_close_device ibv_query_device ibv_query_port ibv_query_gid ibv_alloc_pd ibv_dealloc_pd
        ibv_reg_mr ibv_dereg_mr ibv_create_cq ibv_destroy_cq ibv_create_qp ibv_modify_qp
        ibv_destroy_qp);
    table
}

#[test]
fn a_missing_library_names_itself_and_its_package() {
    let error = unsafe { Library::load_from("libibverbs.so.absent") }.unwrap_err();
    assert!(matches!(error, LoadError::MissingLibrary { .. }));
    let message = error.to_string();
    assert!(
        message.contains("libibverbs.so.absent") && message.contains("libibverbs1"),
        "{message}"
    );
    let error = unsafe { CmLibrary::load_from("no\0name") }.unwrap_err();
    assert!(error.to_string().contains("librdmacm1"), "{error}");
}

#[test]
fn another_library_is_refused_for_its_first_missing_function() {
    let error = unsafe { Library::load_from("libc.so.6") }.unwrap_err();
    assert!(matches!(error, LoadError::MissingSymbol { symbol: "ibv_get_device_list", .. }));
    let error = unsafe { CmLibrary::load_from("libc.so.6") }.unwrap_err();
    assert!(error.to_string().contains("librdmacm.so.1 has no function rdma_"), "{error}");
}

#[test]
fn a_table_needs_every_required_function() {
    let mut table = minimal();
    table.ibv_modify_qp = None;
    let error = unsafe { Library::from_functions(table, ()) }.unwrap_err();
    assert!(matches!(error, LoadError::MissingSymbol { symbol: "ibv_modify_qp", .. }));
}

#[test]
fn a_missing_optional_function_fails_when_called() {
    let library = unsafe { Library::from_functions(minimal(), ()) }.unwrap();
    let error = unsafe { library.ibv_query_gid_table(null_mut(), null_mut(), 0, 0) }.unwrap_err();
    assert!(matches!(error, LoadError::MissingSymbol { symbol: "_ibv_query_gid_table", .. }));
    assert!(error.to_string().contains("install a newer libibverbs1"), "{error}");
}

#[test]
fn the_owner_lives_as_long_as_any_clone() {
    let owner = Arc::new(());
    let library = unsafe { Library::from_functions(minimal(), owner.clone()) }.unwrap();
    let clone = library.clone();
    assert!(clone.is_same(&library));
    drop(library);
    assert_eq!(Arc::strong_count(&owner), 2);
    drop(clone);
    assert_eq!(Arc::strong_count(&owner), 1);
}
