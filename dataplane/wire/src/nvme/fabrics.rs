//! The fabrics commands: Connect, Authentication Send and Receive, Property Get and Set.

use zerocopy::little_endian::U16;

use super::command::join;
use super::{Command, opcode, text};

pub const DISCOVERY_NQN: &str = "nqn.2014-08.org.nvmexpress.discovery";
pub const NQN_LENGTH_MAX: usize = 223;
/// In an admin queue's Connect: let the subsystem choose the controller.
pub const CONTROLLER_DYNAMIC: u16 = 0xffff;
/// The highest identifier that a controller can have.
pub const CONTROLLER_ID_MAX: u16 = 0xffef;
/// Entries that every controller's admin queue can hold.
pub const ADMIN_QUEUE_ENTRIES: u16 = 32;

fn fabrics_command(kind: u8) -> Command {
    Command::new(opcode::FABRICS, kind.into())
}

/// The fields of a Connect command.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Connect {
    /// Always 0 so far.
    pub format: u16,
    pub queue_id: u16,
    /// One less than the queue's entries.
    pub sq_size: u16,
    pub attributes: u8,
    /// 0 is no keep-alive. Reserved on an I/O queue.
    pub keep_alive_ms: u32,
}

impl Connect {
    /// In `attributes`: the host does not want `sq_head` in completions.
    pub const DISABLE_FLOW_CONTROL: u8 = 1 << 2;

    pub fn parse(command: &Command) -> Self {
        let (cdw10, cdw11) = (command.cdw10.get(), command.cdw11.get());
        Self {
            format: cdw10 as u16,
            queue_id: (cdw10 >> 16) as u16,
            sq_size: cdw11 as u16,
            attributes: (cdw11 >> 16) as u8,
            keep_alive_ms: command.cdw12.get(),
        }
    }

    pub fn command(self) -> Command {
        Command {
            cdw10: (u32::from(self.format) | u32::from(self.queue_id) << 16).into(),
            cdw11: (u32::from(self.sq_size) | u32::from(self.attributes) << 16).into(),
            cdw12: self.keep_alive_ms.into(),
            ..fabrics_command(opcode::fabrics::CONNECT)
        }
    }
}

layout! {
    /// The data of a Connect command.
    pub struct ConnectData[1024] {
        pub host_id: [u8; 16],
        pub controller_id: U16,
        reserved18: [u8; 238],
        pub subsystem_nqn: [u8; 256],
        pub host_nqn: [u8; 256],
        reserved768: [u8; 256],
    }
}
offsets!(ConnectData { subsystem_nqn: 256, host_nqn: 512 });

impl ConnectData {
    pub fn new(host_id: [u8; 16], controller_id: u16, subsystem_nqn: &str, host_nqn: &str) -> Self {
        Self {
            host_id,
            controller_id: controller_id.into(),
            subsystem_nqn: text::zero_padded(subsystem_nqn),
            host_nqn: text::zero_padded(host_nqn),
            ..Self::default()
        }
    }
}

/// In the result of a successful Connect, above the controller identifier: the host must authenticate.
pub const CONNECT_AUTHENTICATION_REQUIRED: u64 = 1 << 17;

/// The fields of Authentication Send or Receive.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Authentication {
    pub is_send: bool,
    pub length: u32,
}

impl Authentication {
    /// The security protocol, and its two specific fields.
    const NVME_PROTOCOL: u32 = 0xe9 << 24 | 1 << 16 | 1 << 8;

    /// `None` for any other command.
    pub fn parse(command: &Command) -> Option<Self> {
        let is_send = match command.fabrics_type()? {
            opcode::fabrics::AUTHENTICATION_SEND => true,
            opcode::fabrics::AUTHENTICATION_RECEIVE => false,
            _ => return None,
        };
        Some(Self { is_send, length: command.cdw11.get() })
    }

    pub fn names_nvme_protocol(command: &Command) -> bool {
        command.cdw10.get() & !0xff == Self::NVME_PROTOCOL
    }

    pub fn command(self) -> Command {
        use opcode::fabrics::{AUTHENTICATION_RECEIVE, AUTHENTICATION_SEND};
        let kind = if self.is_send { AUTHENTICATION_SEND } else { AUTHENTICATION_RECEIVE };
        Command { cdw10: Self::NVME_PROTOCOL.into(), cdw11: self.length.into(), ..fabrics_command(kind) }
    }
}

/// The result of a Connect that failed with invalid parameters: the field at fault.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct InvalidParameter(pub u32);

impl InvalidParameter {
    const IN_DATA: u32 = 1 << 16;

    pub const QUEUE_ID: Self = Self(42);
    pub const SQ_SIZE: Self = Self(44);
    pub const ATTRIBUTES: Self = Self(46);
    pub const KEEP_ALIVE: Self = Self(48);
    pub const HOST_ID: Self = Self(Self::IN_DATA);
    pub const CONTROLLER_ID: Self = Self(Self::IN_DATA | 16);
    pub const SUBSYSTEM_NQN: Self = Self(Self::IN_DATA | 256);
    pub const HOST_NQN: Self = Self(Self::IN_DATA | 512);

    pub fn result(self) -> u64 {
        self.0.into()
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::QUEUE_ID => "queue identifier",
            Self::SQ_SIZE => "queue size",
            Self::ATTRIBUTES => "attributes",
            Self::KEEP_ALIVE => "keep-alive timeout",
            Self::HOST_ID => "host identifier",
            Self::CONTROLLER_ID => "controller identifier",
            Self::SUBSYSTEM_NQN => "subsystem NQN",
            Self::HOST_NQN => "host NQN",
            _ => "parameters",
        }
    }
}

/// The fields of a Property Get or Property Set command; see [`property`](super::property).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Property {
    pub offset: u32,
    /// [`Self::FOUR_BYTES`] or [`Self::EIGHT_BYTES`]; the rest are reserved.
    pub size: u8,
    /// What Property Set stores.
    pub value: u64,
}

impl Property {
    pub const FOUR_BYTES: u8 = 0;
    pub const EIGHT_BYTES: u8 = 1;

    pub fn parse(command: &Command) -> Self {
        Self {
            offset: command.cdw11.get(),
            size: command.cdw10.get() as u8 & 7,
            value: join(command.cdw12, command.cdw13),
        }
    }

    pub fn get(offset: u32, size: u8) -> Command {
        let command = fabrics_command(opcode::fabrics::PROPERTY_GET);
        Command { cdw10: u32::from(size).into(), cdw11: offset.into(), ..command }
    }

    /// Every property that can be set has four bytes.
    pub fn set(offset: u32, value: u32) -> Command {
        let command = fabrics_command(opcode::fabrics::PROPERTY_SET);
        Command { cdw11: offset.into(), cdw12: value.into(), ..command }
    }
}
