//! Raw bindings to libibverbs and librdmacm, loaded at run time.
