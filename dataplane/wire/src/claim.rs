//! How a block session that reconnects makes sure that none of its earlier writes can still land.
//! `docs/reference/reconnecting.md` specifies it, for NVMe and for direct sessions.

use crate::nvme::{Command, feature};

/// Begins the vendor's part of Identify Controller. To another target, the feature could mean anything.
pub const SIGNATURE: &[u8; 16] = b"rocewell claim 1";

/// A connection's claim to be the only one of its session.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Claim {
    /// Random, and the same for all of the session's connections.
    pub session: [u32; 4],
    /// Higher for each attempt to connect.
    pub generation: u32,
}

impl Claim {
    pub fn from_words([session @ .., generation]: [u32; 5]) -> Self {
        Self { session, generation }
    }

    pub fn words(self) -> [u32; 5] {
        let [first, second, third, fourth] = self.session;
        [first, second, third, fourth, self.generation]
    }

    pub fn supersedes(self, other: Self) -> bool {
        self.session == other.session && self.generation > other.generation
    }

    pub fn command(self, nsid: u32) -> Command {
        let [cdw11, cdw12, cdw13, cdw14, cdw15] = self.words().map(Into::into);
        let command = Command::set_features(feature::CLAIM, 0);
        Command { nsid: nsid.into(), cdw11, cdw12, cdw13, cdw14, cdw15, ..command }
    }

    pub fn parse(&Command { cdw11, cdw12, cdw13, cdw14, cdw15, .. }: &Command) -> Self {
        Self::from_words([cdw11, cdw12, cdw13, cdw14, cdw15].map(Into::into))
    }
}
