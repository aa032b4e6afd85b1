//! The `[[export]]` table.

use std::fmt;

use serde::de::value::{MapAccessDeserializer, SeqAccessDeserializer};
use serde::de::{self, Deserializer, MapAccess, SeqAccess, Visitor};
use serde::{Deserialize, Serialize, Serializer};
use utoipa::ToSchema;

use super::{Listener, is_default, or_default};
use crate::{Labels, Model, Name, Nqn, Serial};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields, expecting = "an [[export]] table")]
pub struct Export {
    pub name: Name,
    pub(crate) nqn: Option<Nqn>,
    pub serial: Option<Serial>,
    /// What hosts see in place of `Rocewell`, for disks that come from another target.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub model: Option<Model>,
    #[serde(default)]
    pub volumes: Vec<Namespace>,
    /// `None` means all.
    pub listeners: Option<Vec<Name>>,
    pub hosts: Hosts,
    #[serde(default, skip_serializing_if = "Labels::is_empty")]
    pub labels: Labels,
}

impl Export {
    pub fn nqn(&self) -> Nqn {
        self.nqn.clone().unwrap_or_else(|| Nqn(format!("nqn.2026-12.io.rocewell:{}", self.name).into()))
    }

    pub fn stated_nqn(&self) -> Option<&Nqn> {
        self.nqn.as_ref()
    }

    pub fn state_nqn(&mut self, nqn: Option<Nqn>) {
        self.nqn = nqn;
    }

    pub fn is_on(&self, listener: &Listener) -> bool {
        listener.serves_exports()
            && self.listeners.as_ref().is_none_or(|names| names.contains(&listener.name()))
    }
}

/// A volume in an export, written as `"db"` or `{ name = "db", nsid = 7, read_only = true }`.
#[derive(Clone, Debug, PartialEq)]
pub struct Namespace {
    pub name: Name,
    pub nsid: Option<u32>,
    /// The hosts of this export cannot write to it, whatever those of others can.
    pub read_only: bool,
}

/// A [`Namespace`] that is more than a name.
#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct NamespaceTable {
    name: Name,
    #[serde(skip_serializing_if = "Option::is_none")]
    nsid: Option<u32>,
    #[serde(default, skip_serializing_if = "is_default", deserialize_with = "or_default")]
    read_only: bool,
}

impl Serialize for Namespace {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        match self.clone() {
            Self { name, nsid: None, read_only: false } => name.serialize(serializer),
            Self { name, nsid, read_only } => NamespaceTable { name, nsid, read_only }.serialize(serializer),
        }
    }
}

impl<'de> Deserialize<'de> for Namespace {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        struct NameOrTable;

        impl<'de> Visitor<'de> for NameOrTable {
            type Value = Namespace;

            fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
                f.write_str("a volume's name, or { name = \"db\", nsid = 7 }")
            }

            fn visit_str<E: de::Error>(self, name: &str) -> Result<Namespace, E> {
                Ok(Namespace { name: name.parse().map_err(E::custom)?, nsid: None, read_only: false })
            }

            fn visit_map<A: MapAccess<'de>>(self, table: A) -> Result<Namespace, A::Error> {
                let NamespaceTable { name, nsid, read_only } =
                    Deserialize::deserialize(MapAccessDeserializer::new(table))?;
                Ok(Namespace { name, nsid, read_only })
            }
        }

        deserializer.deserialize_any(NameOrTable)
    }
}

/// Who may connect to an export.
#[derive(Clone, Debug, PartialEq)]
pub enum Hosts {
    Any,
    Only(Vec<Nqn>),
}

impl Hosts {
    /// The hosts that are admitted by name.
    pub fn listed(&self) -> &[Nqn] {
        match self {
            Self::Any => &[],
            Self::Only(hosts) => hosts,
        }
    }
}

impl Serialize for Hosts {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        match self {
            Self::Any => serializer.serialize_str("any"),
            Self::Only(hosts) => hosts.serialize(serializer),
        }
    }
}

impl<'de> Deserialize<'de> for Hosts {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        struct AnyOrList;

        impl<'de> Visitor<'de> for AnyOrList {
            type Value = Hosts;

            fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
                f.write_str("\"any\", or a list of host NQNs in square brackets")
            }

            fn visit_str<E: de::Error>(self, text: &str) -> Result<Hosts, E> {
                let any = text.trim().eq_ignore_ascii_case("any");
                any.then_some(Hosts::Any).ok_or_else(|| E::invalid_value(de::Unexpected::Str(text), &self))
            }

            fn visit_seq<A: SeqAccess<'de>>(self, list: A) -> Result<Hosts, A::Error> {
                Vec::deserialize(SeqAccessDeserializer::new(list)).map(Hosts::Only)
            }
        }

        deserializer.deserialize_any(AnyOrList)
    }
}
