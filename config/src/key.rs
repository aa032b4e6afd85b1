//! Places in a config, and what is wrong there.

use std::fmt;

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Step {
    Field(&'static str),
    Index(usize),
}

/// The path to a value, such as `volume[1].size`. The default is the config as a whole.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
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

    /// The rest of the path, if it starts with `outer`.
    pub fn within(&self, outer: &Key) -> Option<Self> {
        self.0.strip_prefix(&outer.0[..]).map(|steps| Self(steps.to_vec()))
    }

    pub fn problem(self, cause: impl fmt::Display) -> Problem {
        Problem { key: self, cause: cause.to_string() }
    }
}

impl fmt::Display for Key {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.0.iter().enumerate().try_for_each(|(depth, step)| match step {
            Step::Field(field) if depth == 0 => f.write_str(field),
            Step::Field(field) => write!(f, ".{field}"),
            Step::Index(index) => write!(f, "[{index}]"),
        })
    }
}

/// Something that is wrong with one value of a config.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Problem {
    pub key: Key,
    pub cause: String,
}
