//! The dataplane process: cores, housekeeper and connection registry.
