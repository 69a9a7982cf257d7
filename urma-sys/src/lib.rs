//! Raw bindings to liburma, loaded at run time.
