//! `/api/v1/config`: all that runs, as a config file.

use std::fmt::Write;
use std::fs;
use std::path::PathBuf;

use axum::http::StatusCode;
use axum::http::header::CONTENT_TYPE;
use axum::response::IntoResponse;
use hex_simd::AsciiCase;
use rocewell_boundary::VolumeState;
use rocewell_config::{Config, Size, Volume};
use rocewell_objects::blocking;
use serde::Serialize;
use serde_json::json;
use sha2::{Digest, Sha256};
use tokio::sync::Mutex;
use tokio::time::timeout;
use toml::{Table, Value};

use super::audience::{Audience, Reader};
use super::change::CHANGE_TIMEOUT;
use super::{ApiError, ApiResult, TOKEN_FILE};
use crate::model::state::{self, StateError};
use crate::model::{Appliance, Resource, secrets, takeover};

const PREAMBLE: &str = "\
# All that the appliance runs, from its config file and from the admin API.
# A volume that has data is given its identity, and neither a size nor a source, so that it is never made afresh.
";

/// Held while key files are written, as each has one draft.
static WRITING: Mutex<()> = Mutex::const_new(());

/// All that runs, as a config file. It names the files that hold secrets, and needs the admin token
#[utoipa::path(get, path = "/api/v1/config", tag = "appliance",
    responses((status = OK, body = str, content_type = "application/toml")))]
pub async fn get_config(reader: Reader) -> ApiResult<impl IntoResponse> {
    reader.audience.require_token()?;
    if reader.audience != Audience::Operator {
        let cause = format!("the config names hosts, so it needs the token in {TOKEN_FILE}");
        return Err(ApiError::new(StatusCode::FORBIDDEN, cause));
    }
    let print = async {
        let turn = WRITING.lock().await;
        let (mut config, stated) = reader.call(|appliance, _| running(appliance)).await;
        let job = blocking::spawn(move || {
            let _turn = turn;
            write_key_files(&mut config).map_err(ApiError::internal)?;
            render(&config, &stated).map_err(ApiError::internal)
        });
        job.map_err(ApiError::unavailable)?.await.map_err(ApiError::internal)?
    };
    let text = timeout(CHANGE_TIMEOUT, print).await;
    let text = text.map_err(|_| ApiError::unavailable("the state directory does not answer"))??;
    Ok(([(CONTENT_TYPE, "application/toml; charset=utf-8")], text))
}

/// Also returns the volumes as they were stated.
fn running(appliance: &Appliance) -> (Config, Vec<Volume>) {
    let (mut config, state) = (appliance.config.clone(), &appliance.state);
    let sized = |volume: &Volume| Volume {
        size: volume.size.or(appliance.pools.stored(volume).map(|stored| Size(stored.size))),
        ..volume.stated()
    };
    let stated = Vec::from_iter(config.volumes.iter().map(sized));
    for volume in &mut config.volumes {
        // What is in its place is not the data that its identity belongs to.
        let is_other = matches!(appliance.volume_state(volume), VolumeState::Open { .. })
            && appliance.offline.contains_key(&volume.name)
            && !appliance.is_withheld(&volume.name);
        *volume = if is_other { volume.stated() } else { takeover::pinned_volume(volume.stated(), state) };
    }
    config.exports.iter_mut().for_each(|export| *export = takeover::pinned_export(export.clone(), state));
    for key in &mut config.access_keys {
        key.secret_file = Some(secrets::path(&appliance.config, key));
    }
    (config, stated)
}

/// For a host's own key, the controller's, and its TLS key. An NQN may be too long for a file's name, and have any character.
fn key_files(config: &Config, nqn: &str) -> [PathBuf; 3] {
    let digest = hex_simd::encode_to_string(&Sha256::digest(nqn)[..16], AsciiCase::Lower);
    ["host", "controller", "tls"]
        .map(|whose| secrets::directory(config).join(format!("{digest}.{whose}.key")))
}

/// A config that was printed with the old keys is then refused, and does not bring them back.
pub fn discard_key_files(config: &Config, nqn: &str) {
    key_files(config, nqn).iter().for_each(|path| _ = fs::remove_file(path));
}

/// A config file can only name a host's keys, and those that the API was given are in no file of their own.
fn write_key_files(config: &mut Config) -> Result<(), StateError> {
    let mut hosts = std::mem::take(&mut config.hosts);
    for host in &mut hosts {
        let [own, controllers, tls] = key_files(config, host.nqn.as_str());
        for (key, named, path) in [
            (json!(host.secret.take()), &mut host.secret_file, own),
            (json!(host.controller_secret.take()), &mut host.controller_secret_file, controllers),
            (json!(host.tls_key.take()), &mut host.tls_key_file, tls),
        ] {
            let Some(key) = key.as_str().filter(|_| named.is_none()) else { continue };
            let text = format!("{key}\n");
            if state::read_if_present(&path)?.as_deref() != Some(text.as_bytes()) {
                secrets::make_directory(config)?;
                state::replace_file(&path, &text)?;
            }
            *named = Some(path);
        }
    }
    config.hosts = hosts;
    Ok(())
}

type Rendered<T = ()> = Result<T, toml::ser::Error>;

fn render(config: &Config, stated: &[Volume]) -> Rendered<String> {
    let Config { state_dir, data_dirs, admin, dataplane, transfers, gateway, telemetry, .. } = config;
    let mut text = PREAMBLE.to_owned();
    line(&mut text, "", "state_dir", Value::try_from(state_dir)?);
    line(&mut text, "", "data_dirs", Value::try_from(data_dirs)?);
    table(&mut text, "[admin]", "", admin)?;
    table(&mut text, "[dataplane]", "", dataplane)?;
    table(&mut text, "[transfers]", "", transfers)?;
    table(&mut text, "[gateway]", "", gateway)?;
    table(&mut text, "[telemetry]", "", telemetry)?;
    tables(&mut text, &config.listeners)?;
    tables(&mut text, &config.pools)?;
    for (volume, stated) in config.volumes.iter().zip(stated) {
        tables(&mut text, std::slice::from_ref(volume))?;
        let printed = Table::try_from(volume)?;
        let left_out = Table::try_from(stated)?.into_iter().filter(|(key, _)| !printed.contains_key(key));
        left_out.for_each(|(key, value)| line(&mut text, "# ", &key, value));
    }
    tables(&mut text, &config.exports)?;
    tables(&mut text, &config.hosts)?;
    tables(&mut text, &config.buckets)?;
    tables(&mut text, &config.access_keys)?;
    Ok(text)
}

fn tables<R: Resource>(text: &mut String, resources: &[R]) -> Rendered {
    resources.iter().try_for_each(|each| table(text, &format!("[[{}]]", R::TABLE), R::ID, each))
}

fn table(text: &mut String, header: &str, first: &str, fields: &impl Serialize) -> Rendered {
    let mut fields = Vec::from_iter(Table::try_from(fields)?);
    fields.sort_by_key(|(key, _)| key != first);
    _ = writeln!(text, "\n{header}");
    fields.into_iter().for_each(|(key, value)| line(text, "", &key, value));
    Ok(())
}

fn line(text: &mut String, prefix: &str, key: &str, value: Value) {
    let is_size = matches!(key, "size" | "max_bandwidth" | "quota") || key.starts_with("max_staging");
    let size =
        value.as_integer().filter(|_| is_size).map(|bytes| Value::String(Size(bytes as u64).to_string()));
    _ = writeln!(text, "{prefix}{key} = {}", size.unwrap_or(value));
}
