//! Reading saved JSON. serde's derived errors would quote values, which may be keys, so these name only the place.

use serde_json::Value;
use uuid::Uuid;

use super::error::ImportError;

/// A value, or its absence, and where it is.
#[derive(Clone)]
pub struct Node<'a> {
    value: &'a Value,
    pub place: String,
}

impl<'a> Node<'a> {
    pub fn root(value: &'a Value) -> Self {
        Self { value, place: String::new() }
    }

    pub fn is_present(&self) -> bool {
        !self.value.is_null()
    }

    pub fn is_list(&self) -> bool {
        self.value.is_array()
    }

    pub fn get(&self, key: &str) -> Result<Self, ImportError> {
        if self.is_present() && !self.value.is_object() {
            return Err(self.malformed("an object"));
        }
        let dot = if self.place.is_empty() { "" } else { "." };
        Ok(Self { value: &self.value[key], place: format!("{}{dot}{key}", self.place) })
    }

    pub fn keys(&self) -> impl Iterator<Item = &'a str> + use<'a> {
        self.value.as_object().into_iter().flat_map(|object| object.keys().map(String::as_str))
    }

    /// Its keys that are not among the words of `known`.
    pub fn unknown_keys(&self, known: &str) -> Vec<&'a str> {
        self.keys().filter(|key| !known.split_whitespace().any(|word| word == *key)).collect()
    }

    /// An absent list is empty.
    pub fn items(&self) -> Result<Vec<Self>, ImportError> {
        let item = |(index, value)| Self { value, place: format!("{}[{index}]", self.place) };
        match self.value {
            Value::Null => Ok(Vec::new()),
            Value::Array(list) => Ok(list.iter().enumerate().map(item).collect()),
            _ => Err(self.malformed("a list")),
        }
    }

    pub fn list(&self, key: &str) -> Result<Vec<Self>, ImportError> {
        self.get(key)?.items()
    }

    pub fn texts(&self, key: &str) -> Result<Vec<String>, ImportError> {
        let text = |item: &Self| item.scalar()?.ok_or_else(|| item.malformed("text"));
        self.list(key)?.iter().map(text).collect()
    }

    /// Without blanks at its ends. nvmet shows a setting that has no value as empty, so that is `None` too.
    pub fn text(&self, key: &str) -> Result<Option<String>, ImportError> {
        self.get(key)?.scalar()
    }

    pub fn required_text(&self, key: &str) -> Result<String, ImportError> {
        self.text(key)?.ok_or_else(|| self.missing(key))
    }

    /// A setting that is one of a few words, in lower case. It is empty if absent.
    pub fn word(&self, key: &str) -> Result<String, ImportError> {
        Ok(self.text(key)?.unwrap_or_default().to_ascii_lowercase())
    }

    pub fn number(&self, key: &str) -> Result<Option<u64>, ImportError> {
        self.parsed(key, "a whole number", |text| text.parse().ok())
    }

    pub fn required_number(&self, key: &str) -> Result<u64, ImportError> {
        self.number(key)?.ok_or_else(|| self.missing(key))
    }

    /// False if absent. The words are those that the kernel takes.
    pub fn flag(&self, key: &str) -> Result<bool, ImportError> {
        let parse = |text: &str| match text.to_ascii_lowercase().as_str() {
            "1" | "true" | "y" | "yes" | "on" => Some(true),
            "0" | "false" | "n" | "no" | "off" => Some(false),
            _ => None,
        };
        Ok(self.parsed(key, "true or false, or 1 or 0", parse)?.unwrap_or(false))
    }

    /// A UUID or an NGUID, with or without hyphens. All zeros is `None`, as in NVMe.
    pub fn identifier(&self, key: &str) -> Result<Option<Uuid>, ImportError> {
        let found =
            self.parsed(key, "32 hexadecimal digits", |text| Uuid::try_parse(&text.replace('-', "")).ok());
        Ok(found?.filter(|id| !id.is_nil()))
    }

    fn parsed<T>(
        &self,
        key: &str,
        expected: &'static str,
        parse: impl Fn(&str) -> Option<T>,
    ) -> Result<Option<T>, ImportError> {
        let node = self.get(key)?;
        let text = node.scalar().map_err(|_| node.malformed(expected))?;
        text.map(|text| parse(&text).ok_or_else(|| node.malformed(expected))).transpose()
    }

    /// nvmetcli saves most numbers as text, and restores either form.
    fn scalar(&self) -> Result<Option<String>, ImportError> {
        match self.value {
            Value::Null => Ok(None),
            Value::String(text) => Ok(Some(text.trim().to_owned()).filter(|text| !text.is_empty())),
            Value::Number(_) | Value::Bool(_) => Ok(Some(self.value.to_string())),
            _ => Err(self.malformed("text")),
        }
    }

    fn malformed(&self, expected: &'static str) -> ImportError {
        ImportError::Malformed(self.place.clone(), expected)
    }

    fn missing(&self, key: &str) -> ImportError {
        ImportError::Missing(format!("{}.{key}", self.place))
    }
}
