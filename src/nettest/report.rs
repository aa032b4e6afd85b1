//! The checks' results: a line for each as it ends, or JSON at the end.

use std::io::{self, Write};

use serde::Serialize;
use serde_json::{Map, Value, json};

use super::fault::Fault;
use crate::error::CommandError;

const FAILED: &str = "failed";

#[derive(Serialize)]
struct Check {
    name: &'static str,
    verdict: &'static str,
    summary: String,
    cause: Option<String>,
    cure: Option<String>,
}

pub struct Report {
    is_json: bool,
    checks: Vec<Check>,
    figures: Map<String, Value>,
    printed: io::Result<()>,
}

impl Report {
    pub fn new(is_json: bool) -> Self {
        Self { is_json, checks: Vec::new(), figures: Map::new(), printed: Ok(()) }
    }

    pub fn figures(&mut self, name: &str, figures: impl Serialize) {
        self.figures.insert(name.into(), json!(figures));
    }

    pub fn add(&mut self, name: &'static str, summary: String, fault: Option<Fault>) {
        let verdict =
            fault.as_ref().map_or("ok", |fault| if fault.is_failure() { FAILED } else { "warning" });
        let (cause, cure) = fault.map(|fault| (fault.to_string(), fault.cure())).unzip();
        self.push(Check { name, verdict, summary, cause, cure });
    }

    pub fn skip(&mut self, name: &'static str, reason: &str) {
        self.push(Check { name, verdict: "skipped", summary: reason.into(), cause: None, cure: None });
    }

    fn push(&mut self, check: Check) {
        if !self.is_json && self.printed.is_ok() {
            let mut text = format!("{:<14}{:<9}{}\n", check.name, check.verdict, check.summary);
            if let (Some(cause), Some(cure)) = (&check.cause, &check.cure) {
                text += &format!("  cause: {cause}\n  cure: {cure}\n");
            }
            self.printed = io::stdout().write_all(text.as_bytes());
        }
        self.checks.push(check);
    }

    pub fn finish(mut self) -> Result<(), CommandError> {
        let failed = Vec::from_iter(self.checks.iter().filter(|it| it.verdict == FAILED).map(|it| it.name));
        if self.is_json {
            self.figures
                .extend([("passed".into(), failed.is_empty().into()), ("checks".into(), json!(self.checks))]);
            self.printed = writeln!(io::stdout(), "{:#}", Value::Object(self.figures));
        }
        self.printed.map_err(|error| format!("cannot print the report: {error}"))?;
        if failed.is_empty() {
            Ok(())
        } else {
            Err(format!("the path failed the test: {}", failed.join(", ")).into())
        }
    }
}
