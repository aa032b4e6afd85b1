//! Why a command failed, in the shape of the API's errors, whether or not it reached the appliance.

use std::fmt::{self, Display};
use std::io;

use serde::Serialize;
use serde_json::{Value, json};
use ureq::http::StatusCode;

use super::table::{cell, lines};

/// The codes that the commands give by themselves. The first four are the API's as well.
#[derive(Clone, Copy, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Code {
    Invalid,
    Unauthorized,
    PreconditionFailed,
    /// Only the API gives it.
    Conflict,
    Unreachable,
    Unconfirmed,
    Pending,
    Failed,
    Unhealthy,
    Output,
}

/// An object with `error`, `code` and perhaps `field`.
#[derive(Debug)]
pub struct Failure {
    body: Value,
    /// The appliance's, if it refused.
    pub status: Option<StatusCode>,
}

impl Failure {
    pub fn new(code: Code, cause: impl Display) -> Self {
        Self { body: json!({ "error": cause.to_string(), "code": code }), status: None }
    }

    pub fn refusal(status: StatusCode, answer: Value) -> Self {
        // An appliance that has not been restarted since an upgrade may give no code.
        let mut failure = Self { status: Some(status), ..Self::new(Code::Failed, "no cause was given") };
        answer.as_object().into_iter().flatten().for_each(|(name, value)| failure.body[name] = value.clone());
        failure
    }

    pub fn explained(mut self, cause: impl Display) -> Self {
        self.body["error"] = cause.to_string().into();
        self
    }

    pub fn is(&self, code: Code) -> bool {
        self.body["code"] == json!(code)
    }

    /// On one line, as it may follow the readings of `stats --watch`.
    pub fn json(&self) -> String {
        format!("{}\n", self.body)
    }
}

impl Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        // The API names a field, for which the commands have a flag.
        let cause = self.body["error"].as_str().unwrap_or_default();
        if let Some((field, cure)) =
            cause.strip_prefix("missing field `").and_then(|rest| rest.split_once('`'))
        {
            return write!(f, "it needs --{}{}", field.replace('_', "-"), cell(&cure.into()));
        }
        let field = self.body.get("field").map(|field| format!("{}: ", cell(field))).unwrap_or_default();
        write!(f, "{field}{}", lines(&self.body["error"]).join("\n"))
    }
}

impl std::error::Error for Failure {}

impl From<io::Error> for Failure {
    fn from(error: io::Error) -> Self {
        Self::new(Code::Output, format_args!("cannot write the output: {error}"))
    }
}
