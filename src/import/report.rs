//! What an import tells the operator.

use std::collections::HashSet;
use std::fmt::{self, Display};

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
enum Kind {
    Disk,
    LeftOut,
    Warning,
    Wrote,
}

#[derive(Default)]
pub struct Report {
    lines: Vec<(Kind, String)>,
}

impl Report {
    /// A namespace that is carried over.
    pub fn disk(&mut self, subject: impl Display, description: impl Display) {
        self.add(Kind::Disk, subject, description);
    }

    /// What the old target had, and the new config has not.
    pub fn leave_out(&mut self, subject: impl Display, cause: impl Display) {
        self.add(Kind::LeftOut, subject, cause);
    }

    /// What is carried over with a difference, or may be.
    pub fn warn(&mut self, subject: impl Display, difference: impl Display) {
        self.add(Kind::Warning, subject, difference);
    }

    pub fn wrote(&mut self, subject: impl Display, content: impl Display) {
        self.add(Kind::Wrote, subject, content);
    }

    /// Settings of a later version, or misspelt ones. Any of them could be a protection.
    pub fn unknown(&mut self, subject: impl Display, settings: &[&str]) {
        if !settings.is_empty() {
            self.leave_out(
                subject,
                format_args!("settings that import does not know: {}", settings.join(", ")),
            );
        }
    }

    fn add(&mut self, kind: Kind, subject: impl Display, text: impl Display) {
        self.lines.push((kind, printable(&format!("{subject}: {text}"))));
    }

    /// What was left out or differs, to be kept with the config.
    pub fn as_comments(&self) -> String {
        self.listed(|kind| matches!(kind, Kind::LeftOut | Kind::Warning), "# ")
    }

    fn listed(&self, select: impl Fn(Kind) -> bool, prefix: &str) -> String {
        let mut seen = HashSet::new();
        let mut lines = Vec::from_iter(self.lines.iter().filter(|line| select(line.0) && seen.insert(*line)));
        lines.sort_by_key(|(kind, _)| *kind);
        let label = |kind: &Kind| match kind {
            Kind::Disk => "disk",
            Kind::LeftOut => "left out",
            Kind::Warning => "warning",
            Kind::Wrote => "wrote",
        };
        lines.iter().map(|(kind, text)| format!("{prefix}{:9} {text}\n", label(kind))).collect()
    }
}

impl Display for Report {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str(&self.listed(|_| true, ""))
    }
}

/// A name from the input must not end a comment, or steer a terminal.
pub fn printable(text: &str) -> String {
    let escape =
        |each: char| if each.is_control() { each.escape_default().collect() } else { each.to_string() };
    text.chars().map(escape).collect()
}
