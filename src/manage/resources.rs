//! From the command line of `export`, `host` and `listener` to a request. The appliance does the checking.

use std::convert::Infallible;

use clap::{Args, Subcommand};
use rocewell_auth::{Key, TlsKey};
use rocewell_config::{Address, Cores, Model, Name, Nqn, Protocol, Provider, Tls, TlsKeyDerivation};
use serde::Serialize;
use serde_json::{Value, json};

use super::admin::Api;
use super::call::{Call, escaped, given};
use super::failure::Failure;
use super::labels::{LabelEdit, LabelFilter, NewLabels};
use super::print;
use super::table::{EXPORTS, HOSTS, LISTENERS, cell};
use crate::secret_file;

#[derive(Subcommand)]
pub enum ExportAction {
    /// List the exports
    List(LabelFilter),
    /// Show one export, and how hosts connect to it
    Show { name: Name },
    /// Create an export. It needs --hosts
    Create {
        name: Name,
        #[command(flatten)]
        fields: ExportFields,
        #[command(flatten)]
        labels: NewLabels,
    },
    /// Change an export. A list replaces the one that it has
    Set {
        name: Name,
        #[command(flatten)]
        fields: ExportFields,
        #[command(flatten)]
        labels: LabelEdit,
    },
    /// Delete an export, and cut its hosts off. Its volumes stay
    Delete { name: Name },
    /// Add a volume, which connected hosts see at once, or make one read-only or writable
    AddVolume {
        name: Name,
        volume: Name,
        /// [default: the one that it had before, or else the lowest free one]
        #[arg(long)]
        nsid: Option<u32>,
        /// This export's hosts may not write to it, whatever those of others may
        #[arg(long, value_name = "BOOL", num_args = 0..=1, require_equals = true, default_missing_value = "true")]
        read_only: Option<bool>,
    },
    /// Take a volume out
    RemoveVolume { name: Name, volume: Name },
    /// Admit a host
    AddHost { name: Name, nqn: Nqn },
    /// Take a host out, and cut it off
    RemoveHost { name: Name, nqn: Nqn },
}

#[derive(Args, Serialize)]
pub struct ExportFields {
    /// Names with commas between, each with an NSID if you like, and :ro if it is read-only here: logs:ro,db=7
    #[arg(long, value_name = "VOLUMES", value_parser = volume_list)]
    volumes: Option<Value>,
    /// "any", or host NQNs with commas between, or "" for none
    #[arg(long, value_name = "HOSTS", value_parser = host_list)]
    hosts: Option<Value>,
    /// Names with commas between [default: all]
    #[arg(long, value_delimiter = ',')]
    listeners: Option<Vec<Name>>,
    /// [default: nqn.2026-12.io.rocewell:NAME]
    #[arg(long)]
    nqn: Option<Nqn>,
    /// Up to 20 characters [default: random]
    #[arg(long)]
    serial: Option<String>,
    /// Up to 40 characters, for disks that come from another target [default: Rocewell]
    #[arg(long)]
    model: Option<Model>,
}

pub(super) fn items(list: &str) -> impl Iterator<Item = &str> {
    list.split(',').map(str::trim).filter(|item| !item.is_empty())
}

fn volume_list(list: &str) -> Result<Value, &'static str> {
    const FORM: &str = "write each as NAME, NAME=NSID, NAME:ro or NAME=NSID:ro";
    let namespace = |item: &str| {
        let (item, read_only) = match item.split_once(':') {
            Some((item, mode)) if mode.eq_ignore_ascii_case("ro") => (item, Some(true)),
            Some(_) => return Err(FORM),
            None => (item, None),
        };
        let (name, nsid) = item.split_once('=').map_or((item, None), |(name, nsid)| (name, Some(nsid)));
        let nsid = nsid.map(str::parse::<u32>).transpose().map_err(|_| FORM)?;
        Ok(match (nsid, read_only) {
            (None, None) => json!(name),
            _ => given([json!({ "name": name, "nsid": nsid, "read_only": read_only })]),
        })
    };
    items(list).map(namespace).collect()
}

fn host_list(list: &str) -> Result<Value, String> {
    if list.eq_ignore_ascii_case("any") {
        return Ok(json!("any"));
    }
    items(list).map(|item| item.parse().map(|nqn: Nqn| json!(nqn))).collect()
}

