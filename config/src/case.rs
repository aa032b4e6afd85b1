//! Keys are read in any letter case, but for those of labels and a right's prefix, which are the operator's own text.
//! A lone `[volume]` is read as `[[volume]]`.

use toml::Spanned;
use toml::de::{DeArray, DeTable, DeValue};

/// The tables that a file may have many of.
pub(crate) const REPEATED: [&str; 7] =
    ["listener", "pool", "volume", "export", "host", "bucket", "access_key"];

/// [`fold_keys`] for a whole file.
pub(crate) fn fold_document(document: &mut DeTable) -> Vec<(Option<usize>, String)> {
    let repeats = fold_keys(document);
    for (key, value) in document.iter_mut() {
        if REPEATED.contains(&key.get_ref().as_ref()) && value.get_ref().is_table() {
            *value = Spanned::new(value.span(), DeValue::Array(DeArray::from_iter([value.clone()])));
        }
    }
    repeats
}

/// Puts every key in lower case. Returns the offsets of those that then repeat another, and the causes.
fn fold_keys(table: &mut DeTable) -> Vec<(Option<usize>, String)> {
    let mut repeats = Vec::new();
    for (key, mut value) in std::mem::take(table) {
        let (span, mut folded) = (key.span(), key.get_ref().to_string());
        let name_bytes = folded.find('/').unwrap_or(folded.len());
        folded[..name_bytes].make_ascii_lowercase();
        if folded != "labels" {
            repeats.extend(fold_within(value.get_mut()));
        }
        let cause = format!("`{folded}` is also written in another letter case; keep to one");
        if table.insert(Spanned::new(span.clone(), folded.into()), value).is_some() {
            repeats.push((Some(span.start), cause));
        }
    }
    repeats
}

fn fold_within(value: &mut DeValue) -> Vec<(Option<usize>, String)> {
    match value {
        DeValue::Table(table) => fold_keys(table),
        DeValue::Array(items) => items.iter_mut().flat_map(|item| fold_within(item.get_mut())).collect(),
        _ => Vec::new(),
    }
}
