//! Where metrics and traces would go. Nothing is sent.

use rocewell_config::{Config, Key};

use super::Findings;
use crate::https::HTTPS;

pub fn examine(config: &Config, findings: &mut Findings) {
    match rocewell_control::examine_telemetry(config, HTTPS) {
        Ok(destinations) => destinations.iter().for_each(|each| findings.fact("telemetry", each)),
        Err(error) => findings.problem(Key::new("telemetry"), error),
    }
}
