//! An open device port, its asynchronous events, and the memory registered with it.
#![allow(unsafe_code)]

use std::ffi::CStr;
use std::io;
use std::net::IpAddr;
use std::os::fd::BorrowedFd;
use std::sync::Arc;

use rocewell_engine::Span;
use rocewell_verbs_sys::*;
use rocewell_wire::blob::gid_of;

use super::cm::Id;
use super::ffi::{self, Owned, cannot, cannot_pin, check};
use super::queue_pair::report_failure;
use crate::tuning::ProviderKind;
use crate::{Access, FabricError, Options, QueuePairError, ReadDepths, Region, Result, Tuning, sysfs};

/// An attribute of a call to the kernel has at most 65,535 bytes.
const GID_ENTRIES_MAX: usize = u16::MAX as usize / size_of::<ibv_gid_entry>();
const BROADCOM: u32 = 0x14e4;

pub struct Device {
    pub rdma: &'static Rdma,
    context: Owned<ibv_context>,
    pub name: String,
    pub port: u8,
    pub address: IpAddr,
    pub gid_index: u8,
    pub limits: ibv_device_attr,
    pub tuning: Tuning,
    mtu_max: u32,
}

/// An asynchronous event, reduced to what it means for the whole fabric.
pub enum DeviceEvent {
    Broken(&'static str),
    LinkDown,
    LinkUp,
    AddressesChanged,
    Other,
}

impl Device {
    /// Opens the device that `bound_id` is bound to. The context is not librdmacm's, which the whole
    /// process shares, so this fabric gets every asynchronous event of its own and no other's.
    pub fn open(bound_id: &Id, options: &Options) -> Result<Self> {
        options.tuning.check(ProviderKind::Verbs)?;
        let rdma = ffi::library()?;
        let (device, port) = bound_id.port().ok_or(FabricError::Invalid("the address has no device"))?;
        // SAFETY: `bound_id` keeps the device alive, and its name is terminated.
        let (context, name) = unsafe {
            let name = CStr::from_ptr(rdma.ibv_get_device_name(device)).to_string_lossy().into_owned();
            (Owned::new(rdma.ibv_open_device(device), rdma.ibv_close_device), name)
        };
        let context = context.map_err(cannot("open the RDMA device"))?;
        let mut limits = ibv_device_attr::default();
        // SAFETY: the context is open.
        check(unsafe { rdma.ibv_query_device(context.raw(), &mut limits) })
            .map_err(cannot("query the RDMA device"))?;
        let Tuning { read_depth, completion_queue_depth, .. } = options.tuning;
        for (setting, wanted, most) in [
            ("read_depth", read_depth.map(u32::from), limits.max_qp_init_rd_atom as u32),
            ("completion_queue_depth", completion_queue_depth, limits.max_cqe as u32),
        ] {
            if wanted > Some(most) {
                return Err(FabricError::BeyondDevice { setting, device: name, most });
            }
        }
        let mut device = Self {
            rdma,
            context,
            name,
            port,
            address: options.address.to_canonical(),
            gid_index: 0,
            limits,
            tuning: options.tuning,
            mtu_max: options.mtu_max.unwrap_or(u32::MAX),
        };
        device.gid_index = device.gid_indices()?.first().copied().ok_or_else(|| {
            FabricError::Unavailable(format!("{} has no RoCEv2 GID for {}", device.name, device.address))
        })?;
        ffi::set_nonblocking(device.descriptor())?;
        Ok(device)
    }

    pub fn raw(&self) -> *mut ibv_context {
        self.context.raw()
    }

    /// Readable when [`Self::next_event`] has something.
    pub fn descriptor(&self) -> BorrowedFd<'_> {
        // SAFETY: the context owns the descriptor.
        unsafe { BorrowedFd::borrow_raw((*self.raw()).async_fd) }
    }

    pub fn describe(&self) -> String {
        let mtu = self.mtu().map_or_else(|_| "unknown".to_owned(), |mtu| mtu.to_string());
        format!("{} port {}, GID {}, MTU {mtu}", self.name, self.port, self.gid_index)
    }

