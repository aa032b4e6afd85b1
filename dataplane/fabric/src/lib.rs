//! One verbs-shaped RDMA interface, and its two providers.
