//! Lets a request repeat an answer without stating what the appliance chose.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use utoipa::ToSchema;

use super::ApiResult;
use super::extract::{Fields, from_fields};

pub const FIELD: &str = "chosen";

/// The fields whose values are not the ones that were stated. In a request, such a field stands for what was stated
/// unless its value has been changed.
#[derive(Default, Serialize, Deserialize, ToSchema)]
pub struct Chosen(BTreeMap<String, Choice>);

#[derive(Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct Choice {
    #[serde(default)]
    value: Value,
    #[serde(default)]
    stated: Value,
}

impl Chosen {
    pub fn with(mut self, field: &str, value: impl Serialize, stated: impl Serialize) -> Self {
        let (value, stated) = (json!(value), json!(stated));
        if value != stated {
            self.0.insert(field.to_owned(), Choice { value, stated });
        }
        self
    }
}

/// Takes `chosen` out of a request, and gives those fields the values that were stated.
pub fn restore(fields: &mut Fields) -> ApiResult<()> {
    #[derive(Deserialize)]
    struct Part {
        chosen: Option<Chosen>,
    }

    let Part { chosen } = from_fields(fields.remove_entry(FIELD).into_iter().collect())?;
    for (field, Choice { value, stated }) in chosen.unwrap_or_default().0 {
        if fields.get(&field).unwrap_or(&Value::Null) == &value {
            fields.insert(field, stated);
        }
    }
    Ok(())
}
