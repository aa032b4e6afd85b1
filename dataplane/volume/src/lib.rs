//! One asynchronous extent interface over RAM, null and file volumes.
