//! Get Log Page.

use rocewell_engine::Span;
use rocewell_wire::nvme::log::{
    AnaGroup, AnaHeader, ChangedNamespaces, Effects, ErrorEntry, FirmwareSlots, Smart, page,
};
use rocewell_wire::nvme::opcode::{admin, nvm};
use rocewell_wire::nvme::{Command, NSID_ALL, Status, text};
use zerocopy::IntoBytes;
use zerocopy::little_endian::U128;

use super::controller::{Controller, ERROR_LOG_ENTRIES};
use super::identify::FIRMWARE;
use super::{Catalog, Outcome, Outputs, Subsystem, Usage, discovery};
use crate::limits::NAMESPACES_MAX;

/// What Identify's NANAGRPID and MNAN come to. A host may read so much, however many groups there are.
const ANA_BYTES_MAX: usize = AnaHeader::SIZE + NAMESPACES_MAX as usize * (AnaGroup::SIZE + size_of::<u32>());

pub(super) struct Sources<'a> {
    pub catalog: &'a Catalog,
    pub generation: u64,
    pub usage: &'a dyn Fn(&str) -> Usage,
}

impl Controller {
    /// What is asked for beyond the end of a page reads as zeros.
    pub(super) fn get_log_page(
        &mut self,
        command: &Command,
        data: Span,
        sources: &Sources<'_>,
        outputs: &mut Outputs,
    ) -> Outcome {
        if command.log_length() != data.len() as u64 {
            return Err(Status::SGL_LENGTH_INVALID.into());
        }
        let whole = self.page(command, sources)?;
        if command.log_page() != page::SMART && !matches!(command.nsid.get(), 0 | NSID_ALL) {
            return Err(Status::INVALID_FIELD.into());
        }
        let offset = usize::try_from(command.log_offset()).ok().filter(|offset| offset % 4 == 0);
        let rest = offset.and_then(|offset| whole.get(offset..)).ok_or(Status::INVALID_FIELD)?;
        data.write(0, &rest[..rest.len().min(data.len())]);
        if !command.log_retains_event() {
            if command.log_page() == page::CHANGED_NAMESPACES {
                self.changed_namespaces.clear();
            }
            self.clear_event(command.log_page(), outputs);
        }
        Ok(Some(0))
    }

    fn page(&self, command: &Command, sources: &Sources<'_>) -> Result<Vec<u8>, Status> {
        Ok(match (command.log_page(), self.is_discovery()) {
            (page::DISCOVERY, true) => {
                discovery::page(sources.catalog, sources.generation, &self.host.nqn, self.local)
            }
            (page::ERROR, false) => {
                let mut entries: Vec<_> = self.errors.iter().copied().collect();
                entries.resize(ERROR_LOG_ENTRIES, ErrorEntry::default());
                entries.as_bytes().to_vec()
            }
            (page::SMART, false) => self.health(command.nsid.get(), sources)?.as_bytes().to_vec(),
            (page::FIRMWARE_SLOT, false) => {
                let mut slots = FirmwareSlots { active: 1, ..FirmwareSlots::default() };
                slots.revisions[0] = text::space_padded(FIRMWARE);
                slots.as_bytes().to_vec()
            }
            (page::CHANGED_NAMESPACES, false) => {
                // The page has room for every NSID that there can be.
                let mut changed = ChangedNamespaces::default();
                for (entry, nsid) in changed.nsids.iter_mut().zip(&self.changed_namespaces) {
                    entry.set(*nsid);
                }
                changed.as_bytes().to_vec()
            }
            (page::EFFECTS, false) => effects().as_bytes().to_vec(),
            (page::ANA, false) => {
                let subsystem = sources.catalog.subsystem(self.nqn()).ok_or(Status::INVALID_LOG_PAGE)?;
                ana(subsystem, self.ana_changes, command.log_groups_only())
            }
            _ => return Err(Status::INVALID_LOG_PAGE),
        })
    }

    /// The totals are each volume's since the dataplane started, by all hosts. There is no sensor to report.
    fn health(&self, nsid: u32, sources: &Sources<'_>) -> Result<Smart, Status> {
        let is_all = matches!(nsid, 0 | NSID_ALL);
        let namespaces =
            sources.catalog.subsystem(self.nqn()).into_iter().flat_map(|subsystem| &subsystem.namespaces);
        let chosen = namespaces.filter(|(id, _)| is_all || **id == nsid);
        let usages: Vec<_> = chosen.map(|(_, entry)| (sources.usage)(&entry.volume_name)).collect();
        if usages.is_empty() && !is_all {
            return Err(Status::INVALID_NAMESPACE);
        }
        let total =
            |part: fn(&Usage) -> u64| usages.iter().map(|usage| u128::from(part(usage))).sum::<u128>();
        let units = |bytes: u128| U128::new(bytes.div_ceil(Smart::DATA_UNIT_BYTES.into()));
        Ok(Smart {
            available_spare: 100,
            data_units_read: units(total(|usage| usage.bytes_read)),
            data_units_written: units(total(|usage| usage.bytes_written)),
            host_reads: total(|usage| usage.reads).into(),
            host_writes: total(|usage| usage.writes).into(),
            media_errors: total(|usage| usage.errors).into(),
            error_log_entries: u128::from(self.error_count).into(),
            ..Smart::default()
        })
    }
}

fn ana(subsystem: &Subsystem, changes: u64, groups_only: bool) -> Vec<u8> {
    let groups = (subsystem.namespaces.len() as u16).into();
    let mut page =
        AnaHeader { change_count: changes.into(), groups, ..AnaHeader::default() }.as_bytes().to_vec();
    for &nsid in subsystem.namespaces.keys() {
        let state =
            if subsystem.inaccessible.contains(&nsid) { AnaGroup::INACCESSIBLE } else { AnaGroup::OPTIMIZED };
        let namespaces = u32::from(!groups_only).into();
        page.extend(AnaGroup { id: nsid.into(), namespaces, state, ..AnaGroup::default() }.as_bytes());
        if !groups_only {
            page.extend(nsid.to_le_bytes());
        }
    }
    page.resize(ANA_BYTES_MAX, 0);
    page
}

fn effects() -> Effects {
    use admin::{ABORT, ASYNC_EVENT_REQUEST, GET_FEATURES, GET_LOG_PAGE, IDENTIFY, KEEP_ALIVE, SET_FEATURES};
    let mut effects = Effects::default();
    for opcode in [GET_LOG_PAGE, IDENTIFY, ABORT, SET_FEATURES, GET_FEATURES, ASYNC_EVENT_REQUEST, KEEP_ALIVE]
    {
        effects.admin[usize::from(opcode)].set(Effects::SUPPORTED);
    }
    for opcode in [nvm::FLUSH, nvm::READ, nvm::COMPARE, nvm::VERIFY] {
        effects.io[usize::from(opcode)].set(Effects::SUPPORTED);
    }
    for opcode in [nvm::WRITE, nvm::WRITE_ZEROES, nvm::DATASET_MANAGEMENT, nvm::COPY] {
        effects.io[usize::from(opcode)].set(Effects::SUPPORTED | Effects::CHANGES_BLOCKS);
    }
    for opcode in [
        nvm::RESERVATION_REGISTER,
        nvm::RESERVATION_REPORT,
        nvm::RESERVATION_ACQUIRE,
        nvm::RESERVATION_RELEASE,
    ] {
        effects.io[usize::from(opcode)].set(Effects::SUPPORTED);
    }
    effects
}