    pub fn reads_max(&self) -> ReadDepths {
        // To librdmacm, 255 means "the device's maximum".
        let depth = |limit: i32| limit.clamp(0, 128) as u8;
        ReadDepths {
            initiator: self.tuning.read_depth.unwrap_or(depth(self.limits.max_qp_init_rd_atom)),
            responder: depth(self.limits.max_qp_rd_atom),
        }
    }

    /// Whether its driver is known to drop flushed shared receives. Its queue is then known to be a ring, too, whose
    /// entries are taken in the order of their posting.
    pub fn drops_shared_receives(&self) -> bool {
        self.limits.vendor_id == BROADCOM
    }

    /// The largest path MTU that the link and the options allow now, in bytes.
    pub fn mtu(&self) -> Result<u32> {
        let link = 128 << self.port_attributes()?.active_mtu.clamp(IBV_MTU_256, IBV_MTU_4096);
        Ok(1 << self.mtu_max.clamp(256, link).ilog2())
    }

    pub fn port_attributes(&self) -> Result<ibv_port_attr> {
        let mut attributes = ibv_port_attr::default();
        // SAFETY: the context is open, and the call fills in a prefix of the attributes.
        check(unsafe { self.rdma.ibv_query_port(self.raw(), self.port, (&raw mut attributes).cast()) })
            .map_err(cannot("query the RDMA port"))?;
        Ok(attributes)
    }

    /// Where the port's table has the address as a RoCEv2 GID.
    pub fn gid_indices(&self) -> Result<Vec<u8>> {
        let ports = usize::from(self.limits.phys_port_cnt);
        let places = self.port_attributes()?.gid_tbl_len as usize * ports;
        // The call lists only the entries that are in use, and fails if they do not fit.
        let mut table = vec![ibv_gid_entry::default(); places.min(GID_ENTRIES_MAX)];
        let entry_size = size_of::<ibv_gid_entry>();
        // SAFETY: the table has room for as many entries as the call is told.
        let count = unsafe {
            self.rdma._ibv_query_gid_table(self.raw(), table.as_mut_ptr(), table.len(), 0, entry_size)
        };
        if count == -libc::EINVAL as isize && places > table.len() {
            return Ok(sysfs::gid_indices(sysfs::class(), &self.name, self.port, self.address));
        } else if count < 0 {
            return Err(cannot("read the GID table")(io::Error::from_raw_os_error(-count as i32)));
        }
        let wanted = gid_of(self.address);
        let indices = table[..count as usize]
            .iter()
            .filter(|entry| entry.port_num == u32::from(self.port) && entry.gid_type == IBV_GID_TYPE_ROCE_V2)
            // SAFETY: both members of the union are plain bytes.
            .filter(|entry| unsafe { entry.gid.raw } == wanted)
            .filter_map(|entry| u8::try_from(entry.gid_index).ok());
        Ok(indices.collect())
    }

    /// A queue pair's failure is passed on to its worker here, and comes back as `Other`.
    pub fn next_event(&self) -> io::Result<DeviceEvent> {
        let mut event = ibv_async_event::default();
        // SAFETY: the context is open.
        check(unsafe { self.rdma.ibv_get_async_event(self.raw(), &mut event) })?;
        let failure = match event.event_type {
            IBV_EVENT_QP_ACCESS_ERR => Some(QueuePairError::AccessViolation),
            IBV_EVENT_QP_REQ_ERR => Some(QueuePairError::Protocol),
            // On Soft-RoCE the last-WQE event is the only sign that an idle queue pair has stopped.
            IBV_EVENT_QP_FATAL | IBV_EVENT_QP_LAST_WQE_REACHED => Some(QueuePairError::Flushed),
            _ => None,
        };
        if let Some(failure) = failure {
            // SAFETY: these events name a queue pair of this context, and destroying it waits for the
            // acknowledgement below.
            unsafe { report_failure(event.element.qp, failure) };
        }
        // SAFETY: any bytes make an integer. It means something in a port's events only.
        let our_port = unsafe { event.element.port_num } == i32::from(self.port);
        let meaning = match event.event_type {
            IBV_EVENT_DEVICE_FATAL => DeviceEvent::Broken("it failed or was removed"),
            IBV_EVENT_CQ_ERR => DeviceEvent::Broken("a completion queue failed"),
            IBV_EVENT_SRQ_ERR => DeviceEvent::Broken("a shared receive queue failed"),
            IBV_EVENT_PORT_ERR if our_port => DeviceEvent::LinkDown,
            IBV_EVENT_PORT_ACTIVE if our_port => DeviceEvent::LinkUp,
            IBV_EVENT_GID_CHANGE => DeviceEvent::AddressesChanged,
            _ => DeviceEvent::Other,
        };
        // SAFETY: the event came from `ibv_get_async_event`, and is acknowledged once.
        unsafe { self.rdma.ibv_ack_async_event(&mut event) };
        Ok(meaning)
    }
}

