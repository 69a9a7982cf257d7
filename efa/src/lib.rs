//! Safe libfabric for AWS EFA.
