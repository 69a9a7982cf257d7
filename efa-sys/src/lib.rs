//! Raw bindings to libfabric and its EFA extensions, loaded at run time.
