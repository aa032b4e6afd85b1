//! `/api/v1/exports/NAME/connect`: the commands that attach an export, for the command line and the console alike.

use std::collections::BTreeMap;

use axum::Json;
use rocewell_boundary::ListenerState;
use rocewell_config::{Export, Hosts, Listener, Name, Protocol, Tls};
use serde::Serialize;
use serde_json::{Value, json};
use utoipa::ToSchema;

use super::audience::{Audience, Reader};
use super::extract::Path;
use super::{ApiResult, change};
use crate::model::{Appliance, shell_word};

/// For one listener, and those of the export's hosts that need the same flags.
#[derive(Serialize, ToSchema)]
pub struct ConnectCommand {
    listener: Name,
    protocol: Protocol,
    /// `"any"`, or a list of names, which are withheld without the admin token.
    hosts: Value,
    command: String,
    /// That the listener is pending, and what to fill in, if either is so.
    note: Option<String>,
}

/// Which keys a host has here.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
struct Needs {
    tls: bool,
    key: bool,
    controller_key: bool,
}

impl Needs {
    fn of(host: &str, appliance: &Appliance) -> Self {
        let keys = appliance.keys.get(host);
        let controller_key = keys.is_some_and(|keys| keys.controller.is_some());
        Self { tls: appliance.tls_keys.contains_key(host), key: keys.is_some(), controller_key }
    }
}

/// The command and its note, unless such a host cannot use the listener. `host` is its NQN, if that is to be stated.
fn command(
    export: &Export,
    listener: &Listener,
    needs: Needs,
    host: Option<&str>,
) -> Option<(String, Option<String>)> {
    if listener.tls == if needs.tls { Tls::Off } else { Tls::Required } {
        return None;
    }
    let (address, nqn, mut blanks) = (listener.address.0, export.nqn(), Vec::new());
    let (ip, socket) = if address.ip().is_unspecified() {
        blanks.push("ADDRESS with one of the appliance's addresses");
        ("ADDRESS".to_owned(), format!("ADDRESS:{}", address.port()))
    } else {
        (address.ip().to_string(), address.to_string())
    };
    let (mut words, key_flags) = match listener.protocol {
        Protocol::S3 => return None,
        Protocol::Direct => {
            let url = shell_word(&format!("direct://{socket}/{}", export.name));
            (format!("rocewell bench {url} --pattern randread"), DIRECT_KEY_FLAGS)
        }
        Protocol::NvmeTcp | Protocol::NvmeRdma => {
            let transport = if listener.protocol == Protocol::NvmeTcp { "tcp" } else { "rdma" };
            let (port, nqn) = (address.port(), shell_word(nqn.as_str()));
            let words =
                format!("nvme connect --transport {transport} --traddr {ip} --trsvcid {port} --nqn {nqn}");
            (words, NVME_KEY_FLAGS)
        }
    };
    words.extend(host.map(|host| format!(" --hostnqn {}", shell_word(host))));
    words.extend(needs.tls.then_some(" --tls"));
    for (_, (flag, blank)) in
        [needs.key, needs.controller_key].into_iter().zip(key_flags).filter(|(needs, _)| *needs)
    {
        words += flag;
        blanks.push(blank);
    }
    Some((words, (!blanks.is_empty()).then(|| format!("replace {}", blanks.join(", and ")))))
}

const NVME_KEY_FLAGS: [(&str, &str); 2] = [
    (" --dhchap-secret HOST_KEY", "HOST_KEY with the host's key"),
    (" --dhchap-ctrl-secret CONTROLLER_KEY", "CONTROLLER_KEY with its controller key"),
];
const DIRECT_KEY_FLAGS: [(&str, &str); 2] = [
    (" --secret-file HOST_KEY", "HOST_KEY with the file of the host's key"),
    (" --controller-secret-file CONTROLLER_KEY", "CONTROLLER_KEY with that of its controller key"),
];

fn warning(appliance: &Appliance, listener: &Listener) -> Option<String> {
    let name = listener.name();
    let entry = appliance.listeners.iter().find(|entry| entry.name == name)?;
    let ListenerState::Pending { reason } = &entry.state else { return None };
    Some(format!("this will not work while the listener is pending ({reason})"))
}

fn commands(appliance: &Appliance, export: &Export, audience: Audience) -> Vec<ConnectCommand> {
    let mut listed = BTreeMap::<Needs, Vec<&str>>::new();
    if let Hosts::Only(hosts) = &export.hosts {
        hosts.iter().for_each(|host| {
            listed.entry(Needs::of(host.as_str(), appliance)).or_default().push(host.as_str())
        });
    }
    let mut all = Vec::new();
    for listener in appliance.config.listeners.iter().filter(|listener| export.is_on(listener)) {
        let warning = warning(appliance, listener);
        let mut add = |needs, hosts, host| {
            let (name, protocol) = (listener.name(), listener.protocol);
            let made = command(export, listener, needs, host);
            all.extend(made.map(|(command, note)| ConnectCommand {
                listener: name,
                protocol,
                hosts,
                command,
                note:
                    warning.iter().cloned().chain(note).reduce(|first, second| format!("{first}; {second}")),
            }));
        };
        if export.hosts == Hosts::Any {
            add(Needs { tls: listener.tls == Tls::Required, ..Needs::default() }, json!(Hosts::Any), None);
        }
        for (needs, hosts) in &listed {
            let only = Some(hosts[0]).filter(|_| hosts.len() == 1 && audience == Audience::Operator);
            add(*needs, hosts.iter().map(|host| audience.name(host)).collect(), only);
        }
    }
    all
}

/// List the commands by which hosts attach an export
#[utoipa::path(get, path = "/api/v1/exports/{name}/connect", tag = "exports", params(("name" = Name, Path)),
    responses((status = OK, body = [ConnectCommand])))]
pub async fn list_connect_commands(
    reader: Reader,
    Path(name): Path<String>,
) -> ApiResult<Json<Vec<ConnectCommand>>> {
    let list = move |appliance: &Appliance, audience| {
        Ok(commands(appliance, change::find(appliance, &name)?, audience))
    };
    reader.call(list).await.map(Json)
}
