//! One request to the API: sending it, waiting until it is done, and showing its answer.

use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use serde_json::{Value, json};
use ureq::http::StatusCode;

use super::admin::{Answer, Api, Request};
use super::failure::Failure;
use super::labels::{LabelEdit, LabelFilter, NewLabels};
use super::print;
use super::progress::Goal;
use super::table::{Columns, record, table};

/// Of an edit of labels, which starts again if another client has changed the resource.
const ATTEMPTS_MAX: usize = 16;

/// The fields of these objects that have been given.
pub fn given<const N: usize>(objects: [Value; N]) -> Value {
    let fields = objects.iter().filter_map(Value::as_object).flatten();
    fields.filter(|(_, value)| !value.is_null()).map(|(name, value)| (name, value.clone())).collect()
}

pub fn escaped(text: &str) -> String {
    utf8_percent_encode(text, NON_ALPHANUMERIC).to_string()
}

pub struct Call {
    request: Request,
    columns: Columns,
    labels: LabelEdit,
    goal: Option<Goal>,
    /// From a list to the rows of its table.
    rows: fn(Vec<Value>) -> Vec<Value>,
}

impl Call {
    pub fn new(method: &'static str, route: impl Into<String>, columns: Columns) -> Self {
        Self {
            request: Request::new(method, route),
            columns,
            labels: LabelEdit::default(),
            goal: None,
            rows: std::convert::identity,
        }
    }

    pub fn with(mut self, body: Value) -> Self {
        self.request.body = Some(body);
        self
    }

    pub fn query(mut self, key: &str, value: Option<impl ToString>) -> Self {
        let route = &mut self.request.route;
        if let Some(value) = value {
            let separator = if route.contains('?') { '&' } else { '?' };
            *route += &format!("{separator}{key}={}", escaped(&value.to_string()));
        }
        self
    }

    pub fn filtered(self, filter: LabelFilter) -> Self {
        filter.labels.into_iter().fold(self, |call, label| call.query("label", Some(label)))
    }

    /// For a creation, once it has its body.
    pub fn labelled(mut self, labels: NewLabels) -> Self {
        if let Some((body, labels)) = self.request.body.as_mut().zip(labels.into_map()) {
            body["labels"] = labels;
        }
        self
    }

    /// For a PATCH.
    pub fn relabelled(self, labels: LabelEdit) -> Self {
        Self { labels, ..self }
    }

    /// It is refused if the resource is no longer as it was `seen`.
    pub fn if_unchanged(mut self, seen: &Answer) -> Self {
        self.request.if_match.clone_from(&seen.etag);
        self
    }

    pub fn awaiting(self, goal: Goal) -> Self {
        Self { goal: Some(goal), ..self }
    }

    pub fn shown_as(self, rows: fn(Vec<Value>) -> Vec<Value>) -> Self {
        Self { rows, ..self }
    }

    pub fn run(self, api: &Api) -> Result<(), Failure> {
        self.show(api).map(drop)
    }

    /// The same, and returns the answer.
    pub fn show(mut self, api: &Api) -> Result<Value, Failure> {
        let answer = if self.labels.is_empty() { api.exchange(&self.request) } else { self.relabel(api) }?;
        let answer = match &self.goal {
            Some(goal) => goal.wait(api, answer)?,
            None => answer.settled()?,
        };
        print(&match &answer {
            Value::Null => String::new(),
            _ if api.json => format!("{answer:#}\n"),
            Value::Array(rows) => table(self.columns, &(self.rows)(rows.clone())),
            one if self.request.is_for_one() => record(self.columns, one),
            row => table(self.columns, std::slice::from_ref(row)),
        })?;
        Ok(answer)
    }

    /// The API replaces all of a resource's labels at once.
    fn relabel(&mut self, api: &Api) -> Result<Answer, Failure> {
        let mut attempts = 0;
        loop {
            let seen = api.exchange(&Request::new("GET", &self.request.route))?;
            self.request.body.get_or_insert(json!({}))["labels"] = self.labels.apply(&seen.body["labels"]);
            self.request.if_match = seen.etag;
            attempts += 1;
            match api.exchange(&self.request) {
                Err(Failure { status: Some(StatusCode::PRECONDITION_FAILED), .. })
                    if attempts < ATTEMPTS_MAX => {}
                outcome => return outcome,
            }
        }
    }
}
