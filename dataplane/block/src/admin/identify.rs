//! The Identify command. Whatever is stated here, the target does.

use rocewell_core::limits::SWEEP;
use rocewell_engine::Span;
use rocewell_volume::Layout;
use rocewell_wire::claim;
use rocewell_wire::nvme::identify::{self, Controller as Id, Descriptor, LbaFormat, Namespace, cns};
use rocewell_wire::nvme::{Command, Completion, NSID_ALL, Status, text};

use super::controller::{Controller, ERROR_LOG_ENTRIES, VERSION};
use super::{Catalog, ListenerKind, NamespaceEntry, Outcome, Refusal, Subsystem};
use crate::limits::{EVENT_REQUESTS_MAX, NAMESPACES_MAX, QUEUE_ENTRIES_MAX, TRANSFER_MAX};
use crate::plan::{COPY_BYTES_MAX, COPY_RANGES_MAX};

const MODEL: &str = "Rocewell";
pub(super) const FIRMWARE: &str = env!("CARGO_PKG_VERSION");
const PAGE_BYTES: u32 = 4096;
const MDTS: u8 = (TRANSFER_MAX / PAGE_BYTES).ilog2() as u8;
/// Abort is answered at once, so any number would do.
const ABORTS_MAX: u8 = 4;
/// No group is ever in the change state, but this may not be zero.
const ANA_TRANSITION_SECONDS: u8 = 10;

impl Controller {
    pub(super) fn identify(&self, command: &Command, data: Span, catalog: &Catalog) -> Outcome {
        if data.len() != identify::LENGTH {
            return Err(Status::SGL_LENGTH_INVALID.into());
        }
        let (nsid, subsystem) = (command.nsid.get(), catalog.subsystem(self.nqn()));
        if command.identify_cns() == cns::CONTROLLER {
            data.write(0, &self.describe(subsystem));
            return Ok(Some(0));
        }
        let namespaces = &subsystem.ok_or(Status::INVALID_FIELD)?.namespaces;
        // A valid NSID that is not in use has an answer of zeros.
        let entry = (1..=NAMESPACES_MAX)
            .contains(&nsid)
            .then(|| namespaces.get(&nsid).filter(|_| !self.is_hidden(nsid)))
            .ok_or(Status::INVALID_NAMESPACE);
        let is_nvm = command.identify_csi() == 0;
        match command.identify_cns() {
            cns::NAMESPACE if subsystem.is_some_and(|it| it.not_ready.contains(&nsid)) => {
                return Err(Refusal::temporary(Status::NAMESPACE_NOT_READY));
            }
            cns::NAMESPACE => {
                entry?.into_iter().for_each(|entry| data.write(0, &describe_namespace(nsid, entry)))
            }
            cns::ACTIVE_NAMESPACES if nsid >= NSID_ALL - 1 => return Err(Status::INVALID_NAMESPACE.into()),
            cns::ACTIVE_NAMESPACES => {
                let above = namespaces.range(nsid + 1..).map(|(nsid, _)| *nsid);
                let above = above.filter(|nsid| !self.is_hidden(*nsid)).map(u32::to_le_bytes);
                let offsets = (0..identify::LENGTH).step_by(4);
                offsets.zip(above).for_each(|(offset, nsid)| data.write(offset, &nsid));
            }
            cns::NAMESPACE_DESCRIPTORS => {
                let entry = entry?.ok_or(Status::INVALID_NAMESPACE)?;
                let mut list = [0; 64];
                let nguid = (entry.nguid != [0; 16]).then_some(Descriptor::Nguid(entry.nguid));
                let descriptors =
                    [Some(Descriptor::Uuid(entry.uuid)), nguid, Some(Descriptor::CommandSet(0))];
                let descriptors = Vec::from_iter(descriptors.into_iter().flatten());
                Descriptor::write_list(&descriptors, &mut list);
                data.write(0, &list);
            }
            // So that these cost a rate limit no more than a Read does. A longer Write Zeroes is still served.
            cns::COMMAND_SET_CONTROLLER if is_nvm => {
                data.write(0, &identify::NvmController { vsl: MDTS, wzsl: MDTS, ..Default::default() })
            }
            cns::COMMAND_SET_NAMESPACE if is_nvm => drop(entry?),
            _ => return Err(Status::INVALID_FIELD.into()),
        }
        Ok(Some(0))
    }

