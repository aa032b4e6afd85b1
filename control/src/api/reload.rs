//! Reads the config file and the API's keys again, for SIGHUP and for `/api/v1/reload`.

use std::sync::Arc;

use axum::Extension;
use axum::http::StatusCode;
use rocewell_boundary::Command;
use rocewell_config::{Backend, Config, Key, Problem, Source, Volume};

use super::ApiError;
use super::auth::{Gate, Keys};
use super::change::{self, Change};
use crate::appliance::{Appliance, ChangeError};
use crate::inventory::{self, Resource};
use crate::process::{self, Handle};

#[derive(Clone)]
pub struct Reloader {
    pub(super) appliance: Handle,
    pub(super) gate: Arc<Gate>,
}

/// Read the config file, the token, the TLS keys and the secrets again. If any is bad, nothing changes
#[utoipa::path(post, path = "/api/v1/reload", tag = "appliance", responses((status = NO_CONTENT)))]
pub async fn reload(Extension(reloader): Extension<Reloader>) -> Result<StatusCode, ApiError> {
    Ok(change::status(reloader.reload().await?, StatusCode::NO_CONTENT))
}

impl Reloader {
    /// Returns whether the result is in effect yet. The log and the status tell of a failure too.
    pub async fn reload(self) -> Result<bool, ApiError> {
        let outcome = self.attempt().await;
        let failure = outcome.as_ref().err().map(ToString::to_string);
        match &failure {
            Some(failure) => failure.lines().for_each(|line| log::error!("reload failed: {line}")),
            None => log::info!("reloaded the config"),
        }
        self.appliance.call(|appliance| appliance.reload_error = failure).await;
        outcome
    }

    async fn attempt(&self) -> Result<bool, ApiError> {
        let (change, gate) = (Change::begin(&self.appliance).await?, self.gate.clone());
        let growth = self.appliance.call(move |appliance| apply(appliance, &gate)).await?;
        let (mut is_settled, mut failures) = (true, Vec::new());
        for (volume, size) in growth {
            let name = volume.clone();
            match change.ask(move |request| Command::Grow { request, volume, size }).await {
                Some(Ok(())) => {}
                Some(Err(cause)) => {
                    failures.push(format!("the file is in effect, but volume {name} cannot grow: {cause}"))
                }
                None => is_settled = false,
            }
        }
        is_settled &=
            change.settle().await && change.until(|appliance| appliance.objects.have_opened()).await;
        if failures.is_empty() { Ok(is_settled) } else { Err(change::conflict(failures.join("\n"))) }
    }
}

fn refused(cause: impl std::fmt::Display) -> ApiError {
    ApiError::new(StatusCode::BAD_REQUEST, cause)
}

/// Returns the volumes that are to grow, and their least sizes.
fn apply(appliance: &mut Appliance, gate: &Gate) -> Result<Vec<(String, u64)>, ApiError> {
    let source = Source::read(appliance.file.origin.as_deref()).map_err(refused)?;
    let file = source.parse().map_err(refused)?;
    source.refuse(restart_only(&appliance.file, &file)).map_err(refused)?;
    source.refuse(crate::secrets::problems(&file)).map_err(refused)?;
    let file = crate::secrets::with_host_keys(&file).map_err(|problems| refused(source.locate(problems)))?;
    let keys = Keys::load(&file).map_err(refused)?;
    let copy = process::config_copy(&file)
        .map_err(|error| ApiError::new(StatusCode::INTERNAL_SERVER_ERROR, error))?;
    let growth = file.volumes.iter().filter_map(|volume| growth(appliance, volume)).collect();
    appliance.reconfigure(file.clone(), appliance.state.clone()).map_err(|error| match error {
        ChangeError::Refused(problems) => {
            refused(source.locate(inventory::blame_file(&file, problems, &appliance.state.made)))
        }
        ChangeError::State(error) => ApiError::new(StatusCode::INTERNAL_SERVER_ERROR, error),
    })?;
    appliance.keep(process::CONFIG.to_owned(), copy);
    appliance.objects.forget_secrets();
    gate.replace(keys);
    Ok(growth)
}

/// A file grows only if its `size` has been raised, since an existing one has its own. It is measured anew
/// in any case, as it or its device may have been enlarged.
fn growth(appliance: &Appliance, new: &Volume) -> Option<(String, u64)> {
    let old = Volume::find(&appliance.file, new.name.as_str()).filter(|old| appliance.is_serving(old))?;
    let size = new.size.filter(|_| new.backend != Backend::File || new.size > old.size);
    Some((new.id(), size.map_or(0, |size| size.0)))
}

fn restart_only(old: &Config, new: &Config) -> Vec<Problem> {
    let (admin, has_tls) = (Key::new("admin"), |config: &Config| config.admin.tls_cert_file.is_some());
    let differences = [
        (Key::new("state_dir"), old.state_dir != new.state_dir),
        (admin.field("listen"), old.admin.listen != new.admin.listen),
        (admin.field("tls_cert_file"), has_tls(old) != has_tls(new)),
        (Key::new("gateway").field("id"), old.gateway.id != new.gateway.id),
        (Key::new("dataplane"), old.dataplane != new.dataplane),
    ];
    let problem = |(key, _): (Key, bool)| {
        let remedy = if key == Key::new("state_dir") { "a stop and a start" } else { "a restart" };
        key.clone().problem(format!("a change to {key} takes {remedy}"))
    };
    differences.into_iter().filter(|(_, differs)| *differs).map(problem).collect()
}
