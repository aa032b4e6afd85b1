//! Places in a config, and what is wrong there.

use std::fmt;

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Step {
    Field(&'static str),
    Index(usize),
}

/// The path to a value, such as `volume[1].size`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Key(pub(crate) Vec<Step>);

impl Key {
    pub fn new(field: &'static str) -> Self {
        Self(vec![Step::Field(field)])
    }

    pub fn field(&self, field: &'static str) -> Self {
        Self([&self.0[..], &[Step::Field(field)]].concat())
    }

    pub fn index(&self, index: usize) -> Self {
        Self([&self.0[..], &[Step::Index(index)]].concat())
    }

    pub fn problem(self, cause: impl fmt::Display) -> Problem {
        Problem { key: self, cause: cause.to_string() }
    }
}

/// Something that is wrong with one value of a config.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Problem {
    pub key: Key,
    pub cause: String,
}
