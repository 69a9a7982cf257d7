//! The little of `urma_provider.h` that programs read through a context's `ops`.

/// The size of the table that [`urma_ops`](crate::urma_ops) stands for.
pub const OPS_LEN: usize = 800;

/// Where that table has `import_jetty_ex`, which programs test for null to learn who sets up
/// transport channels.
pub const OPS_IMPORT_JETTY_EX_OFFSET: usize = 536;

#[cfg(all(test, feature = "verify-headers"))]
pub(crate) fn facts(facts: &mut crate::verify::Facts) {
    facts.constant("sizeof(urma_ops_t)", OPS_LEN as i64);
    facts.constant("offsetof(urma_ops_t, import_jetty_ex)", OPS_IMPORT_JETTY_EX_OFFSET as i64);
}
