//! Keys come from files, as other users can read a command line.

use std::fmt::Display;
use std::fs::File;
use std::io::Read;
use std::str::FromStr;

const BYTES_MAX: u64 = 4096;
pub const PASTED: &str = "give the name of a file that holds the key, not the key";

/// A value parser for a flag that names the file.
pub fn read<Key: FromStr<Err: Display>>(path: &str) -> Result<Key, String> {
    if rocewell_config::holds_key(path) {
        return Err(PASTED.into());
    }
    let mut text = String::new();
    File::open(path)
        .and_then(|file| file.take(BYTES_MAX).read_to_string(&mut text))
        .map_err(|error| error.to_string())?;
    text.parse().map_err(|error: Key::Err| error.to_string())
}
