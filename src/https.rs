//! The library's HTTPS, for control.

use rocewell_client::https::agent;
use rocewell_control::HttpsAgent;

pub const HTTPS: HttpsAgent =
    |config, host, ca_file| agent(config, host, ca_file).map_err(|error| error.to_string());
