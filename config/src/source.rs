//! Reading a config's text, and saying where in it a problem is.

use std::fmt;
use std::fs::File;
use std::io::{self, Read};
use std::net::SocketAddr;
use std::path::{Path, PathBuf};

use serde::Deserialize;
use serde::de::DeserializeOwned;
use toml::Spanned;
use toml::de::{DeTable, DeValue, Deserializer, ValueDeserializer};

use crate::case::{REPEATED, fold_document};
use crate::key::Step;
use crate::{Address, Admin, Config, Key, Problem, default_state_dir, rules, with_suggestion, without_keys};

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
        let mut config = self.deserialize()?;
        for path in paths(&mut config).filter(|path| !path.as_os_str().is_empty()) {
            *path = self.absolute(path);
        }
        config.origin = std::path::absolute(&self.path).ok().filter(|_| self.path != Path::new(BUILT_IN));
        self.refuse([rules::problems(&config), rules::of_the_file_alone(&config)].concat())?;
        Ok(config)
    }

    /// Checks the syntax, and each key and value by itself.
    fn deserialize(&self) -> Result<Config, ConfigError> {
        let mut document = DeTable::parse(&self.text).map_err(|error| self.syntax_error(&error))?;
        let bad_keys = fold_document(document.get_mut());
        if !bad_keys.is_empty() {
            return Err(self.error(bad_keys));
        }
        Config::deserialize(Deserializer::from(document)).map_err(|error| {
            self.error([(error.span().map(|span| span.start), with_suggestion(error.message()))])
        })
    }

    /// As [`Self::parse`], for a config that replaces one that runs. An empty file is what a full disk or a slip leaves.
    pub fn parse_replacement(&self) -> Result<Config, ConfigError> {
        match DeTable::parse(&self.text) {
            Ok(document) if document.get_ref().is_empty() => {
                Err(self.error([(None, "it is empty, and would take away all that runs")]))
            }
            _ => self.parse(),
        }
    }

    /// The state directory, the admin API's address, and whether that speaks HTTPS. It passes over faults elsewhere in
    /// the text, since `rocewell reload` must reach the appliance to be told of them. But a fault may hide either key,
    /// and a default would then lead to another appliance, so a faulty text must state both.
    pub fn whereabouts(&self) -> Result<(PathBuf, SocketAddr, bool), ConfigError> {
        let (mut document, errors) = DeTable::parse_recoverable(&self.text);
        fold_document(document.get_mut());
        let root = DeValue::Table(document.into_inner());
        let admin = |field| root.get("admin")?.get_ref().get(field);
        let is_in_doubt = |error: &toml::de::Error| {
            let line = self.line_of(error).to_ascii_lowercase();
            let mut words = line.split(|each: char| !each.is_alphanumeric() && each != '_');
            words.any(|word| ["state_dir", "admin", "listen"].contains(&word))
        };
        if root.get("state_dir").is_none() || admin("listen").is_none() || errors.iter().any(is_in_doubt) {
            let doubt = "so it is not certain which appliance is meant; correct that, or give --admin and --token-file";
            self.deserialize()
                .map_err(|ConfigError(lines)| ConfigError([lines, vec![doubt.to_owned()]].concat()))?;
        }
        let state_dir = self.value::<PathBuf>(root.get("state_dir"))?;
        let listen = self.value::<Address<9420>>(admin("listen"))?.unwrap_or(Admin::default().listen);
        let state_dir = state_dir.map_or_else(default_state_dir, |path| self.absolute(&path));
        Ok((state_dir, listen.0, admin("tls_cert_file").is_some()))
    }

    fn value<T: DeserializeOwned>(&self, value: Option<&Spanned<DeValue>>) -> Result<Option<T>, ConfigError> {
        let read = |value: &Spanned<DeValue>| {
            let read = T::deserialize(ValueDeserializer::from(value.clone()));
            read.map_err(|error| self.error([(Some(value.span().start), error.message())]))
        };
        value.map(read).transpose()
    }

    fn absolute(&self, path: &Path) -> PathBuf {
        let joined = self.path.parent().unwrap_or(Path::new("")).join(path);
        std::path::absolute(&joined).unwrap_or(joined)
    }

    /// Fails if there are any problems.
    pub fn refuse(&self, problems: Vec<Problem>) -> Result<(), ConfigError> {
        if problems.is_empty() { Ok(()) } else { Err(self.locate(problems)) }
    }

    /// An error with the line of each problem.
    pub fn locate(&self, problems: impl IntoIterator<Item = Problem>) -> ConfigError {
        let (mut document, _) = DeTable::parse_recoverable(&self.text);
        fold_document(document.get_mut());
        let root = DeValue::Table(document.into_inner());
        self.error(problems.into_iter().map(|problem| (offset_of(&root, &problem.key), problem.cause)))
    }

    /// Text pasted from a web page or a document often has characters that only look like spaces and quotes.
    fn syntax_error(&self, error: &toml::de::Error) -> ConfigError {
        let (offset, line) = (error.span().map(|span| span.start), self.line_of(error));
        let is_lookalike =
            |each: &char| !each.is_ascii() && (each.is_whitespace() || "‘’“”\u{200b}".contains(*each));
        let hint = line.chars().find(is_lookalike).map(|found| {
            format!("; the line has U+{:04X}, where TOML needs a plain space or quote", u32::from(found))
        });
        let table = line.trim().trim_matches(['[', ']']).to_ascii_lowercase();
        let is_repeated = line.trim().starts_with('[') && REPEATED.contains(&table.as_str());
        let hint = hint.or(is_repeated.then(|| format!("; to have several, begin each with [[{table}]]")));
        self.error([(offset, format!("{}{}", error.message(), hint.unwrap_or_default()))])
    }

    fn line_of(&self, error: &toml::de::Error) -> &str {
        error.span().and_then(|span| self.text.lines().nth(self.line_index(span.start))).unwrap_or("")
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
