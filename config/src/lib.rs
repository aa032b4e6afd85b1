//! The config file's schema and its validation.
