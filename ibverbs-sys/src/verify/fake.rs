//! A driver whose every operation is a spy.

use std::ptr::without_provenance_mut;

use rdma_sys_support::probe::Spy;

use crate::*;

const EXPORTS: &str = "ibv_get_device_list ibv_free_device_list ibv_get_device_name \
    ibv_open_device ibv_close_device ibv_query_device ibv_query_port ibv_query_gid ibv_alloc_pd \
    ibv_dealloc_pd ibv_reg_mr ibv_dereg_mr ibv_create_cq ibv_destroy_cq ibv_create_qp \
    ibv_modify_qp ibv_destroy_qp ibv_reg_mr_iova ibv_reg_mr_iova2 _ibv_query_gid_ex \
    _ibv_query_gid_table ibv_create_srq ibv_get_cq_event ibv_ack_cq_events";

/// The names that follow `spy,` in a test's source.
fn inline_functions(test_source: &str) -> Vec<&str> {
    let calls = test_source.split("spy,").skip(1).filter_map(|rest| rest.split_once('('));
    let mut names: Vec<&str> = calls.map(|(name, _)| name.trim()).collect();
    names.retain(|name| name.chars().all(|it| it.is_ascii_alphanumeric() || it == '_'));
    names.sort_unstable();
    names.dedup();
    names
}

pub struct Fake {
    pub spy: Spy,
    pub library: Library,
    pub extended: *mut verbs_context,
    pub context: *mut ibv_context,
}

/// An address that is only passed along.
pub fn marker<T>(n: usize) -> *mut T {
    without_provenance_mut(n << 8)
}

pub fn leak<T>(value: T) -> *mut T {
    Box::into_raw(Box::new(value))
}

impl Fake {
    /// Compiles the C twin of every function that `test_source` passes to `assert_same!`.
    pub fn new(test_source: &str) -> Self {
        let exports: Vec<&str> = EXPORTS.split(' ').collect();
        let spy = super::headers().spy(&inline_functions(test_source), &exports, "");
        let library = unsafe { Library::load_from(spy.path()) }.unwrap();
        let mut extended = verbs_context::default();
        unsafe { spy.fill(&mut extended) };
        extended.sz = size_of::<verbs_context>();
        extended.context.abi_compat = __VERBS_ABI_IS_EXTENDED;
        let extended = leak(extended);
        Self { spy, library, extended, context: unsafe { &raw mut (*extended).context } }
    }

    /// A record that is all spies.
    pub fn table<T: Default>(&self) -> *mut T {
        let mut table = T::default();
        unsafe { self.spy.fill(&mut table) };
        leak(table)
    }
}

/// A zeroed object of the fake's context.
macro_rules! object {
    ($fake:expr, $kind:ident) => {
        $crate::verify::fake::leak($kind { context: $fake.context, ..Default::default() })
    };
}
pub(super) use object;
