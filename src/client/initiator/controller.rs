//! Bringing controllers up and shutting them down, one command at a time, on any transport.

use std::time::Duration;

use rocewell_auth::{AuthError, MESSAGE_BYTES_MAX, Names, prove};
use rocewell_engine::{Poller, Span, Time};
use rocewell_wire::claim::{self, Claim};
use rocewell_wire::nvme::fabrics::{self, Authentication, Connect, ConnectData, InvalidParameter, Property};
use rocewell_wire::nvme::identify::{self, cns};
use rocewell_wire::nvme::property::{self, Capabilities, Configuration, csts};
use rocewell_wire::nvme::{Command, Sgl, Status, feature};
use zerocopy::FromBytes;
use zerocopy::little_endian::U32;

use super::{
    Answer, Error, INLINE_MAX, Initiator, KEEP_ALIVE_TIMEOUT, NamedVolume, Options, QueueSetup, Queues,
    Result, Volume,
};

const STATUS_POLL_INTERVAL: Duration = Duration::from_millis(2);
/// Queue identifiers have 16 bits, and 0xffff is reserved.
const IO_QUEUES_MAX: usize = 0xfffe;

/// A controller that is enabled.
pub(super) struct Controller {
    pub admin: u32,
    id: u16,
    capabilities: Capabilities,
}

impl Initiator {
    pub(super) fn connect(
        mut self,
        options: &Options,
        transport: impl Poller<Queues> + Send + 'static,
    ) -> Result<Self> {
        self.engine.attach(Box::new(transport)).expect("the engine is empty");
        while self.io_queues.len() < options.queues {
            self.add_controller(options)?;
        }
        Ok(self)
    }

    pub(super) fn shut_controllers_down(&mut self) -> Result<()> {
        let command = Property::set(property::CC, Configuration::ENABLED.with_shutdown().0);
        // Taking them ends their keep-alives.
        for admin in std::mem::take(&mut self.admin_queues) {
            self.require(admin, "Shutdown", command, Span::EMPTY)?;
            self.await_status(admin, "shut down", csts::SHUTDOWN_MASK, csts::SHUTDOWN_COMPLETE)?;
        }
        Ok(())
    }

    /// Adds a controller, with as many of the missing I/O queues as it grants.
    fn add_controller(&mut self, options: &Options) -> Result<()> {
        let Controller { admin, id, capabilities } = self.enable_controller(options)?;
        let identity: identify::Controller =
            self.identify(admin, "Identify Controller", cns::CONTROLLER, 0)?;
        if identity.cntrltype == identify::Controller::TYPE_DISCOVERY {
            return Err(Error::NoNamespaces);
        }
        if self.io_queues.is_empty() {
            let limit = 1u64.checked_shl(capabilities.page_shift_min() + u32::from(identity.mdts));
            let transfer_max = limit.filter(|_| identity.mdts != 0).unwrap_or(u64::MAX);
            self.volume = self.find_namespace(admin, options.nsid, transfer_max)?;
            self.address_shift = self.volume.block_size.ilog2() as u8;
        }

        if let Some(claim) = options.claim {
            self.claim(admin, &identity, claim)?;
        }

        let maxcmd = Some(identity.maxcmd.get()).filter(|&count| count != 0).unwrap_or(u16::MAX);
        let limit = capabilities.queue_entries().min(maxcmd.into());
        if u32::from(options.depth) > limit {
            return Err(Error::Depth { depth: options.depth, limit });
        }
        // With flow control a queue keeps one entry free. We ask for none, so we can do without it.
        let entries = limit.min(u32::from(options.depth) + 1).max(2) as u16;
        let in_capsule = if identity.icdoff.get() == 0 { identity.in_capsule_bytes() } else { 0 };

        let wanted = (options.queues - self.io_queues.len()).min(IO_QUEUES_MAX) as u16;
        let command = Command::set_features(feature::NUMBER_OF_QUEUES, feature::queues_value(wanted));
        let granted =
            feature::queues_count(self.require(admin, "Set Features", command, Span::EMPTY)? as u32);
        for queue_id in 1..=granted.min(wanted.into()) as u16 {
            let index =
                self.engine.shared.add(options.depth, in_capsule.min(options.in_capsule_max).min(INLINE_MAX));
            self.connect_queue(options, QueueSetup { index, queue_id, controller_id: id, entries })?;
            self.io_queues.push(index);
        }
        Ok(())
    }

