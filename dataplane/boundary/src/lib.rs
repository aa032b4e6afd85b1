//! What the supervisor, control and the dataplane say to each other.