#[derive(Clone)]
pub struct VerbsDomain(Arc<(Owned<ibv_pd>, Arc<Device>)>);

impl VerbsDomain {
    pub(super) fn new(device: &Arc<Device>) -> Result<Self> {
        let rdma = device.rdma;
        // SAFETY: the context is open, and the domain keeps it so.
        let domain = unsafe { Owned::new(rdma.ibv_alloc_pd(device.raw()), rdma.ibv_dealloc_pd) };
        Ok(Self(Arc::new((domain.map_err(cannot("allocate a protection domain"))?, device.clone()))))
    }

    pub(super) fn raw(&self) -> *mut ibv_pd {
        self.0.0.raw()
    }

    pub(super) fn device(&self) -> &Arc<Device> {
        &self.0.1
    }

    pub(super) fn register(&self, memory: Span, access: Access) -> Result<VerbsRegion> {
        let mut region = VerbsRegion { local_key: 0, remote_key: 0, _region: None, _domain: self.clone() };
        // Devices refuse an empty region, and check no key in an empty transfer.
        if memory.is_empty() {
            return Ok(region);
        }
        let flags = IBV_ACCESS_LOCAL_WRITE
            | if access.remote_read { IBV_ACCESS_REMOTE_READ } else { 0 }
            | if access.remote_write { IBV_ACCESS_REMOTE_WRITE } else { 0 };
        let Device { rdma, tuning, .. } = &**self.device();
        // SAFETY: a span stays mapped and holds no Rust object, so a device may write to it at any time.
        let register = |flags| unsafe {
            let (start, length) = (memory.as_ptr().cast(), memory.len());
            Owned::new(
                rdma.ibv_reg_mr_iova2(self.raw(), start, length, memory.address(), flags),
                rdma.ibv_dereg_mr,
            )
        };
        let is_relaxed = tuning.relaxed_ordering.unwrap_or(!access.remote_write);
        // The library leaves the flag out for a kernel that does not know it. A driver may still refuse it.
        let is_refused =
            |error: &io::Error| matches!(error.raw_os_error(), Some(libc::EINVAL | libc::EOPNOTSUPP));
        let owned = match is_relaxed.then(|| register(flags | IBV_ACCESS_RELAXED_ORDERING)) {
            Some(outcome) if !outcome.as_ref().is_err_and(is_refused) => outcome,
            _ => register(flags),
        };
        // Pages that cannot be written can still be read by a peer.
        let owned = owned.or_else(|error| match error.raw_os_error() {
            Some(libc::EFAULT) if access == Access::REMOTE_READ => register(IBV_ACCESS_REMOTE_READ),
            _ => Err(error),
        });
        let owned = owned.map_err(cannot_pin("register memory", memory.len()))?;
        // SAFETY: the region exists.
        (region.local_key, region.remote_key) = unsafe { ((*owned.raw()).lkey, (*owned.raw()).rkey) };
        region._region = Some(owned);
        Ok(region)
    }
}

pub struct VerbsRegion {
    local_key: u32,
    remote_key: u32,
    _region: Option<Owned<ibv_mr>>,
    _domain: VerbsDomain,
}

impl Region for VerbsRegion {
    #[inline]
    fn local_key(&self) -> u32 {
        self.local_key
    }

    #[inline]
    fn remote_key(&self) -> u32 {
        self.remote_key
    }
}
