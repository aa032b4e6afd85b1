//! Keys and values that an operator puts on a resource, and finds it by. The appliance gives them no meaning.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

const LABELS_MAX: usize = 32;
const KEY_BYTES_MAX: usize = 128;
const VALUE_BYTES_MAX: usize = 256;

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "BTreeMap<String, Text>")]
pub struct Labels(BTreeMap<String, String>);

impl Labels {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn get(&self, key: &str) -> Option<&str> {
        self.0.get(key).map(String::as_str)
    }
}

#[derive(Deserialize)]
#[serde(
    untagged,
    expecting = "a label's value is text in quotes; in TOML, a key with a dot needs quotes too"
)]
enum Text {
    Quoted(String),
}

impl TryFrom<BTreeMap<String, Text>> for Labels {
    type Error = String;

    fn try_from(labels: BTreeMap<String, Text>) -> Result<Self, String> {
        BTreeMap::from_iter(labels.into_iter().map(|(key, Text::Quoted(value))| (key, value))).try_into()
    }
}

impl TryFrom<BTreeMap<String, String>> for Labels {
    type Error = String;

    fn try_from(labels: BTreeMap<String, String>) -> Result<Self, String> {
        if labels.len() > LABELS_MAX {
            return Err(format!("a resource may have at most {LABELS_MAX} labels"));
        }
        for (key, value) in &labels {
            let is_key = key.len() <= KEY_BYTES_MAX
                && key.starts_with(|first: char| first.is_ascii_alphanumeric())
                && key.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"._-/".contains(&byte));
            if !is_key {
                return Err(format!(
                    "{key:?} is not a label's key: use 1 to {KEY_BYTES_MAX} letters, digits, '.', '_', '-' or '/', \
                     starting with a letter or digit"
                ));
            }
            if value.len() > VALUE_BYTES_MAX || value.contains(char::is_control) {
                return Err(format!(
                    "the label {key:?} may have at most {VALUE_BYTES_MAX} bytes, and no control characters"
                ));
            }
        }
        Ok(Self(labels))
    }
}
