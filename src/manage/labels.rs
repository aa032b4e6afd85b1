//! The `--label` flags of `create`, `set` and `list`.

use clap::Args;
use serde_json::Value;

#[derive(Args)]
pub struct NewLabels {
    /// A label to find it by. It may be repeated
    #[arg(long = "label", value_name = "KEY=VALUE", value_parser = label)]
    labels: Vec<(String, String)>,
}

#[derive(Args, Default)]
pub struct LabelEdit {
    /// Add or change a label, and keep the others. It may be repeated
    #[arg(long = "label", value_name = "KEY=VALUE", value_parser = label)]
    labels: Vec<(String, String)>,
    /// Remove a label. It may be repeated
    #[arg(long = "remove-label", value_name = "KEY", value_parser = key)]
    removed_labels: Vec<String>,
}

#[derive(Args)]
pub struct LabelFilter {
    /// Only those that have this label. If it is repeated, they must have all
    #[arg(long = "label", value_name = "KEY[=VALUE]")]
    pub labels: Vec<String>,
}

fn label(text: &str) -> Result<(String, String), &'static str> {
    let (key, value) = text.split_once('=').ok_or("write KEY=VALUE")?;
    Ok((key.to_owned(), value.to_owned()))
}

fn key(text: &str) -> Result<String, &'static str> {
    if text.contains('=') { Err("write the key alone") } else { Ok(text.to_owned()) }
}

impl NewLabels {
    pub fn into_map(self) -> Option<Value> {
        (!self.labels.is_empty()).then(|| self.labels.into_iter().collect())
    }
}

impl LabelEdit {
    pub fn is_empty(&self) -> bool {
        self.labels.is_empty() && self.removed_labels.is_empty()
    }

    pub fn apply(&self, present: &Value) -> Value {
        let mut labels = present.as_object().cloned().unwrap_or_default();
        labels.retain(|key, _| !self.removed_labels.contains(key));
        labels.extend(self.labels.iter().map(|(key, value)| (key.clone(), value.as_str().into())));
        labels.into()
    }
}