fn show_how_to_connect(api: &Api, export: &Name) -> Result<(), Failure> {
    // The export exists whatever becomes of this.
    let Ok(Value::Array(ways)) = api.send("GET", &format!("exports/{export}/connect"), None) else {
        return Ok(());
    };
    let describe = |way: &Value| {
        let who = if way["hosts"] == "any" { "any host".to_owned() } else { cell(&way["hosts"]) };
        let note = way["note"].as_str().map(|note| format!("; {note}")).unwrap_or_default();
        format!("\nBy listener {}, for {who}{note}:\n  {}\n", cell(&way["listener"]), cell(&way["command"]))
    };
    let none = "\nNo host can connect yet: it needs hosts, and a listener that they can use.\n";
    Ok(print(&if ways.is_empty() { none.to_owned() } else { ways.iter().map(describe).collect() })?)
}

impl ExportAction {
    pub(super) fn run(self, api: &Api) -> Result<(), Failure> {
        let explained = match &self {
            Self::Show { name } | Self::Create { name, .. } if !api.json => Some(name.clone()),
            _ => None,
        };
        self.call().run(api)?;
        explained.map_or(Ok(()), |name| show_how_to_connect(api, &name))
    }

    fn call(self) -> Call {
        let call = |method, rest: String| Call::new(method, format!("exports{rest}"), EXPORTS);
        match self {
            Self::List(filter) => call("GET", String::new()).filtered(filter),
            Self::Show { name } => call("GET", format!("/{name}")),
            Self::Create { name, fields, labels } => call("POST", String::new())
                .with(given([json!({ "name": name }), json!(fields)]))
                .labelled(labels),
            Self::Set { name, fields, labels } => {
                call("PATCH", format!("/{name}")).with(given([json!(fields)])).relabelled(labels)
            }
            Self::Delete { name } => call("DELETE", format!("/{name}")),
            Self::AddVolume { name, volume, nsid, read_only } => {
                call("PUT", format!("/{name}/volumes/{volume}"))
                    .query("nsid", nsid)
                    .query("read_only", read_only)
            }
            Self::RemoveVolume { name, volume } => call("DELETE", format!("/{name}/volumes/{volume}")),
            Self::AddHost { name, nqn } => call("PUT", format!("/{name}/hosts/{}", escaped(nqn.as_str()))),
            Self::RemoveHost { name, nqn } => {
                call("DELETE", format!("/{name}/hosts/{}", escaped(nqn.as_str())))
            }
        }
    }
}

#[derive(Subcommand)]
pub enum HostAction {
    /// List the hosts that are declared, or that an export lists
    List(LabelFilter),
    /// Show one host
    Show { nqn: Nqn },
    /// Declare a host. That admits it to no export
    Create {
        nqn: Nqn,
        #[command(flatten)]
        keys: HostKeys,
        #[command(flatten)]
        labels: NewLabels,
    },
    /// Change a host's keys or labels. If it gets its first key, its connections are cut
    Set {
        nqn: Nqn,
        #[command(flatten)]
        keys: HostKeys,
        /// Remove both DH-HMAC-CHAP keys: the host then need not authenticate
        #[arg(long, conflicts_with_all = ["secret", "controller_secret"])]
        no_secret: bool,
        /// Remove the controller's key
        #[arg(long, conflicts_with = "controller_secret")]
        no_controller_secret: bool,
        /// Remove its TLS key: the host may then connect in the clear, and loses its TLS connections
        #[arg(long, conflicts_with_all = ["tls_key", "tls_key_derivation"])]
        no_tls_key: bool,
        #[command(flatten)]
        labels: LabelEdit,
    },
    /// Take a host out of every export, and cut it off
    Delete { nqn: Nqn },
}

#[derive(Args, Serialize)]
pub struct HostKeys {
    /// A file with the key that the host must prove, from `nvme gen-dhchap-key`
    #[arg(long = "secret-file", value_name = "FILE", value_parser = secret_file::read::<Key>)]
    secret: Option<Key>,
    /// A file with the key that the appliance proves if the host asks
    #[arg(long = "controller-secret-file", value_name = "FILE", value_parser = secret_file::read::<Key>)]
    controller_secret: Option<Key>,
    /// A file with the host's TLS key, from `nvme gen-tls-key`. The host must then use TLS
    #[arg(long = "tls-key-file", value_name = "FILE", value_parser = secret_file::read::<TlsKey>)]
    tls_key: Option<TlsKey>,
    /// standard, or compat for a host with libnvme before 1.15 [default: standard]
    #[arg(long, value_name = "DERIVATION")]
    tls_key_derivation: Option<TlsKeyDerivation>,
}

