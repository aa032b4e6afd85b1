//! Which resources a list is asked for.

use rocewell_config::{Labels, Name};

use super::{ApiError, ApiResult};

pub const LABEL: &str = "label";

/// All that it has must hold.
#[derive(Default)]
pub struct Selection {
    /// Without a value, any will do.
    labels: Vec<(String, Option<String>)>,
    fields: Vec<(String, Name)>,
}

impl Selection {
    /// A misspelt filter is refused, as its client would take the whole list for the selection.
    pub fn parse(query: Vec<(String, String)>, filters: &[&str]) -> ApiResult<Self> {
        let mut selection = Self::default();
        for (parameter, text) in query {
            let invalid = |cause: String| ApiError::invalid(&parameter, cause);
            if parameter == LABEL {
                let (key, value) =
                    text.split_once('=').map_or((&*text, None), |(key, value)| (key, Some(value)));
                let label = [(key.to_owned(), value.unwrap_or_default().to_owned())];
                Labels::try_from(std::collections::BTreeMap::from(label)).map_err(invalid)?;
                selection.labels.push((key.to_owned(), value.map(str::to_owned)));
            } else if filters.contains(&parameter.as_str()) {
                let name = text.parse().map_err(invalid)?;
                selection.fields.push((parameter, name));
            } else {
                let known = [&[LABEL], filters].concat().join(", ");
                return Err(invalid(format!("this list has no filter {parameter:?}; it has: {known}")));
            }
        }
        Ok(selection)
    }

    pub fn admits(&self, labels: &Labels) -> bool {
        let holds = |(key, wanted): &(String, Option<String>)| {
            labels.get(key).is_some_and(|value| wanted.as_deref().is_none_or(|wanted| wanted == value))
        };
        self.labels.iter().all(holds)
    }

    pub fn admits_field(&self, field: &str, value: Option<&Name>) -> bool {
        self.fields.iter().all(|(filter, wanted)| filter != field || Some(wanted) == value)
    }

    pub fn among<T>(&self, mut all: Vec<T>, labels: impl Fn(&T) -> &Labels) -> Vec<T> {
        all.retain(|each| self.admits(labels(each)));
        all
    }
}
