//! The config that is being made, and the files with its secrets.

use std::collections::HashSet;
use std::fs::{self, DirBuilder, File};
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use rocewell_config::Source;
use toml::Value;

use super::error::ImportError;
use super::report::Report;

/// Of a name, before a number that makes it unique.
const NAME_BYTES_MAX: usize = 100;

/// A key of a table, and its value unless it is left to its default.
pub type Line = (&'static str, Option<Value>);

pub fn line(key: &'static str, value: impl Into<Value>) -> Line {
    (key, Some(value.into()))
}

pub fn optional(key: &'static str, value: Option<impl Into<Value>>) -> Line {
    (key, value.map(Into::into))
}

/// It has only `[[tables]]`, so it can be added to the end of another config.
#[derive(Default)]
pub struct Document {
    tables: String,
    names: HashSet<(&'static str, String)>,
    /// `None` if the config is to be printed.
    key_directory: Option<PathBuf>,
    secrets: Vec<(PathBuf, String)>,
}

impl Document {
    pub fn new(output: Option<&Path>) -> Result<Self, ImportError> {
        let Some(output) = output else { return Ok(Self::default()) };
        let unusable = |error| ImportError::Write(output.to_owned(), error);
        let path = std::path::absolute(output).map_err(unusable)?;
        let stem = path
            .to_str()
            .and(path.file_stem())
            .ok_or_else(|| unusable(io::ErrorKind::InvalidFilename.into()))?;
        let key_directory = Some(path.with_file_name(format!("{}-keys", stem.display())));
        Ok(Self { key_directory, ..Self::default() })
    }

    /// A valid name that is like `wanted`, and new among those of its `kind`.
    pub fn name(&mut self, kind: &'static str, wanted: &str) -> String {
        let words = wanted.split(|each: char| !each.is_ascii_alphanumeric() && !"._-".contains(each));
        let joined = Vec::from_iter(words.filter(|word| !word.is_empty())).join("-");
        let base = joined.trim_start_matches(['.', '_', '-']);
        let base = if base.is_empty() { kind } else { &base[..base.len().min(NAME_BYTES_MAX)] };
        let (mut name, mut number) = (base.to_owned(), 1);
        while !self.names.insert((kind, name.clone())) {
            number += 1;
            name = format!("{base}_{number}");
        }
        name
    }

    pub fn table(&mut self, kind: &str, lines: impl IntoIterator<Item = Line>) {
        self.tables += &format!("\n[[{kind}]]\n");
        self.tables
            .extend(lines.into_iter().filter_map(|(key, value)| Some(format!("{key} = {}\n", value?))));
    }

    /// The path of a file that will hold `content`.
    pub fn secret(&mut self, wanted: &str, extension: &'static str, content: &str) -> String {
        let name = format!("{}.{extension}", self.name(extension, wanted));
        let path = self.key_directory.clone().unwrap_or_default().join(name);
        self.secrets.push((path.clone(), format!("{}\n", content.trim_end())));
        path.display().to_string()
    }

    /// The whole config, once the config's own parser has accepted it.
    pub fn text(&self, report: &Report) -> Result<String, ImportError> {
        if self.key_directory.is_none() && !self.secrets.is_empty() {
            return Err(ImportError::KeysNeedOutput);
        }
        let text = format!("\n# Made by `rocewell import`.\n{}{}", report.as_comments(), self.tables);
        match Source::new("", &text).parse() {
            Ok(_) => Ok(text),
            Err(error) => {
                // Each line is `:LINE: CAUSE`, and the lines of a file that is not written would mislead.
                let lines = error.to_string();
                let causes = lines.lines().map(|line| line.split_once(": ").map_or(line, |(_, cause)| cause));
                Err(ImportError::Unservable(Vec::from_iter(causes).join("; ")))
            }
        }
    }

    /// Makes all the files, or leaves none.
    pub fn save(&self, path: &Path, text: &str, report: &mut Report) -> Result<(), ImportError> {
        create(path, text)?;
        report.wrote(
            path.display(),
            "serve it only once the old target has stopped and `rocewell check` passes",
        );
        let Some(directory) = self.key_directory.as_deref().filter(|_| !self.secrets.is_empty()) else {
            return Ok(());
        };
        let made = DirBuilder::new().mode(0o700).create(directory).map_err(|error| failure(directory, error));
        let filled = made.and_then(|()| {
            let written = self.secrets.iter().try_for_each(|(path, content)| create(path, content));
            written.inspect_err(|_| drop(fs::remove_dir_all(directory)))
        });
        report
            .wrote(directory.display(), "the keys; give this directory to the user that runs the appliance");
        filled.inspect_err(|_| drop(fs::remove_file(path)))
    }
}

/// Even the config is private: a host's name is all that it takes to enter as a host without a key.
fn create(path: &Path, content: &str) -> Result<(), ImportError> {
    let file = File::options().write(true).create_new(true).mode(0o600).open(path);
    let mut file = file.map_err(|error| failure(path, error))?;
    let written = file.write_all(content.as_bytes()).and_then(|()| file.sync_all());
    written.inspect_err(|_| drop(fs::remove_file(path))).map_err(|error| failure(path, error))
}

fn failure(path: &Path, error: io::Error) -> ImportError {
    match error.kind() {
        io::ErrorKind::AlreadyExists => ImportError::Exists(path.to_owned()),
        _ => ImportError::Write(path.to_owned(), error),
    }
}
