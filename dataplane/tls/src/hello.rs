//! Finds the PSK identities in a ClientHello (RFC 8446, sections 4.1.2 and 4.2.11). The library's Rust interface has
//! no call for this. It reads the message again itself, and checks the binder.

const PRE_SHARED_KEY: [u8; 2] = [0, 41];
const SUPPORTED_VERSIONS: [u8; 2] = [0, 43];
const TLS_1_3: [u8; 2] = [3, 4];
const HANDSHAKE_RECORD: u8 = 22;

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum HelloError {
    #[error("its ClientHello is malformed")]
    Malformed,
    #[error("it does not offer TLS 1.3")]
    OldVersion,
    #[error("it offers no pre-shared key")]
    NoPsk,
}

/// Whether a connection that begins with this byte begins with TLS. No PDU has that type.
pub fn is_handshake(first_byte: u8) -> bool {
    first_byte == HANDSHAKE_RECORD
}

fn take<'a>(input: &mut &'a [u8], length: usize) -> Result<&'a [u8], HelloError> {
    input.split_off(..length).ok_or(HelloError::Malformed)
}

/// What follows a length of `width` bytes.
fn vector<'a>(input: &mut &'a [u8], width: usize) -> Result<&'a [u8], HelloError> {
    let length = take(input, width)?.iter().fold(0, |length, byte| length << 8 | usize::from(*byte));
    take(input, length)
}

pub(crate) struct Offer<'a> {
    pub identity: &'a [u8],
    pub binder: &'a [u8],
}

/// `hello` is the message without its header. There is at least one offer.
pub(crate) fn offers(mut hello: &[u8]) -> Result<Vec<Offer<'_>>, HelloError> {
    // The version and the random; then the session id, the cipher suites and the compression methods.
    take(&mut hello, 2 + 32)?;
    for width in [1, 2, 1] {
        vector(&mut hello, width)?;
    }
    let mut extensions = if hello.is_empty() { hello } else { vector(&mut hello, 2)? };
    let (mut has_version, mut identities, mut binders) = (false, &[][..], &[][..]);
    while !extensions.is_empty() {
        let (kind, mut body) = (take(&mut extensions, 2)?, vector(&mut extensions, 2)?);
        if kind == SUPPORTED_VERSIONS {
            has_version = vector(&mut body, 1)?.chunks(2).any(|version| version == TLS_1_3);
        } else if kind == PRE_SHARED_KEY {
            (identities, binders) = (vector(&mut body, 2)?, vector(&mut body, 2)?);
        }
    }
    if !has_version {
        return Err(HelloError::OldVersion);
    }
    let mut offers = Vec::new();
    while !identities.is_empty() {
        offers.push(Offer { identity: vector(&mut identities, 2)?, binder: vector(&mut binders, 1)? });
        // A ticket's age.
        take(&mut identities, 4)?;
    }
    if offers.is_empty() { Err(HelloError::NoPsk) } else { Ok(offers) }
}
