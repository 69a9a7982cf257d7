//! tokio streams and bulk transfers over RDMA, with a fallback to TCP.
