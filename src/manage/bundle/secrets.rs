//! The appliance shows no secret, but one may have been pasted where it does not belong, as into a label. So every
//! secret that can be read here is looked for in the bundle, as is all that has the form of a key.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};

use rocewell_config::without_keys;
use rocewell_control::{MONITOR_TOKEN_FILE, TOKEN_FILE};
use toml::{Table, Value};

use crate::manage::admin::Place;

const HIDDEN: &str = "(secret)";
/// No token or secret is shorter.
const SECRET_BYTES_MIN: usize = 16;
const FILE_BYTES_MAX: u64 = 1 << 20;

/// The longest first, as one may hold another.
pub struct Secrets(Vec<String>);

pub fn read_table(config: &Path) -> Option<Table> {
    fs::read_to_string(config).ok()?.trim_start_matches('\u{feff}').parse().ok()
}

/// The values of the keys that name a file with a secret.
fn named_files(value: &Value) -> Vec<&str> {
    let of_field = |(key, value)| match (str::to_ascii_lowercase(String::as_str(key)), Value::as_str(value)) {
        (key, Some(path)) if key.ends_with("secret_file") || key.ends_with("key_file") => vec![path],
        _ => named_files(value),
    };
    match value {
        Value::Table(table) => table.iter().flat_map(of_field).collect(),
        Value::Array(items) => items.iter().flat_map(named_files).collect(),
        _ => Vec::new(),
    }
}

/// It looks first, as opening a FIFO would hang.
fn read_small(path: &Path) -> Option<String> {
    fs::metadata(path).ok().filter(|found| found.is_file() && found.len() <= FILE_BYTES_MAX)?;
    Some(String::from_utf8_lossy(&fs::read(path).ok()?).replace('\u{feff}', ""))
}

/// What follows the last directory that exists. It may be the secret itself, in place of its file's name.
fn unfound_part<'a>(base: &Path, name: &'a str) -> &'a str {
    let is_found = |(slash, _): &(usize, _)| *slash > 0 && base.join(&name[..*slash]).is_dir();
    name.rmatch_indices('/').find(is_found).map_or(name, |(slash, _)| &name[slash + 1..])
}

impl Secrets {
    pub fn find(place: Option<&Place>, config: Option<&Path>, running: Option<&String>) -> Self {
        let tables = [config.and_then(read_table), running.and_then(|text| text.parse().ok())];
        let tables = Value::Array(tables.into_iter().flatten().map(Value::Table).collect());
        let base = config.and_then(Path::parent).unwrap_or(Path::new(""));
        let (mut files, mut texts) = (Vec::<PathBuf>::new(), Vec::new());
        for name in named_files(&tables) {
            match base.join(name) {
                path if path.exists() => files.push(path),
                _ => texts.push(unfound_part(base, name).to_owned()),
            }
        }
        let stated =
            tables.as_array().into_iter().flatten().filter_map(|table| table.get("state_dir")?.as_str());
        for state_dir in stated.map(|path| base.join(path)).chain(place.map(|place| place.state_dir.clone()))
        {
            files.extend([TOKEN_FILE, MONITOR_TOKEN_FILE].map(|name| state_dir.join(name)));
            files.extend(
                fs::read_dir(state_dir.join("keys"))
                    .into_iter()
                    .flatten()
                    .flatten()
                    .map(|entry| entry.path()),
            );
        }
        files.extend(place.and_then(|place| place.token_file.clone()));
        texts.extend(files.iter().filter_map(|path| read_small(path)));

        // A host's key has its bytes between colons, and a key in PEM has them in lines.
        let words = texts
            .iter()
            .flat_map(|text| text.split_whitespace())
            .flat_map(|word| word.split(':').chain([word]));
        let as_quoted = |word: &str| [word.to_owned(), word.replace('\\', "\\\\").replace('"', "\\\"")];
        let all =
            BTreeSet::from_iter(words.filter(|word| word.len() >= SECRET_BYTES_MIN).flat_map(as_quoted));
        let mut all = Vec::from_iter(all);
        all.sort_by_key(|secret| std::cmp::Reverse(secret.len()));
        Self(all)
    }

    pub fn hide(&self, text: &str) -> String {
        let text = self.0.iter().fold(without_keys(text), |text, secret| match text.contains(secret) {
            true => text.replace(secret, HIDDEN),
            false => text,
        });
        let text =
            hide_after(&text, "PRIVATE KEY-----", |rest| rest.find(['"', '\'', '\n']).or(Some(rest.len())));
        // A URL's user and password.
        hide_after(&text, "://", |rest| {
            rest[..rest.find(['/', '"', '\'', ' ', '\n']).unwrap_or(rest.len())].rfind('@')
        })
    }
}

/// After each `mark`, it hides as many bytes as `length` says of what follows.
fn hide_after(text: &str, mark: &str, length: impl Fn(&str) -> Option<usize>) -> String {
    let mut pieces = text.split(mark);
    let first = pieces.next().unwrap_or_default().to_owned();
    pieces.fold(first, |done, rest| match length(rest) {
        Some(length) => done + mark + HIDDEN + &rest[length..],
        None => done + mark + rest,
    })
}
