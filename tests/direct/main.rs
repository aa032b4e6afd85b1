//! Direct sessions of the built binary, as a client written from the manual sees them, and the client library.

mod changes;
mod flags;
mod library;
mod lifecycle;
mod messages;
mod neighbours;
mod reconnecting;
mod sharing;
mod teardown;