    pub(super) fn enable_controller(&mut self, options: &Options) -> Result<Controller> {
        let entries = fabrics::ADMIN_QUEUE_ENTRIES;
        let admin = self.engine.shared.add(entries - 1, 0);
        let setup =
            QueueSetup { index: admin, queue_id: 0, controller_id: fabrics::CONTROLLER_DYNAMIC, entries };
        let id = self.connect_queue(options, setup)?;

        let command = Property::get(property::CAP, Property::EIGHT_BYTES);
        let capabilities = Capabilities(self.require(admin, "Property Get", command, Span::EMPTY)?);
        let page_size = (capabilities.page_shift_min() - 12) << 7;
        let command = Property::set(property::CC, Configuration::ENABLED.0 | page_size);
        self.require(admin, "Property Set", command, Span::EMPTY)?;
        self.await_status(admin, "ready", csts::READY, csts::READY)?;
        self.admin_queues.push(admin);
        Ok(Controller { admin, id, capabilities })
    }

    /// Connects the transport and then the queue. Returns the controller's identifier.
    fn connect_queue(&mut self, options: &Options, setup: QueueSetup) -> Result<u16> {
        self.engine.shared.to_connect = Some(setup);
        if !self.step_until(|queues| queues.get(setup.index).is_open)? {
            return Err(Error::ConnectTimeout { target: options.target, timeout: self.timeout });
        }
        let mut connect =
            Connect { queue_id: setup.queue_id, sq_size: setup.entries - 1, ..Connect::default() };
        if setup.queue_id == 0 {
            connect.keep_alive_ms = KEEP_ALIVE_TIMEOUT.as_millis() as u32;
        } else {
            // It lets an NVMe/TCP target complete a read with its data, in one PDU.
            connect.attributes = Connect::DISABLE_FLOW_CONTROL;
        }
        let data = self.admin_buffer.span().first(ConnectData::SIZE);
        let (subsystem, host) = (&options.subsystem_nqn, &options.host_nqn);
        data.write(0, &ConnectData::new(options.host_id, setup.controller_id, subsystem, host));
        let completion = self.run(setup.index, connect.command(), data)?;
        let result = completion.result.get();
        match completion.status().cause() {
            Status::SUCCESS if result & fabrics::CONNECT_AUTHENTICATION_REQUIRED != 0 => {
                self.authenticate(setup.index, options).map(|()| result as u16)
            }
            Status::SUCCESS
                if setup.queue_id == 0 && options.keys.iter().any(|keys| keys.controller.is_some()) =>
            {
                Err(AuthError::ControllerUnauthenticated.into())
            }
            Status::SUCCESS => Ok(result as u16),
            Status::CONNECT_INVALID_HOST => Err(Error::HostNotAllowed(host.clone())),
            Status::CONNECT_INVALID_PARAMETERS => Err(match InvalidParameter(result as u32) {
                InvalidParameter::SUBSYSTEM_NQN => Error::NoSubsystem(subsystem.clone()),
                parameter => Error::ConnectParameter(parameter.name()),
            }),
            _ => Err(Error::Command { what: "Connect", answer: Answer::Nvme(completion) }),
        }
    }

    fn authenticate(&mut self, queue: u32, options: &Options) -> Result<()> {
        let names = Names { host: &options.host_nqn, subsystem: &options.subsystem_nqn };
        let buffer = self.admin_buffer.span().first(MESSAGE_BYTES_MAX);
        prove(options.keys.as_ref().ok_or(AuthError::NoKey)?, names, |message, is_reply_due| {
            let command = |is_send, length| Authentication { is_send, length: length as u32 }.command();
            let sent = buffer.first(message.len());
            sent.write(0, message);
            self.require(queue, "Authentication Send", command(true, sent.len()), sent)?;
            if is_reply_due {
                self.require(queue, "Authentication Receive", command(false, buffer.len()), buffer)?;
            }
            Ok(buffer.to_vec())
        })
    }

