//! libfabric. Its exported functions are declared by hand, beside their symbol versions.

use bindgen::callbacks::{IntKind, ParseCallbacks};

use crate::spec::Spec;

pub const SPEC: Spec = Spec {
    folder: "efa-sys",
    packages: &["libfabric"],
    headers: &[
        "rdma/fabric.h",
        "rdma/fi_atomic.h",
        "rdma/fi_cm.h",
        "rdma/fi_collective.h",
        "rdma/fi_ext.h",
        "rdma/fi_rma.h",
        "rdma/fi_tagged.h",
        "rdma/fi_trigger.h",
    ],
    prelude: "pub(super) use libc::*;\n\npub(super) use crate::grown::*;",
    configure: |builder| {
        builder
            .allowlist_file(".*/rdma/(fabric|fi_.*|providers/fi_.*)\\.h")
            .parse_callbacks(Box::new(MacroTypes))
            .constified_enum("_bindgen_ty_.*")
            // Later releases append fields, so these are declared by hand at their larger size.
            .blocklist_type("fi_cq_err_entry|fi_mr_attr.*|fi_mr_modify")
            .blocklist_item("FI_(ADDR_UNSPEC|ADDR_NOTAVAIL|KEY_NOTAVAIL|SHARED_CONTEXT)")
    },
    tables: &[],
};

/// Gives each macro the type of the field or argument that it is meant for.
#[derive(Debug)]
struct MacroTypes;

impl ParseCallbacks for MacroTypes {
    fn int_macro(&self, name: &str, _value: i64) -> Option<IntKind> {
        let is_errno = name == "FI_SUCCESS" || (name.starts_with("FI_E") && name != "FI_EVENT");
        let is_int = name.starts_with("FI_MR_") || name.starts_with("FI_PROV_SPECIFIC_");
        Some(if is_errno || is_int {
            IntKind::Int
        } else if ["_VERSION", "_OFFSET", "FI_PROV_SPECIFIC"].iter().any(|end| name.ends_with(end))
        {
            IntKind::U32
        } else {
            IntKind::U64
        })
    }
}
