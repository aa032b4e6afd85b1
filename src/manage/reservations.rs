//! `rocewell reservation`

use clap::Subcommand;
use rocewell_config::Name;
use serde_json::Value;

use super::admin::Api;
use super::consent::Consent;
use super::failure::{Code, Failure};
use super::print;
use super::table::{REGISTRANTS, RESERVATION, cell, table};

#[derive(Subcommand)]
pub enum ReservationAction {
    /// Show a volume's reservation, and the hosts that have registered
    Show { volume: Name },
    /// Remove a volume's reservation and all its registrants. Hosts that were fenced can then write to it
    Clear {
        volume: Name,
        #[command(flatten)]
        consent: Consent,
    },
}

fn route(volume: &Name) -> String {
    format!("volumes/{volume}/reservation")
}

fn registrants(reservation: &Value) -> &[Value] {
    reservation["registrants"].as_array().map_or(&[], Vec::as_slice)
}

impl ReservationAction {
    pub(super) fn run(self, api: &Api) -> Result<(), Failure> {
        match self {
            Self::Show { volume } => show(api, &volume),
            Self::Clear { volume, consent } => clear(api, &volume, &consent),
        }
    }
}

fn show(api: &Api, volume: &Name) -> Result<(), Failure> {
    let reservation = api.send("GET", &route(volume), None)?;
    let summary = table(RESERVATION, std::slice::from_ref(&reservation));
    Ok(print(&match registrants(&reservation) {
        _ if api.json => format!("{reservation:#}\n"),
        [] => summary + "\nNo host has registered.\n",
        registrants => format!("{summary}\n{}", table(REGISTRANTS, registrants)),
    })?)
}

fn clear(api: &Api, volume: &Name, consent: &Consent) -> Result<(), Failure> {
    // The API gives `conflict` for a record that is damaged, and clearing is the cure for that.
    let look = || match api.send("GET", &route(volume), None) {
        Err(failure) if failure.is(Code::Conflict) => Ok(None),
        answer => answer.map(Some),
    };
    let seen = look()?;
    let loss = match seen.as_ref().map(registrants) {
        Some([]) => {
            eprintln!("Volume {volume} has no reservation, and no registrant.");
            return Ok(());
        }
        Some(registrants) => {
            let hosts = cell(&registrants.iter().map(|each| each["host_nqn"].clone()).collect());
            format!("Clearing the reservation of volume {volume} removes these registrants: {hosts}.")
        }
        None => format!("Clearing the reservation of volume {volume} discards a record that cannot be read."),
    };
    let risk = "A host that was fenced can then write to the volume, and corrupt its data.";
    consent.require(&format!("{loss}\n{risk}"), "Stop any such host, and add --yes.")?;
    if consent.will_ask() && look()? != seen {
        let cause = "the reservation has changed since the question. Nothing was changed.";
        return Err(Failure::new(Code::PreconditionFailed, cause));
    }
    api.send("DELETE", &route(volume), None).map(drop)
}
