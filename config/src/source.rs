//! Reading a config's text, and saying where in it a problem is.

use std::fmt;
use std::fs::File;
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use serde::Deserialize;
use toml::Spanned;
use toml::de::{DeTable, DeValue, Deserializer};

use crate::case::fold_keys;
use crate::key::Step;
use crate::{Config, Key, Problem, rules, with_suggestion, without_keys};

const BUILT_IN: &str = "built-in config";
const FILE_BYTES_MAX: u64 = 64 << 20;

/// One or more problems, each on a line of its own as `FILE:LINE: CAUSE`.
#[derive(Debug, thiserror::Error)]
#[error("{}", .0.join("\n"))]
pub struct ConfigError(Vec<String>);

/// A config's text, and where it came from.
pub struct Source {
    path: PathBuf,
    text: String,
}

impl Source {
    pub fn new(path: impl Into<PathBuf>, text: &str) -> Self {
        Self { path: path.into(), text: text.trim_start_matches('\u{feff}').to_owned() }
    }

    /// Reads the file at `path`, or gives the built-in config if there is no path.
    pub fn read(path: Option<&Path>) -> Result<Self, ConfigError> {
        let Some(path) = path else {
            return Ok(Self::new(BUILT_IN, include_str!("../default.toml")));
        };
        let bytes = read_bounded(path)
            .map_err(|error| ConfigError(vec![format!("{}: cannot read it: {error}", path.display())]))?;
        let text = bytes.utf8_chunks().next().map_or("", |chunk| chunk.valid());
        let source = Self::new(path, text);
        if text.len() < bytes.len() || text.contains('\0') {
            let offset = source.text.find('\0').unwrap_or(source.text.len());
            return Err(source.error([(Some(offset), "this is not UTF-8 text; save the file as UTF-8")]));
        }
        Ok(source)
    }

    /// The valid config that the text describes, with relative paths starting at the file's directory.
    pub fn parse(&self) -> Result<Config, ConfigError> {
        let mut document = DeTable::parse(&self.text).map_err(|error| self.syntax_error(&error))?;
        let bad_keys = fold_keys(document.get_mut());
        if !bad_keys.is_empty() {
            return Err(self.error(bad_keys));
        }
        let mut config = Config::deserialize(Deserializer::from(document)).map_err(|error| {
            self.error([(error.span().map(|span| span.start), with_suggestion(error.message()))])
        })?;
        for path in paths(&mut config).filter(|path| !path.as_os_str().is_empty()) {
            let joined = self.path.parent().unwrap_or(Path::new("")).join(&*path);
            *path = std::path::absolute(&joined).unwrap_or(joined);
        }
        config.origin = std::path::absolute(&self.path).ok().filter(|_| self.path != Path::new(BUILT_IN));
        self.refuse([rules::problems(&config), rules::of_the_file_alone(&config)].concat())?;
        Ok(config)
    }

    /// The same, for a config that replaces one that runs. An empty file is what a full disk or a slip leaves.
    pub fn parse_replacement(&self) -> Result<Config, ConfigError> {
        match DeTable::parse(&self.text) {
            Ok(document) if document.get_ref().is_empty() => {
                Err(self.error([(None, "it is empty, and would take away all that runs")]))
            }
            _ => self.parse(),
        }
    }

    /// Fails if there are any problems.
    pub fn refuse(&self, problems: Vec<Problem>) -> Result<(), ConfigError> {
        if problems.is_empty() { Ok(()) } else { Err(self.locate(problems)) }
    }

    /// An error with the line of each problem.
    pub fn locate(&self, problems: impl IntoIterator<Item = Problem>) -> ConfigError {
        let (mut document, _) = DeTable::parse_recoverable(&self.text);
        fold_keys(document.get_mut());
        let root = DeValue::Table(document.into_inner());
        self.error(problems.into_iter().map(|problem| (offset_of(&root, &problem.key), problem.cause)))
    }

    /// Text pasted from a web page or a document often has characters that only look like spaces and quotes.
    fn syntax_error(&self, error: &toml::de::Error) -> ConfigError {
        let offset = error.span().map(|span| span.start);
        let line = offset.and_then(|offset| self.text.lines().nth(self.line_index(offset))).unwrap_or("");
        let is_lookalike =
            |each: &char| !each.is_ascii() && (each.is_whitespace() || "‘’“”\u{200b}".contains(*each));
        let hint = line.chars().find(is_lookalike).map(|found| {
            format!("; the line has U+{:04X}, where TOML needs a plain space or quote", u32::from(found))
        });
        self.error([(offset, format!("{}{}", error.message(), hint.unwrap_or_default()))])
    }

    fn line_index(&self, offset: usize) -> usize {
        self.text.bytes().take(offset).filter(|&byte| byte == b'\n').count()
    }

    fn error(&self, causes: impl IntoIterator<Item = (Option<usize>, impl fmt::Display)>) -> ConfigError {
        let describe = |(offset, cause): (Option<usize>, _)| {
            let line = offset.map(|offset| format!(":{}", self.line_index(offset) + 1)).unwrap_or_default();
            let cause = without_keys(&format!("{cause}"));
            format!("{}{line}: {cause}", self.path.display()).replace(char::is_control, " ")
        };
        ConfigError(causes.into_iter().map(describe).collect())
    }
}

fn paths(config: &mut Config) -> impl Iterator<Item = &mut PathBuf> {
    let volumes =
        config.volumes.iter_mut().flat_map(|it| [&mut it.path, &mut it.preload, &mut it.ceph_config]);
    let hosts = config.hosts.iter_mut();
    let hosts =
        hosts.flat_map(|it| [&mut it.secret_file, &mut it.controller_secret_file, &mut it.tls_key_file]);
    let keys = config.access_keys.iter_mut().map(|key| &mut key.secret_file);
    let tls = [&mut config.admin.tls_cert_file, &mut config.admin.tls_key_file];
    let listeners = config.listeners.iter_mut().flat_map(|it| [&mut it.tls_cert_file, &mut it.tls_key_file]);
    let pools = config.pools.iter_mut().flat_map(|it| [&mut it.path, &mut it.ceph_config]);
    let files = volumes.chain(pools).chain(hosts).chain(keys).chain(tls).chain(listeners).flatten();
    let buckets = config.buckets.iter_mut().map(|bucket| &mut bucket.path);
    files.chain(buckets).chain(&mut config.data_dirs).chain([&mut config.state_dir])
}

fn read_bounded(path: &Path) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    if File::open(path)?.take(FILE_BYTES_MAX + 1).read_to_end(&mut bytes)? as u64 > FILE_BYTES_MAX {
        return Err(io::Error::other(format!("it is over {} MiB", FILE_BYTES_MAX >> 20)));
    }
    Ok(bytes)
}

/// Where `key` is written, or else the nearest table around it that is.
fn offset_of(root: &DeValue, key: &Key) -> Option<usize> {
    let mut found: Option<&Spanned<DeValue>> = None;
    for step in &key.0 {
        let parent = found.map_or(root, Spanned::get_ref);
        let child = match *step {
            Step::Field(field) => parent.get(field),
            Step::Index(index) => parent.get(index),
        };
        let Some(child) = child else { break };
        found = Some(child);
    }
    found.map(|value| value.span().start)
}
