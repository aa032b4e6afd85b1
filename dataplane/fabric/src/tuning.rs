//! What an operator may set for the queue pairs on one address. A provider applies each setting or refuses it.

use std::fmt;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::{FabricError, Result};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ProviderKind {
    Verbs,
    Soft,
}

impl fmt::Display for ProviderKind {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(match self {
            Self::Verbs => "verbs",
            Self::Soft => "soft",
        })
    }
}

/// `None` leaves a setting to the provider.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Tuning {
    /// The IP header's byte: the DSCP, then two ECN bits.
    pub traffic_class: Option<u8>,
    pub service_level: Option<u8>,
    pub hop_limit: Option<u8>,
    /// The wait for an acknowledgement is 4.096 µs times two to this power.
    pub ack_timeout: Option<u8>,
    pub retry_count: Option<u8>,
    pub rnr_retry_count: Option<u8>,
    /// The most READs that one queue pair has outstanding.
    pub read_depth: Option<u8>,
    /// Entries in each worker's completion queue.
    pub completion_queue_depth: Option<u32>,
    /// Whether a device may reorder its writes to registered memory until their completion. By default it may
    /// unless a peer can write there, as that may give no completion.
    pub relaxed_ordering: Option<bool>,
    /// Whether a target should ask for [shared receives](crate::Options::shared_receives).
    pub shared_receives: Option<bool>,
}

impl Tuning {
    /// About half a second.
    const ACK_TIMEOUT: u8 = 17;
    /// Not the usual seven, which Soft-RoCE takes as for ever.
    const RETRY_COUNT: u8 = 6;
    pub(crate) const RNR_RETRY_FOR_EVER: u8 = 7;

    pub(crate) fn ack_timeout(&self) -> u8 {
        self.ack_timeout.unwrap_or(Self::ACK_TIMEOUT)
    }

    pub(crate) fn ack_wait(&self) -> Duration {
        Duration::from_nanos(4096 << self.ack_timeout())
    }

    pub(crate) fn retry_count(&self) -> u8 {
        self.retry_count.unwrap_or(Self::RETRY_COUNT)
    }

    pub(crate) fn rnr_retry_count(&self) -> u8 {
        self.rnr_retry_count.unwrap_or(Self::RNR_RETRY_FOR_EVER)
    }

    /// Refuses what no device of this provider can do.
    pub fn check(&self, provider: ProviderKind) -> Result<()> {
        let fits = self.service_level.is_none_or(|level| level <= 7)
            && self.hop_limit != Some(0)
            && (1..=31).contains(&self.ack_timeout())
            && self.retry_count().max(self.rnr_retry_count()) <= 7
            && self.read_depth.is_none_or(|depth| (1..=128).contains(&depth));
        Err(FabricError::Invalid(match provider {
            _ if !fits => "a RoCE setting is out of range",
            ProviderKind::Soft if self.service_level.is_some() => {
                "the soft provider cannot set service_level, as the kernel makes its Ethernet headers; \
                 remove it, and use dscp"
            }
            ProviderKind::Soft if self.completion_queue_depth.is_some() => {
                "the soft provider has no completion queue to size; remove completion_queue_depth"
            }
            // See `ib_resolve_unicast_gid_dmac` in Linux.
            ProviderKind::Verbs if self.hop_limit.is_some() => {
                "the verbs provider cannot set hop_limit, as the kernel replaces it with the route's; \
                 remove it, and use `ip route change ... hoplimit N`"
            }
            _ => return Ok(()),
        }))
    }
}
