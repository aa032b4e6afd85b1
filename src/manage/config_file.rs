//! Which config file a command is about.

use std::path::{Path, PathBuf};

const VARIABLE: &str = "ROCEWELL_CONFIG";

/// That of `--config`, or else the variable's.
pub fn chosen(flag: Option<&Path>) -> Option<PathBuf> {
    let from_variable = || std::env::var_os(VARIABLE).filter(|path| !path.is_empty()).map(PathBuf::from);
    flag.map(Path::to_owned).or_else(from_variable)
}
