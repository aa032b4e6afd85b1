//! Names, and other text that is checked as it is read.

use std::fmt;
use std::net::IpAddr;
use std::str::FromStr;
use std::sync::Arc;

use crate::values::textual;

/// A string that has passed `$check`. Its clones share it, as every change copies the config.
macro_rules! checked_string {
    ($(#[$meta:meta])* $type:ident, $expecting:literal, $check:ident) => {
        $(#[$meta])*
        #[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
        pub struct $type(pub(crate) Arc<str>);

        impl $type {
            #[inline]
            pub fn as_str(&self) -> &str {
                &self.0
            }
        }

        impl fmt::Display for $type {
            fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
                f.pad(&self.0)
            }
        }

        impl FromStr for $type {
            type Err = String;

            fn from_str(text: &str) -> Result<Self, String> {
                let shown = || if holds_key(text) { "that".to_owned() } else { format!("{text:?}") };
                $check(text).map_err(|rule| format!("{} is not {}: {rule}", shown(), $expecting))?;
                Ok(Self(text.into()))
            }
        }

        textual!($type, $expecting);
    };
}

checked_string!(
    /// The name of a listener, pool, volume, snapshot, export or access key. It is safe in a URL, an NQN and a log line.
    Name, "a name", check_name
);
checked_string!(
    /// A name that S3 clients take for a bucket's.
    BucketName, "a bucket's name", check_bucket_name
);
checked_string!(
    /// An NVMe Qualified Name, or another name that nvmet takes for one.
    Nqn, "an NQN", check_nqn
);
checked_string!(
    /// The serial number of an NVMe subsystem.
    Serial, "a serial number", check_serial
);
checked_string!(
    /// The model number of an NVMe subsystem.
    Model, "a model", check_model
);

checked_string!(
    /// Of a pool, an image or a user.
    CephName, "a Ceph name", check_ceph_name
);

impl From<&Name> for CephName {
    fn from(name: &Name) -> Self {
        Self(name.0.clone())
    }
}

fn check_ceph_name(text: &str) -> Result<(), &'static str> {
    let valid = (1..=128).contains(&text.len())
        && text.trim() == text
        && !text.contains(|character: char| character.is_control() || "/@".contains(character));
    valid.then_some(()).ok_or("use 1 to 128 bytes, without '/', '@' or spaces at the ends")
}

fn check_name(text: &str) -> Result<(), &'static str> {
    let valid = text.len() <= 128
        && text.starts_with(|first: char| first.is_ascii_alphanumeric())
        && text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"._-".contains(&byte));
    valid
        .then_some(())
        .ok_or("use 1 to 128 letters, digits, '.', '_' or '-', starting with a letter or digit")
}

fn check_bucket_name(text: &str) -> Result<(), &'static str> {
    let is_label = |label: &str| {
        !label.is_empty()
            && label.trim_matches('-') == label
            && label.bytes().all(|byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'-'))
    };
    if !(3..=63).contains(&text.len()) || !text.split('.').all(is_label) {
        Err("use 3 to 63 lower-case letters and digits, with '-' or single dots between them")
    } else if text.parse::<IpAddr>().is_ok() || text.starts_with("xn--") {
        Err("it may not look like an IP address, or start with xn--")
    } else {
        Ok(())
    }
}

impl Nqn {
    /// Whether it begins as NVMe Base 2.0, section 4.5 asks. Linux's host and nvmet take any name, and others do not.
    pub fn is_well_formed(&self) -> bool {
        match self.0.as_bytes() {
            [b'n', b'q', b'n', b'.', y0, y1, y2, y3, b'-', m0, m1, b'.', _, ..] => {
                [y0, y1, y2, y3, m0, m1].iter().all(|byte| byte.is_ascii_digit())
            }
            _ => false,
        }
    }
}

/// How the text of a host's keys begins, in lower case.
pub const KEY_PREFIXES: [&str; 2] = ["dhhc-", "nvmetlskey-"];

/// Whether a host's key has been pasted where a name belongs.
pub fn holds_key(text: &str) -> bool {
    let text = text.to_ascii_lowercase();
    KEY_PREFIXES.iter().any(|prefix| text.contains(&format!("{prefix}1:")))
}

/// For a message that may quote what a user has pasted. One that only says how keys begin is left as it is.
pub fn without_keys(message: &str) -> String {
    const PREAMBLE_BYTES_MAX: usize = "NVMeTLSkey-1:01:".len();
    let hide = |word: &str| {
        let length = word.trim_end_matches(|last| !is_in_key(last)).len();
        if holds_key(word) && length > PREAMBLE_BYTES_MAX {
            format!("(secret){}", &word[length..])
        } else {
            word.into()
        }
    };
    message.split_inclusive(|each| !is_in_key(each)).map(hide).collect()
}

fn is_in_key(character: char) -> bool {
    character.is_ascii_alphanumeric() || "-:+/=".contains(character)
}

fn check_nqn(text: &str) -> Result<(), &'static str> {
    if !text.starts_with(|first: char| first.is_alphanumeric() || first == '_') {
        Err("it must start with a letter or digit, as nqn.2026-12.com.example:name does")
    } else if text.eq_ignore_ascii_case("any") {
        Err("to admit any host, give \"any\" in place of the whole list")
    } else if holds_key(text) {
        Err("it is a host's key")
    } else if text.len() > 223 {
        Err("it may have at most 223 bytes")
    } else if text.chars().any(|character| character.is_whitespace() || character.is_control()) {
        Err("it may not have spaces or control characters")
    } else {
        Ok(())
    }
}

fn check_serial(text: &str) -> Result<(), &'static str> {
    let valid = (1..=20).contains(&text.len()) && text.bytes().all(|byte| byte.is_ascii_graphic());
    valid.then_some(()).ok_or("use 1 to 20 printable ASCII characters, without spaces")
}

fn check_model(text: &str) -> Result<(), &'static str> {
    let is_printable = text.bytes().all(|byte| matches!(byte, b' '..=b'~'));
    let valid = (1..=40).contains(&text.len()) && is_printable && text.trim() == text;
    valid.then_some(()).ok_or("use 1 to 40 printable ASCII characters, without spaces at the ends")
}
