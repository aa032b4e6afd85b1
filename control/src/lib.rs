//! The control process: saved state, connection set-up and the admin API.
//!
//! The `model` holds all that control knows and decides, and has no tokio in it. One task, in `process`, owns it.
//! The `listeners`, the `buckets`' tasks and the `api` reach it through a `handle`.

mod api;
mod buckets;
mod certificates;
mod handle;
mod https;
mod inheritance;
pub mod json;
mod link;
mod listeners;
mod model;
mod pools;
mod process;
mod tcp;
mod telemetry;

use rocewell_config::{Config, Problem};

pub use self::api::{MONITOR_TOKEN_FILE, TOKEN_FILE, names_loopback, proof};
pub use self::certificates::Declared as DeclaredCertificate;
pub use self::inheritance::{consent, inheritance};
pub use self::model::appliance::desired::{rbd_image, rdma_settings};
pub use self::model::hazards::hazards;
pub use self::model::shell_word;
pub use self::model::state::StateError;
pub use self::model::topology::{listener_cores, nic_cpus};
use self::model::{identity, inventory, secrets, state, takeover};
pub use self::process::{ControlError, run};
pub use self::tcp::bind_admin;
pub use self::telemetry::{HttpsAgent, TelemetryError, examine as examine_telemetry};

/// Where `config` conflicts with the saved state, or names TLS keys or secrets that do not work. Nothing is written.
pub fn state_problems(config: &Config) -> Result<Vec<Problem>, StateError> {
    let mut state = takeover::load(config)?;
    api::check_tokens(&config.state_dir)?;
    let conflicts = inventory::resolve(config, &mut state).err().unwrap_or_default();
    let mut problems = inventory::blame_file(config, conflicts, &state.made);
    problems.extend(DeclaredCertificate::all(config).filter_map(|declared| declared.read().err()));
    problems.extend(secrets::problems(config));
    Ok(problems)
}

/// Gives `examine` the file's resources and the admin API's together, and fits its problems to the file.
pub fn examine_all<E: From<StateError>>(
    file: &Config,
    examine: impl FnOnce(&Config) -> Result<Vec<Problem>, E>,
) -> Result<Vec<Problem>, E> {
    let state = takeover::load(file)?;
    Ok(inventory::blame_file(file, examine(&inventory::merge(file, &state))?, &state.made))
}

/// The volumes whose files hosts have been shown, and which are therefore never made afresh.
pub fn established_volumes(config: &Config) -> Result<Vec<&rocewell_config::Volume>, StateError> {
    let state = state::State::load(&config.state_dir)?;
    Ok(config.volumes.iter().filter(|volume| identity::had_file(volume, &state)).collect())
}

/// Why a pool would be offline, if it would, and the cure. Nothing is written or locked.
pub fn examine_pool(config: &Config, pool: &rocewell_config::Pool) -> Result<(), String> {
    let state = state::State::load(&config.state_dir).map_err(|error| error.to_string())?;
    let outcome = match pool.directory() {
        Some(path) => rocewell_pools::Directory::examine(&path, state.pools.expected(pool)),
        None => rocewell_pools::CephPool::examine(pool).map(drop),
    };
    outcome.map_err(|error| model::pools::diagnose(&error).to_string())
}
