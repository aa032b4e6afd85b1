//! Get Features and Set Features. Nothing is saved: a reset brings back the defaults.

use rocewell_engine::Span;
use rocewell_wire::nvme::feature::{self, capability, select};
use rocewell_wire::nvme::{Command, NSID_ALL, Status};

use super::controller::Controller;
use super::{Outcome, Outputs, Refusal, Request};
use crate::limits::{IO_QUEUES_MAX, NAMESPACES_MAX};

/// The arbitration burst that means no limit.
const UNLIMITED_BURST: u32 = 7;
/// The SMART warnings, which a host may ask for though none is ever raised.
const HEALTH_EVENTS: u32 = 0xff;

#[derive(Clone, Copy, Debug)]
pub(super) struct Features {
    pub io_queues: u16,
    pub write_cache: bool,
    pub events: u32,
    /// Mandatory features that a host may set and read back, and that have nothing to act on here.
    arbitration: u32,
    temperature_thresholds: [u16; 2],
    recovery_limit: u16,
    relaxed_atomicity: bool,
}

impl Default for Features {
    fn default() -> Self {
        Self {
            io_queues: IO_QUEUES_MAX,
            write_cache: true,
            events: 0,
            arbitration: UNLIMITED_BURST,
            temperature_thresholds: [u16::MAX, 0],
            recovery_limit: 0,
            relaxed_atomicity: false,
        }
    }
}

/// Over (0) or under (1). There is only the composite sensor.
fn threshold_index(value: u32) -> Result<usize, Status> {
    match (value >> 16 & 0xf, value >> 20 & 3) {
        (0 | 0xf, kind @ (0 | 1)) => Ok(kind as usize),
        _ => Err(Status::INVALID_FIELD),
    }
}

impl Controller {
    fn check_feature(&self, command: &Command) -> Result<(), Status> {
        if (NAMESPACES_MAX + 1..NSID_ALL).contains(&command.nsid.get()) {
            return Err(Status::INVALID_NAMESPACE);
        }
        let id = command.feature();
        let is_common = matches!(id, feature::ASYNC_EVENT_CONFIGURATION | feature::KEEP_ALIVE_TIMER);
        let lacks_cache = id == feature::VOLATILE_WRITE_CACHE && !self.has_cache;
        if lacks_cache || self.is_discovery() && !is_common { Err(Status::INVALID_FIELD) } else { Ok(()) }
    }

    pub(super) fn get_feature(&self, command: &Command, data: Span) -> Outcome {
        self.check_feature(command)?;
        let (features, keep_alive_ms) = match command.feature_select() {
            select::CURRENT | select::CAPABILITIES => (self.features, self.keep_alive_ms),
            select::DEFAULT | select::SAVED => (Features::default(), 0),
            _ => return Err(Status::INVALID_FIELD.into()),
        };
        let wants_capabilities = command.feature_select() == select::CAPABILITIES;
        let value = match command.feature() {
            feature::ARBITRATION => features.arbitration,
            feature::POWER_MANAGEMENT => 0,
            feature::TEMPERATURE_THRESHOLD => {
                features.temperature_thresholds[threshold_index(command.cdw11.get())?].into()
            }
            feature::ERROR_RECOVERY => features.recovery_limit.into(),
            feature::VOLATILE_WRITE_CACHE => features.write_cache.into(),
            feature::NUMBER_OF_QUEUES => feature::queues_value(features.io_queues),
            feature::WRITE_ATOMICITY => features.relaxed_atomicity.into(),
            feature::ASYNC_EVENT_CONFIGURATION => features.events,
            feature::KEEP_ALIVE_TIMER => keep_alive_ms,
            feature::HOST_IDENTIFIER if wants_capabilities => return Ok(Some(0)),
            // Fabrics have only the extended, 128-bit form.
            feature::HOST_IDENTIFIER if command.cdw11.get() & 1 == 1 => {
                data.get(0, self.host.id.len()).ok_or(Status::SGL_LENGTH_INVALID)?.write(0, &self.host.id);
                1
            }
            _ => return Err(Status::INVALID_FIELD.into()),
        };
        Ok(Some(if wants_capabilities { capability::CHANGEABLE } else { value }.into()))
    }

    pub(super) fn set_feature(&mut self, request: Request, outputs: &mut Outputs) -> Outcome {
        let command = &request.command;
        self.check_feature(command)?;
        if command.feature_saves() {
            return Err(Status::FEATURE_NOT_SAVEABLE.into());
        }
        // Getting a controller's feature through a namespace is allowed, and setting it is not.
        if command.feature() != feature::ERROR_RECOVERY && !matches!(command.nsid.get(), 0 | NSID_ALL) {
            return Err(Status::FEATURE_NOT_PER_NAMESPACE.into());
        }
        let value = command.cdw11.get();
        match command.feature() {
            feature::ARBITRATION => self.features.arbitration = value,
            feature::POWER_MANAGEMENT if value & 0x1f == 0 => {}
            feature::TEMPERATURE_THRESHOLD => {
                self.features.temperature_thresholds[threshold_index(value)?] = value as u16
            }
            // Bit 16 asks for errors on deallocated blocks, which Identify does not offer.
            feature::ERROR_RECOVERY if value >> 16 == 0 => self.features.recovery_limit = value as u16,
            feature::WRITE_ATOMICITY => self.features.relaxed_atomicity = value & 1 == 1,
            feature::VOLATILE_WRITE_CACHE => {
                self.features.write_cache = value & 1 == 1;
                self.reattach_io_queues(outputs);
                if !self.features.write_cache {
                    self.answer_after_flush(request.slot, outputs);
                    return Ok(None);
                }
            }
            feature::NUMBER_OF_QUEUES => return self.set_queue_count(value),
            feature::ASYNC_EVENT_CONFIGURATION => {
                self.features.events = value & (self.supported_events() | HEALTH_EVENTS);
                self.report_events(outputs);
            }
            feature::KEEP_ALIVE_TIMER => self.set_keep_alive(value, outputs),
            // It came with Connect.
            feature::HOST_IDENTIFIER => return Err(Status::COMMAND_SEQUENCE_ERROR.into()),
            _ => return Err(Status::INVALID_FIELD.into()),
        }
        Ok(Some(0))
    }

    fn set_queue_count(&mut self, value: u32) -> Outcome {
        if value as u16 == u16::MAX || (value >> 16) as u16 == u16::MAX {
            return Err(Status::INVALID_FIELD.into());
        }
        if !self.io_queues.is_empty() {
            return Err(Refusal::temporary(Status::COMMAND_SEQUENCE_ERROR));
        }
        self.features.io_queues = feature::queues_count(value).min(IO_QUEUES_MAX.into()) as u16;
        Ok(Some(feature::queues_value(self.features.io_queues).into()))
    }
}
