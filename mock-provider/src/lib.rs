//! A strict RDMA fabric for tests, below the C ABIs of libibverbs, liburma and libfabric.
