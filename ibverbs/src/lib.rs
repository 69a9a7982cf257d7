//! Safe RDMA verbs, as fast as C.