impl HostAction {
    pub(super) fn call(self) -> Call {
        let call = |method, nqn: Nqn| Call::new(method, format!("hosts/{}", escaped(nqn.as_str())), HOSTS);
        match self {
            Self::List(filter) => Call::new("GET", "hosts", HOSTS).filtered(filter),
            Self::Show { nqn } => call("GET", nqn),
            Self::Create { nqn, keys, labels } => Call::new("POST", "hosts", HOSTS)
                .with(given([json!({ "nqn": nqn }), json!(keys)]))
                .labelled(labels),
            Self::Set { nqn, keys, no_secret, no_controller_secret, no_tls_key, labels } => {
                let mut body = given([json!(keys)]);
                if no_secret {
                    body["secret"] = Value::Null;
                }
                if no_secret || no_controller_secret {
                    body["controller_secret"] = Value::Null;
                }
                if no_tls_key {
                    body["tls_key"] = Value::Null;
                    body["tls_key_derivation"] = Value::Null;
                }
                call("PATCH", nqn).with(body).relabelled(labels)
            }
            Self::Delete { nqn } => call("DELETE", nqn),
        }
    }
}

#[derive(Subcommand)]
pub enum ListenerAction {
    /// List the listeners
    List(LabelFilter),
    /// Show one listener
    Show { name: Name },
    /// Create a listener. It needs --protocol and --address
    Create {
        /// [default: made from the protocol and the address]
        name: Option<Name>,
        #[command(flatten)]
        fields: ListenerFields,
        #[command(flatten)]
        labels: NewLabels,
    },
    /// Change a listener
    Set {
        name: Name,
        #[command(flatten)]
        fields: ListenerFields,
        #[command(flatten)]
        labels: LabelEdit,
    },
    /// Delete a listener, and cut its connections
    Delete { name: Name },
}

#[derive(Args, Serialize)]
pub struct ListenerFields {
    /// nvme-rdma, nvme-tcp, direct or s3
    #[arg(long)]
    protocol: Option<Protocol>,
    /// Such as 192.0.2.1:4420. Without a port it is 4420, even for S3
    #[arg(long)]
    address: Option<Address<4420>>,
    /// auto, verbs or soft
    #[arg(long)]
    provider: Option<Provider>,
    /// Such as 2-3
    #[arg(long)]
    cores: Option<Cores>,
    /// For NVMe: answer discovery and serve no export, as on port 8009
    #[arg(long, value_name = "BOOL", num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    discovery_only: Option<bool>,
    /// For nvme-tcp: off, optional or required
    #[arg(long, value_name = "MODE")]
    tls: Option<Tls>,
    /// For s3, to speak HTTPS: the absolute path of a certificate in PEM, on the appliance's machine
    #[arg(long, value_name = "PATH")]
    tls_cert_file: Option<String>,
    /// Likewise, of its key
    #[arg(long, value_name = "PATH")]
    tls_key_file: Option<String>,
    /// For s3 and direct: write each request or Arrow stream to the access log
    #[arg(long, value_name = "BOOL", num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    access_log: Option<bool>,
    /// For s3: DNS names with commas between, under which BUCKET.DOMAIN is a bucket's address, or "" for none
    #[arg(long, value_name = "DOMAINS", value_parser = domain_list)]
    domains: Option<Value>,
    /// Any other key of a [[listener]] table, such as dscp=26. It may be repeated
    #[arg(long = "option", value_name = "KEY=VALUE", value_parser = option)]
    #[serde(skip)]
    options: Vec<(String, Value)>,
}

fn domain_list(list: &str) -> Result<Value, Infallible> {
    Ok(items(list).collect())
}

fn option(text: &str) -> Result<(String, Value), &'static str> {
    let (key, value) = text.split_once('=').ok_or("write KEY=VALUE")?;
    Ok((key.to_owned(), serde_json::from_str(value).unwrap_or_else(|_| json!(value))))
}

impl ListenerFields {
    fn body(self, name: Option<Name>) -> Value {
        let mut body = given([json!({ "name": name }), json!(self)]);
        self.options.into_iter().for_each(|(key, value)| body[key] = value);
        body
    }
}

impl ListenerAction {
    pub(super) fn call(self) -> Call {
        let call = |method, rest: String| Call::new(method, format!("listeners{rest}"), LISTENERS);
        match self {
            Self::List(filter) => call("GET", String::new()).filtered(filter),
            Self::Show { name } => call("GET", format!("/{name}")),
            Self::Create { name, fields, labels } => {
                call("POST", String::new()).with(fields.body(name)).labelled(labels)
            }
            Self::Set { name, fields, labels } => {
                call("PATCH", format!("/{name}")).with(fields.body(None)).relabelled(labels)
            }
            Self::Delete { name } => call("DELETE", format!("/{name}")),
        }
    }
}
