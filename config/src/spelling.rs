//! "Did you mean".

/// The one of `known` that `word` is most likely a misspelling of.
pub(crate) fn closest<'a>(word: &str, known: impl IntoIterator<Item = &'a str>) -> Option<&'a str> {
    let word = word.get(..64).unwrap_or(word).to_ascii_lowercase();
    let distances = known.into_iter().map(|known| (strsim::osa_distance(&word, known), known));
    distances.filter(|(distance, known)| *distance <= known.len().div_ceil(3)).min().map(|(_, known)| known)
}

/// Rewrites serde's "unknown field `a`, expected one of `b`, `c`" if one of those is close. An export's lack of `hosts`
/// gets its cure too.
pub fn with_suggestion(message: &str) -> String {
    if message == "missing field `hosts`" {
        return format!("{message}; give a list of the NQNs that may connect, or \"any\"");
    }
    let suggest = || {
        let (word, known) = message.strip_prefix("unknown field `")?.rsplit_once("`, expected ")?;
        let meant = closest(word, known.split('`').skip(1).step_by(2))?;
        Some(format!("unknown field `{word}`; did you mean `{meant}`?"))
    };
    suggest().unwrap_or_else(|| message.to_owned())
}
