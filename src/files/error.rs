use std::fmt::Display;
use std::io;

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Io(#[from] io::Error),
    #[error(transparent)]
    Library(#[from] rocewell::Error),
    #[error("{0}")]
    Refused(String),
    #[error("it changed while it was read; copy a snapshot, or stop what writes to it")]
    Changed,
    #[error("what it holds is not what was sent")]
    Mismatch,
    #[error("its bytes do not match its checksum")]
    Corrupt,
    #[error("interrupted")]
    Interrupted,
    #[error("{place}: {cause}")]
    At { place: String, cause: Box<Self> },
    #[error("{0}\nThe volume may hold a part of the copy. Do not use it until a copy has succeeded.")]
    Unfinished(Box<Self>),
}

pub fn refused<T>(cause: impl Into<String>) -> Result<T> {
    Err(Error::Refused(cause.into()))
}

pub trait At<T> {
    /// Says which file, object or volume an error is about.
    fn at(self, place: impl Display) -> Result<T>;
}

impl<T, E: Into<Error>> At<T> for Result<T, E> {
    fn at(self, place: impl Display) -> Result<T> {
        self.map_err(|cause| Error::At {
            place: printable(&place.to_string()),
            cause: Box::new(cause.into()),
        })
    }
}

/// A name must not steer the terminal, or pass for a second line.
pub fn printable(name: &str) -> String {
    name.chars()
        .map(|each| if each.is_control() { each.escape_default().to_string() } else { each.into() })
        .collect()
}
