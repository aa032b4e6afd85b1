//! All that control knows and decides. Nothing here is async: [`appliance::Appliance`] is given its input, and
//! leaves its messages in outboxes.

pub mod appliance;
pub mod bindings;
pub mod buckets;
pub mod connections;
pub mod events;
pub mod exports;
pub mod hazards;
pub mod identity;
pub mod inventory;
pub mod pools;
pub mod requests;
pub mod rights;
pub mod scope;
pub mod secrets;
pub mod sessions;
pub mod shared;
pub mod state;
pub mod takeover;
pub mod topology;
pub mod traffic;

pub use self::appliance::Appliance;
pub use self::inventory::{Owner, Resource};

/// For a command that an operator may paste.
pub fn shell_word(text: &str) -> String {
    let plain = text.chars().all(|character| character.is_alphanumeric() || "/._-:".contains(character));
    if plain { text.to_owned() } else { format!("'{}'", text.replace('\'', r"'\''")) }
}
