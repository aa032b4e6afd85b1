//! Values that check themselves as they are read.

use std::collections::BTreeSet;
use std::fmt;
use std::marker::PhantomData;
use std::net::{IpAddr, SocketAddr};
use std::str::FromStr;

use serde::de::{self, Deserializer, SeqAccess, Visitor};
use serde::{Deserialize, Serialize};
use utoipa::openapi::schema::{ObjectBuilder, Type};
use uuid::Uuid;

/// Reads a value from its text. A bare number counts as text, so `4096` and `"4096"` are the same.
pub(crate) struct Parsed<T>(pub &'static str, pub PhantomData<T>);

impl<T: FromStr<Err = String>> Visitor<'_> for Parsed<T> {
    type Value = T;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(self.0)
    }

    fn visit_str<E: de::Error>(self, text: &str) -> Result<T, E> {
        text.parse().map_err(E::custom)
    }

    fn visit_i64<E: de::Error>(self, number: i64) -> Result<T, E> {
        self.visit_str(&number.to_string())
    }

    fn visit_u64<E: de::Error>(self, number: u64) -> Result<T, E> {
        self.visit_str(&number.to_string())
    }
}

/// Serialises a type through `Display` and deserialises it through `FromStr`.
macro_rules! textual {
    ($type:ty, $expecting:expr) => {
        impl serde::Serialize for $type {
            fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
                serializer.collect_str(self)
            }
        }

        impl<'de> serde::Deserialize<'de> for $type {
            fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
                deserializer.deserialize_any($crate::values::Parsed($expecting, std::marker::PhantomData))
            }
        }
    };
}
pub(crate) use textual;

/// Gives types their schemas in the OpenAPI document.
macro_rules! describe {
    ($($type:ty => $schema:expr;)+) => {$(
        impl utoipa::PartialSchema for $type {
            fn schema() -> utoipa::openapi::RefOr<utoipa::openapi::Schema> {
                $schema.into()
            }
        }

        impl utoipa::ToSchema for $type {}
    )+};
}
pub(crate) use describe;