    fn describe(&self, subsystem: Option<&Subsystem>) -> Id {
        let descriptors = match self.listener.kind {
            ListenerKind::Rdma => Id::SGLS_KEYED,
            ListenerKind::Tcp => Id::SGLS_TRANSPORT,
        };
        let common = Id {
            sn: text::space_padded(subsystem.map_or("discovery", |subsystem| &subsystem.serial)),
            mn: text::space_padded(
                subsystem.and_then(|subsystem| subsystem.model.as_deref()).unwrap_or(MODEL),
            ),
            fr: text::space_padded(FIRMWARE),
            mdts: MDTS,
            cntlid: self.id.into(),
            ver: VERSION.into(),
            oaes: self.supported_events().into(),
            cntrltype: Id::TYPE_DISCOVERY,
            aerl: EVENT_REQUESTS_MAX as u8 - 1,
            lpa: Id::LPA_EXTENDED_DATA,
            kas: (SWEEP.as_millis() as u16 / 100).into(),
            maxcmd: QUEUE_ENTRIES_MAX.into(),
            sgls: (Id::SGLS_SUPPORTED | Id::SGLS_OFFSET | descriptors).into(),
            subnqn: text::zero_padded(self.nqn()),
            ..Id::default()
        };
        if self.is_discovery() {
            return common;
        }
        let mut vendor = common.vendor;
        vendor[..claim::SIGNATURE.len()].copy_from_slice(claim::SIGNATURE);
        Id {
            cmic: Id::CMIC_MULTI_PORT | Id::CMIC_MULTI_CONTROLLER | Id::CMIC_ANA,
            // Always, since a host reads this once, and an RBD volume may join the subsystem later.
            anacap: Id::ANACAP_OPTIMIZED | Id::ANACAP_INACCESSIBLE | Id::ANACAP_GROUPS_FIXED,
            anatt: ANA_TRANSITION_SECONDS,
            anagrpmax: NAMESPACES_MAX.into(),
            nanagrpid: NAMESPACES_MAX.into(),
            mnan: NAMESPACES_MAX.into(),
            ctratt: Id::CTRATT_HOST_ID_128.into(),
            cntrltype: Id::TYPE_IO,
            acl: ABORTS_MAX - 1,
            frmw: Id::FRMW_ONE_READ_ONLY_SLOT,
            lpa: Id::LPA_SMART_PER_NAMESPACE | Id::LPA_EFFECTS | Id::LPA_EXTENDED_DATA,
            elpe: ERROR_LOG_ENTRIES as u8 - 1,
            sqes: Id::SQES_64,
            cqes: Id::CQES_16,
            nn: NAMESPACES_MAX.into(),
            oncs: (Id::ONCS_COMPARE
                | Id::ONCS_DATASET_MANAGEMENT
                | Id::ONCS_WRITE_ZEROES
                | Id::ONCS_VERIFY
                | Id::ONCS_COPY
                | Id::ONCS_RESERVATIONS
                | Id::ONCS_FEATURE_SELECT)
                .into(),
            ocfs: Id::OCFS_FORMAT_0.into(),
            fuses: Id::FUSES_COMPARE_AND_WRITE.into(),
            vwc: Id::VWC_NO_FLUSH_ALL | if self.has_cache { Id::VWC_PRESENT } else { 0 },
            ioccsz: ((Command::SIZE as u32 + self.listener.in_capsule) / 16).into(),
            iorcsz: (Completion::SIZE as u32 / 16).into(),
            msdbd: 1,
            vendor,
            ..common
        }
    }
}

fn describe_namespace(nsid: u32, entry: &NamespaceEntry) -> Namespace {
    let NamespaceEntry { blocks, block_shift, read_only, .. } = *entry;
    let zeroes = Namespace::DLFEAT_READS_ZEROS | Namespace::DLFEAT_WRITE_ZEROES_DEALLOCATES;
    let copy_blocks = COPY_BYTES_MAX >> block_shift;
    let mut namespace = Namespace {
        nsze: blocks.into(),
        ncap: blocks.into(),
        nuse: blocks.into(),
        nmic: Namespace::NMIC_SHARED,
        rescap: rocewell_wire::nvme::reservation::ALL_CAPABILITIES,
        dlfeat: if entry.deallocated_reads_zeroes { zeroes } else { 0 },
        nvmcap: (u128::from(blocks) << block_shift).into(),
        nsattr: if read_only { Namespace::NSATTR_WRITE_PROTECTED } else { 0 },
        mssrl: u16::try_from(copy_blocks).unwrap_or(u16::MAX).into(),
        mcl: copy_blocks.into(),
        msrc: (COPY_RANGES_MAX - 1) as u8,
        anagrpid: nsid.into(),
        nguid: entry.nguid,
        ..Namespace::default()
    };
    namespace.lbaf[0] = LbaFormat { lbads: block_shift, ..LbaFormat::default() };
    describe_layout(&mut namespace, &entry.layout, block_shift);
    namespace
}

fn describe_layout(namespace: &mut Namespace, layout: &Layout, block_shift: u8) {
    // Each field is one less than its blocks. A unit of one block says nothing.
    let field = |bytes: u32| (bytes >> block_shift > 1).then(|| ((bytes >> block_shift) as u16 - 1).into());
    if let Some(unit) = field(layout.write_unit) {
        namespace.nsfeat |= Namespace::NSFEAT_PREFERRED_UNITS;
        [namespace.npwg, namespace.npwa, namespace.npdg, namespace.npda, namespace.nows] = [unit; 5];
    }
    // Linux takes the lesser of the two for the physical block size.
    if let Some(unit) = field(layout.atomic_unit) {
        namespace.nsfeat |= Namespace::NSFEAT_ATOMIC_UNITS;
        [namespace.nawun, namespace.nawupf, namespace.nabsn, namespace.nabspf] = [unit; 4];
    }
    if let Some(allocation) = &layout.allocation {
        namespace.nsfeat |= Namespace::NSFEAT_THIN;
        namespace.nuse = allocation.bytes().div_ceil(1 << block_shift).min(namespace.ncap.get()).into();
    }
}
