//! Keys are read in any letter case, but for those of labels and a right's prefix, which are the operator's own text.

use toml::Spanned;
use toml::de::{DeTable, DeValue};

/// Puts every key in lower case. Returns the offsets of those that then repeat another, and the causes.
pub(crate) fn fold_keys(table: &mut DeTable) -> Vec<(Option<usize>, String)> {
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