/// An enum of words, read in any letter case.
macro_rules! keywords {
    ($(#[$meta:meta])* $type:ident { $($(#[$attribute:meta])* $variant:ident = $word:literal),+ }) => {
        $(#[$meta])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        pub enum $type { $($(#[$attribute])* $variant),+ }

        impl fmt::Display for $type {
            fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
                f.pad(match self { $(Self::$variant => $word),+ })
            }
        }

        impl FromStr for $type {
            type Err = String;

            fn from_str(text: &str) -> Result<Self, String> {
                match text.trim().to_ascii_lowercase().as_str() {
                    $($word => Ok(Self::$variant),)+
                    other => Err(unknown_word(other, &[$($word),+])),
                }
            }
        }

        textual!($type, concat!("one of", $(" \"", $word, "\""),+));

        describe! { $type => words_schema(&[$($word),+]); }
    };
}

pub(crate) fn words_schema(words: &[&str]) -> ObjectBuilder {
    ObjectBuilder::new().schema_type(Type::String).enum_values(Some(words.iter().copied()))
}

fn unknown_word(word: &str, known: &[&str]) -> String {
    match crate::spelling::closest(word, known.iter().copied()) {
        Some(meant) => format!("{word:?} is unknown; did you mean {meant:?}?"),
        None => format!("{word:?} is unknown; use one of: {}", known.join(", ")),
    }
}

keywords!(Protocol { NvmeRdma = "nvme-rdma", NvmeTcp = "nvme-tcp", Direct = "direct", S3 = "s3" });
keywords!(
    /// Each includes those before it.
    #[derive(PartialOrd, Ord)]
    Access { Read = "read", ReadWrite = "read-write", Manage = "manage" }
);
keywords!(#[derive(Default)] Layout { #[default] Store = "store", Files = "files" });
keywords!(#[derive(Default)] Backend { Ram = "ram", Null = "null", File = "file", Rbd = "rbd", #[default] Pool = "pool" });
keywords!(#[derive(Default)] PoolBackend { #[default] Directory = "directory", Rbd = "rbd" });
keywords!(#[derive(Default)] Provider { #[default] Auto = "auto", Verbs = "verbs", Soft = "soft" });
keywords!(#[derive(Default)] Hugepages { #[default] Auto = "auto", Require = "require", Off = "off" });
keywords!(#[derive(Default)] Idle { #[default] Sleep = "sleep", Spin = "spin" });
keywords!(#[derive(Default)] Tls { #[default] Off = "off", Optional = "optional", Required = "required" });
keywords!(#[derive(Default)] TlsKeyDerivation { #[default] Standard = "standard", Compat = "compat" });

impl Backend {
    /// Whether its data, and its size, are kept outside the appliance.
    pub fn is_persistent(self) -> bool {
        matches!(self, Self::File | Self::Rbd | Self::Pool)
    }
}

impl Protocol {
    /// Whether it is of no use without RDMA.
    pub fn needs_rdma(self) -> bool {
        matches!(self, Self::NvmeRdma | Self::Direct)
    }

    pub fn is_nvme(self) -> bool {
        matches!(self, Self::NvmeRdma | Self::NvmeTcp)
    }

    /// Whether its address is a TCP port.
    pub fn uses_tcp(self) -> bool {
        self != Self::NvmeRdma
    }
}

/// A number of bytes, written as `1073741824`, `1G`, `1GiB` or `1 GiB`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub struct Size(pub u64);

const UNITS: [&str; 6] = ["B", "KiB", "MiB", "GiB", "TiB", "PiB"];

impl FromStr for Size {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let trimmed = text.trim();
        let count_digits = |text: &str| text.bytes().take_while(u8::is_ascii_digit).count();
        let whole = &trimmed[..count_digits(trimmed)];
        let rest = trimmed[whole.len()..].strip_prefix('.').filter(|_| !whole.is_empty()).unwrap_or_default();
        let fraction = &rest[..count_digits(rest)];
        let digits = whole.len() + if fraction.is_empty() { 0 } else { 1 + fraction.len() };
        let unit = trimmed[digits..].trim_start().to_ascii_uppercase();
        let power = UNITS.iter().position(|known| unit.starts_with(&known[..1]));
        let power = match (power, unit.get(1..)) {
            _ if digits > 0 && unit.is_empty() => 0,
            (Some(power), Some("")) | (Some(power @ 1..), Some("I" | "IB")) if digits > 0 => power,
            (Some(power @ 1..), Some("B")) if digits > 0 => {
                let binary = format!("{}{}", &trimmed[..digits], UNITS[power]);
                return Err(format!("{text:?} could count in 1000s or 1024s; write \"{binary}\", or bytes"));
            }
            _ => {
                return Err(format!("{text:?} is not a size; write a number and a unit, as in \"512MiB\""));
            }
        };
        let too_large = || format!("{text:?} is too large");
        let scale = 10u128.checked_pow(fraction.len() as u32).ok_or_else(too_large)?;
        let scaled = [whole, fraction]
            .concat()
            .parse::<u128>()
            .ok()
            .and_then(|count| count.checked_mul(1 << (10 * power)));
        let scaled = scaled.filter(|scaled| scaled / scale < i64::MAX as u128).ok_or_else(too_large)?;
        if scaled.is_multiple_of(scale) {
            return Ok(Self((scaled / scale) as u64));
        }
        let near = Self(((scaled / scale) as u64 + 1).next_multiple_of(1 << (10 * power.saturating_sub(1))));
        Err(format!("{text:?} is not a whole number of bytes; write \"{near}\""))
    }
}

impl fmt::Display for Size {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let power =
            if self.0 == 0 { 0 } else { (self.0.trailing_zeros() as usize / 10).min(UNITS.len() - 1) };
        write!(f, "{}{}", self.0 >> (10 * power), UNITS[power])
    }
}

impl<'de> Deserialize<'de> for Size {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(Parsed("a size such as \"1GiB\"", PhantomData))
    }
}

/// A namespace's globally unique identifier, written as 32 hexadecimal digits or as `none`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Nguid(pub [u8; 16]);

impl Nguid {
    /// How NVMe says that a namespace has no NGUID.
    pub const NONE: Self = Self([0; 16]);
}

impl FromStr for Nguid {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match Uuid::try_parse(text) {
            Ok(bytes) if !bytes.is_nil() => Ok(Self(bytes.into_bytes())),
            _ if text.trim().eq_ignore_ascii_case("none") => Ok(Self::NONE),
            _ => {
                Err(format!("{text:?} is not an NGUID: use 32 hexadecimal digits, not all zero, or \"none\""))
            }
        }
    }
}

impl fmt::Display for Nguid {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        if *self == Self::NONE { f.pad("none") } else { Uuid::from_bytes(self.0).simple().fmt(f) }
    }
}

textual!(Nguid, "32 hexadecimal digits in quotes");

/// An IP address and port to listen on. Without a port it has `PORT`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Address<const PORT: u16>(pub SocketAddr);

impl<const PORT: u16> FromStr for Address<PORT> {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let text = text.trim();
        let parsed = [text.to_owned(), format!("{text}:{PORT}"), format!("[{text}]:{PORT}")]
            .iter()
            .find_map(|candidate| candidate.parse::<SocketAddr>().ok());
        let mut address = parsed.ok_or_else(|| {
            format!("{text:?} is not an IP address and port, such as \"192.0.2.1:{PORT}\" or \"[2001:db8::1]:{PORT}\"")
        })?;
        address.set_ip(address.ip().to_canonical());
        match address {
            _ if address.port() == 0 => Err("the port must be from 1 to 65535".to_owned()),
            _ if address.ip().is_multicast() || address.ip() == IpAddr::from([255; 4]) => {
                Err(format!("{} is not the address of one machine", address.ip()))
            }
            SocketAddr::V6(v6) if v6.ip().is_unicast_link_local() && v6.scope_id() == 0 => Err(format!(
                "a link-local address needs its interface's index, as in \"[{}%2]:{}\"",
                v6.ip(),
                v6.port()
            )),
            _ => Ok(Self(address)),
        }
    }
}

impl<const PORT: u16> fmt::Display for Address<PORT> {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.0.fmt(f)
    }
}

textual!(Address<4420>, "an IP address and port in quotes");
textual!(Address<9420>, "an IP address and port in quotes");

/// CPU numbers in ascending order, written as `[2, 3]` or in the kernel's list format, `"2-3,8"`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Cores(Vec<usize>);

/// An affinity mask has this many bits.
const CPUS_MAX: usize = 1024;

impl Cores {
    pub fn as_slice(&self) -> &[usize] {
        &self.0
    }

    fn from_ranges(ranges: impl Iterator<Item = Result<(usize, usize), String>>) -> Result<Self, String> {
        let mut cores = BTreeSet::new();
        for range in ranges {
            let (first, last) = range?;
            if last >= CPUS_MAX {
                return Err(format!("core {last} is over the highest usable number, {}", CPUS_MAX - 1));
            }
            if let Some(repeated) = (first..=last).find(|&core| !cores.insert(core)) {
                return Err(format!("core {repeated} is listed twice"));
            }
        }
        if cores.is_empty() {
            return Err("list at least one core".to_owned());
        }
        Ok(Self(cores.into_iter().collect()))
    }
}

impl FromStr for Cores {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        Self::from_ranges(text.split(',').map(|part| {
            let (first, last) = part.split_once('-').unwrap_or((part, part));
            match (first.trim().parse(), last.trim().parse()) {
                (Ok(first), Ok(last)) if first <= last => Ok((first, last)),
                _ => Err(format!("{text:?} is not a list of cores such as \"2-3,8\"")),
            }
        }))
    }
}

impl<'de> Deserialize<'de> for Cores {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        struct ListOrText;

        impl<'de> Visitor<'de> for ListOrText {
            type Value = Cores;

            // A bare number is refused: it could be a count or a CPU's number.
            fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
                f.write_str("CPU numbers such as [2, 3] or \"2-3\"")
            }

            fn visit_str<E: de::Error>(self, text: &str) -> Result<Cores, E> {
                text.parse().map_err(E::custom)
            }

            fn visit_seq<A: SeqAccess<'de>>(self, list: A) -> Result<Cores, A::Error> {
                let cores = Vec::<usize>::deserialize(de::value::SeqAccessDeserializer::new(list))?;
                Cores::from_ranges(cores.into_iter().map(|core| Ok((core, core)))).map_err(de::Error::custom)
            }
        }

        deserializer.deserialize_any(ListOrText)
    }
}
