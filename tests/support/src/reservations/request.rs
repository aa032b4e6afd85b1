//! The reservation commands, as sections 7.5 to 7.8 of the NVMe Base Specification 2.1 lay them out.

use rocewell_wire::nvme::Command;

const REGISTER: u8 = 0x0d;
const REPORT: u8 = 0x0e;
const ACQUIRE: u8 = 0x11;
const RELEASE: u8 = 0x15;
/// In `cdw10`.
pub const IGNORE_EXISTING_KEY: u32 = 1 << 3;
/// Few, so that hosts share them and guess them. Their bytes differ, so that a wrong order shows.
const KEYS: [u64; 4] = [0, 0x0102_0304_0506_0708, 0xf1f2_f3f4_f5f6_f7f8, 0x0102_0304_0506_0709];

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Type {
    WriteExclusive = 1,
    ExclusiveAccess,
    WriteExclusiveRegistrantsOnly,
    ExclusiveAccessRegistrantsOnly,
    WriteExclusiveAllRegistrants,
    ExclusiveAccessAllRegistrants,
}

impl Type {
    pub const ALL: [Self; 6] = [
        Self::WriteExclusive,
        Self::ExclusiveAccess,
        Self::WriteExclusiveRegistrantsOnly,
        Self::ExclusiveAccessRegistrantsOnly,
        Self::WriteExclusiveAllRegistrants,
        Self::ExclusiveAccessAllRegistrants,
    ];
}

/// `key` is the host's own. Where it is `None`, the command says to ignore it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Request {
    Register { key: u64, persists: Option<bool> },
    Replace { key: Option<u64>, new: u64, persists: Option<bool> },
    Unregister { key: Option<u64> },
    Acquire { key: u64, kind: Type },
    Preempt { key: u64, victim: u64, kind: Type, aborts: bool },
    Release { key: u64, kind: Type },
    Clear { key: u64 },
}

impl Request {
    /// The command and its data.
    pub fn encode(self, nsid: u32) -> (Command, Vec<u8>) {
        let power = |persists: Option<bool>| persists.map_or(0, |it| (2 + u32::from(it)) << 30);
        let ignoring = |key: Option<u64>| if key.is_none() { IGNORE_EXISTING_KEY } else { 0 };
        let (opcode, cdw10, keys) = match self {
            Self::Register { key, persists } => (REGISTER, power(persists), vec![0, key]),
            Self::Unregister { key } => (REGISTER, 1 | ignoring(key), vec![key.unwrap_or(!0), 0]),
            Self::Replace { key, new, persists } => {
                (REGISTER, 2 | ignoring(key) | power(persists), vec![key.unwrap_or(!0), new])
            }
            Self::Acquire { key, kind } => (ACQUIRE, (kind as u32) << 8, vec![key, 0]),
            Self::Preempt { key, victim, kind, aborts } => {
                (ACQUIRE, (1 + u32::from(aborts)) | (kind as u32) << 8, vec![key, victim])
            }
            Self::Release { key, kind } => (RELEASE, (kind as u32) << 8, vec![key]),
            Self::Clear { key } => (RELEASE, 1, vec![key]),
        };
        let data = keys.into_iter().flat_map(u64::to_le_bytes).collect();
        (Command { cdw10: cdw10.into(), ..Command::new(opcode, nsid) }, data)
    }

    /// From the thread's generator. It mostly has the host's right key, and a release mostly the type that is held.
    pub fn random(own: Option<u64>, held: Option<Type>) -> Self {
        let any = || fastrand::choice(KEYS).unwrap();
        let mostly = || fastrand::u8(0..6) > 0;
        let key = own.filter(|_| mostly()).unwrap_or_else(any);
        let (kind, stated) = (fastrand::choice(Type::ALL).unwrap(), mostly().then_some(key));
        let persists = fastrand::choice([None, None, Some(false), Some(true)]).unwrap();
        match if own.is_none() && fastrand::bool() { 0 } else { fastrand::u8(0..20) } {
            0 => Self::Register { key, persists },
            1..4 => Self::Replace { key: stated, new: any(), persists },
            4..6 => Self::Unregister { key: stated },
            6..11 => Self::Acquire { key, kind },
            11..16 => Self::Preempt { key, victim: any(), kind, aborts: fastrand::bool() },
            16..19 => Self::Release { key, kind: held.filter(|_| mostly()).unwrap_or(kind) },
            _ => Self::Clear { key },
        }
    }
}

/// Asks for so many bytes of the extended structure, which is the one for 128-bit host ids.
pub fn report_command(nsid: u32, bytes: usize) -> Command {
    Command { cdw10: (bytes as u32 / 4 - 1).into(), cdw11: 1.into(), ..Command::new(REPORT, nsid) }
}
