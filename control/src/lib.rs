//! The control process: saved state, connection set-up and the admin API.