    fn await_status(&mut self, admin: u32, state: &'static str, mask: u32, wanted: u32) -> Result<()> {
        let deadline = Time::now() + self.timeout;
        loop {
            let command = Property::get(property::CSTS, Property::FOUR_BYTES);
            let status = self.require(admin, "Property Get", command, Span::EMPTY)? as u32;
            if status & csts::FATAL != 0 {
                return Err(Error::ControllerFatal);
            } else if status & mask == wanted {
                return Ok(());
            } else if self.engine.now() >= deadline {
                return Err(Error::ControllerTimeout { state, timeout: self.timeout });
            }
            let again = self.engine.now() + STATUS_POLL_INTERVAL;
            while self.engine.now() < again {
                self.step(again)?;
            }
        }
    }

    fn find_namespace(&mut self, admin: u32, nsid: Option<u32>, transfer_max: u64) -> Result<Volume> {
        let after = nsid.map_or(0, |nsid| nsid.saturating_sub(1));
        let next =
            self.identify::<U32>(admin, "Identify Namespace List", cns::ACTIVE_NAMESPACES, after)?.get();
        let nsid = nsid.or((next != 0).then_some(next)).ok_or(Error::NoNamespaces)?;
        if next != nsid {
            return Err(Error::NoNamespace(nsid));
        }
        let identity: identify::Namespace =
            self.identify(admin, "Identify Namespace", cns::NAMESPACE, nsid)?;
        let (blocks, format) = (identity.nsze.get(), identity.format());
        if blocks == 0 {
            return Err(Error::NoNamespace(nsid));
        } else if format.ms.get() != 0 {
            return Err(Error::Unsupported("block metadata"));
        } else if !(9..=20).contains(&format.lbads) || blocks.leading_zeros() <= format.lbads.into() {
            return Err(Error::Protocol("the namespace's size or block size is impossible"));
        }
        let (size, block_size) = (blocks << format.lbads, 1 << format.lbads);
        let describable = (u64::from(Command::BLOCKS_MAX) << format.lbads).min(Sgl::KEYED_LENGTH_MAX.into());
        let transfer_max = transfer_max.min(describable) as usize / block_size * block_size;
        let read_only = identity.nsattr & identify::Namespace::NSATTR_WRITE_PROTECTED != 0;
        Ok(Volume { nsid, size, block_size, transfer_max, read_only })
    }

    /// Comes before the controller's I/O queues.
    fn claim(&mut self, admin: u32, controller: &identify::Controller, claim: Claim) -> Result<()> {
        let (nsid, what) = (self.volume.nsid, "Identify Namespace");
        self.identity.has_cache |= controller.vwc & identify::Controller::VWC_PRESENT != 0;
        self.identity.id =
            match self.identify::<[u8; identify::LENGTH]>(admin, what, cns::NAMESPACE_DESCRIPTORS, nsid) {
                Ok(list) => identify::Descriptor::identifier_in(&list),
                // The list came with NVMe 1.3.
                Err(Error::Command { answer: Answer::Nvme(refusal), .. })
                    if refusal.status().cause() == Status::INVALID_FIELD =>
                {
                    None
                }
                Err(error) => return Err(error),
            };
        if controller.vendor.starts_with(claim::SIGNATURE) {
            let completion = self.run(admin, claim.command(nsid), Span::EMPTY)?;
            let what = match completion.status().cause() {
                Status::SUCCESS => {
                    self.identity.instance = Some(completion.result.get() as u32);
                    return Ok(());
                }
                Status::NAMESPACE_NOT_READY => "ending the session's earlier commands",
                _ => "reaching the volume",
            };
            let volume = self.identity.id.map(|id| NamedVolume { nsid, id });
            return Err(Error::Claim { what, answer: Answer::Nvme(completion), volume });
        }
        Ok(())
    }

    /// The start of an Identify answer.
    fn identify<T: FromBytes>(&mut self, admin: u32, what: &'static str, cns: u8, nsid: u32) -> Result<T> {
        let answer = self.admin_buffer.span();
        answer.fill(0);
        self.require(admin, what, Command::identify(cns, nsid), answer)?;
        Ok(answer.read(0))
    }
}
