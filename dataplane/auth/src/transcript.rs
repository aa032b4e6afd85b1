//! What a response signs.

use subtle::ConstantTimeEq;

use crate::Key;
use crate::hash::Hash;

/// The two parties.
#[derive(Clone, Copy, Debug)]
pub struct Names<'a> {
    pub host: &'a str,
    pub subsystem: &'a str,
}

impl<'a> Names<'a> {
    /// For a direct listener. The name is no NQN, so a proof for one protocol is none for the other.
    pub fn direct(host: &'a str) -> Self {
        Self { host, subsystem: "rocewell-direct" }
    }
}

pub(crate) struct Transcript<'a> {
    pub names: Names<'a>,
    pub transaction: u16,
    pub hash: Hash,
    /// Empty without Diffie-Hellman.
    pub shared_secret: Vec<u8>,
}

impl Transcript<'_> {
    pub fn host_response(&self, key: &Key, challenge: &[u8], sequence: u32) -> Vec<u8> {
        self.response(key, challenge, sequence, "HostHost", [self.names.host, self.names.subsystem])
    }

    pub fn controller_response(&self, key: &Key, challenge: &[u8], sequence: u32) -> Vec<u8> {
        self.response(key, challenge, sequence, "Controller", [self.names.subsystem, self.names.host])
    }

    fn response(
        &self,
        key: &Key,
        challenge: &[u8],
        sequence: u32,
        role: &str,
        [own, other]: [&str; 2],
    ) -> Vec<u8> {
        let augmented = match &self.shared_secret[..] {
            [] => challenge.to_vec(),
            secret => self.hash.hmac(&self.hash.digest(secret), &[challenge]),
        };
        let (sequence, transaction) = (sequence.to_le_bytes(), self.transaction.to_le_bytes());
        // The first zero says that no secure channel follows.
        let parts: [&[u8]; _] = [
            &augmented,
            &sequence,
            &transaction,
            &[0],
            role.as_bytes(),
            own.as_bytes(),
            &[0],
            other.as_bytes(),
        ];
        self.hash.hmac(&key.for_name(own), &parts)
    }
}

pub(crate) fn is_same(given: &[u8], expected: &[u8]) -> bool {
    given.ct_eq(expected).into()
}
