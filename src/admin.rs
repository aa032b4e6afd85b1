//! The commands that talk to a running appliance's admin API.

use std::fs;
use std::path::PathBuf;
use std::time::Duration;

use clap::{Args, Subcommand};
use rocewell_config::{Name, default_state_dir};
use rocewell_control::TOKEN_FILE;
use serde_json::Value;

use crate::Failure;

const TIMEOUT: Duration = Duration::from_secs(30);

#[derive(Args)]
pub struct VolumeCommand {
    #[command(subcommand)]
    action: VolumeAction,
    #[command(flatten)]
    api: Api,
}

#[derive(Subcommand)]
enum VolumeAction {
    /// Serve an offline volume as it is now, under a new identity unless the config fixes one
    Accept { name: Name },
}

#[derive(Args)]
struct Api {
    /// The appliance's admin API
    #[arg(long, global = true, value_name = "URL", default_value = "http://127.0.0.1:9420")]
    admin: String,
    /// The file that holds its token [default: admin.token in the default state directory]
    #[arg(long, global = true, value_name = "FILE")]
    token_file: Option<PathBuf>,
    /// Print the API's answer as it is
    #[arg(long, global = true)]
    json: bool,
}

impl VolumeCommand {
    pub fn run(self) -> Result<(), Failure> {
        let VolumeAction::Accept { name } = self.action;
        let volume = self.api.post(&format!("volumes/{name}/accept"))?;
        if self.api.json {
            println!("{volume}");
        } else {
            println!("Accepted volume {name}: UUID {}, NGUID {}", volume["uuid"], volume["nguid"]);
        }
        Ok(())
    }
}

impl Api {
    fn post(&self, route: &str) -> Result<Value, Failure> {
        let path = self.token_file.clone().unwrap_or_else(|| default_state_dir().join(TOKEN_FILE));
        let token = fs::read_to_string(&path).map_err(|error| {
            format!("cannot read the token in {}: {error}; see --token-file", path.display())
        })?;
        let scheme = if self.admin.contains("://") { "" } else { "http://" };
        let url = format!("{scheme}{}/api/v1/{route}", self.admin.trim_end_matches('/'));
        // The token goes to the appliance alone: through no proxy, and after no redirect.
        let settings = ureq::Agent::config_builder().proxy(None).max_redirects(0).http_status_as_error(false);
        let request = settings.timeout_global(Some(TIMEOUT)).build().new_agent().post(&url);
        let sent = request.header("Authorization", format!("Bearer {}", token.trim())).send_empty();
        let mut response =
            sent.map_err(|error| format!("cannot reach {}: {error}; see --admin", self.admin))?;
        let status = response.status();
        let answer: Value = serde_json::from_slice(&response.body_mut().read_to_vec()?)
            .map_err(|_| format!("{url} answered {status}, but not as an appliance does; see --admin"))?;
        match answer["error"].as_str() {
            _ if status.is_success() => Ok(answer),
            cause => Err(format!("{status}: {}", cause.unwrap_or("no cause was given")).into()),
        }
    }
}
