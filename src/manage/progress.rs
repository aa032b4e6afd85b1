//! Following a change that the appliance has answered with 202, until it is done or has failed.

use std::time::{Duration, Instant};

use serde_json::Value;
use ureq::http::StatusCode;

use super::admin::{Answer, Api};
use super::failure::{Code, Failure};
use super::table::cell;

const POLL_INTERVAL: Duration = Duration::from_millis(250);
const BUSY_STATES: [&str; 3] = ["opening", "creating", "rolling-back"];

/// Each has the route of a resource.
pub enum Goal {
    Ready(String),
    Gone(String),
    /// A pool's volume leaves the list first, and its pool holds it until its data has gone.
    Destroyed {
        route: String,
        pool: String,
        volume: String,
    },
}

enum Progress {
    Done(Value),
    /// With what was seen.
    Busy(String),
    Failed(String),
}

impl Goal {
    /// It outlasts a restart of the appliance, which finishes the work or undoes it.
    pub fn wait(&self, api: &Api, first: Answer) -> Result<Value, Failure> {
        // Work that does not show in the state cannot be seen to end.
        if !first.is_pending || matches!(self, Self::Ready(_)) && !is_busy(&first.body) {
            return first.settled();
        }
        let (Self::Ready(route) | Self::Gone(route) | Self::Destroyed { route, .. }) = self;
        let start = Instant::now();
        eprintln!("{route} is not done yet; waiting for up to {} s", api.wait);
        loop {
            match self.look(api, route).unwrap_or_else(|failure| Progress::Busy(failure.to_string())) {
                Progress::Done(answer) => return Ok(answer),
                Progress::Failed(cause) => {
                    return Err(Failure::new(Code::Failed, format!("{route} {cause}")));
                }
                Progress::Busy(seen) if start.elapsed() >= Duration::from_secs(api.wait) => {
                    let cause = format!(
                        "{route} is not done ({seen}), and may yet be; see `rocewell status` and `rocewell audit`"
                    );
                    return Err(Failure::new(Code::Pending, cause));
                }
                Progress::Busy(_) => std::thread::sleep(POLL_INTERVAL),
            }
        }
    }

    fn look(&self, api: &Api, route: &str) -> Result<Progress, Failure> {
        let found = match api.send("GET", route, None) {
            Err(Failure { status: Some(StatusCode::NOT_FOUND), .. }) => None,
            found => Some(found?),
        };
        Ok(match (self, found) {
            (Self::Ready(_), None) => {
                Progress::Failed("could not be made; the appliance's log says why".into())
            }
            (Self::Ready(_), Some(found)) if is_busy(&found) => Progress::Busy(cell(&found["state"])),
            (Self::Ready(_), Some(found)) if found["state"] == "offline" => {
                Progress::Failed("is offline; see `rocewell status`".into())
            }
            (Self::Ready(_), Some(found)) if found["rollback_error"].is_string() => {
                Progress::Failed(format!("was not rolled back: {}", cell(&found["rollback_error"])))
            }
            (Self::Ready(_), Some(found)) => Progress::Done(found),
            (_, Some(_)) => Progress::Busy("it is still there".into()),
            (Self::Gone(_), None) => Progress::Done(Value::Null),
            (Self::Destroyed { pool, volume, .. }, None) => {
                let pool = api.send("GET", &format!("pools/{pool}"), None)?;
                let is_held = pool["undeclared"].as_array().into_iter().flatten().any(|name| name == volume);
                match is_held || pool["state"] != "online" {
                    true => Progress::Busy("its pool still holds its data".into()),
                    false => Progress::Done(Value::Null),
                }
            }
        })
    }
}

fn is_busy(resource: &Value) -> bool {
    BUSY_STATES.iter().any(|state| resource["state"] == *state)
}
