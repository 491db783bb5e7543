//! Devices, their ports and their events.

use std::ffi::CStr;
use std::io;
use std::mem::MaybeUninit;
use std::os::fd::BorrowedFd;

use ferrofab_verbs_sys::ibv_transport_type::{IBV_TRANSPORT_IB, IBV_TRANSPORT_IWARP};
use ferrofab_verbs_sys::{self as ffi, Library};

use super::{Handle, blank, check, lacks_descriptors, library, set_nonblocking};

/// The name of `device`, if it has reliable connected queue pairs.
///
/// # Safety
///
/// `device` is alive.
pub(super) unsafe fn name_of(device: *mut ffi::ibv_device) -> Option<String> {
    // SAFETY: the caller vouches for the device, and its name ends with a zero.
    unsafe {
        matches!((*device).transport_type, IBV_TRANSPORT_IB | IBV_TRANSPORT_IWARP)
            .then(|| CStr::from_ptr((*device).name.as_ptr()).to_string_lossy().into_owned())
    }
}

/// Shows `visit` the host's devices, which are valid during the call.
fn with_devices<R>(visit: impl FnOnce(Vec<(String, *mut ffi::ibv_device)>) -> R) -> io::Result<R> {
    super::load()?;
    super::prepare_for_forks();
    let mut count = 0;
    // SAFETY: the list has `count` devices, which live until it is freed.
    unsafe {
        let list = library().ibv_get_device_list(&mut count);
        if list.is_null() {
            // It says "no RDMA here" whatever keeps it from opening sysfs.
            let reported = io::Error::last_os_error();
            return Err(lacks_descriptors().unwrap_or(reported));
        }
        let devices = (0..count as usize).map(|at| *list.add(at));
        let result = visit(devices.filter_map(|device| Some((name_of(device)?, device))).collect());
        library().ibv_free_device_list(list);
        Ok(result)
    }
}

/// The names of the host's devices. The error is `EOPNOTSUPP` if libibverbs is not installed.
pub(crate) fn names() -> io::Result<Vec<String>> {
    with_devices(|devices| devices.into_iter().map(|(name, _)| name).collect())
}

/// What a device can do.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Limits {
    pub(crate) ports: u8,
    pub(crate) completions: usize,
    pub(crate) send_depth: usize,
    /// Of a shared receive queue. Zero if links cannot have one.
    pub(crate) receive_depth: usize,
    /// The reads and atomics that a queue pair can have outstanding, in either direction.
    pub(crate) reads: u8,
    pub(crate) atomics: bool,
    pub(crate) iwarp: bool,
    pub(crate) vendor: u32,
}

/// The vendor numbers of Soft-RoCE and of soft iWARP.
pub(crate) const SOFT_ROCE: u32 = 0xff_ffff;
pub(crate) const SOFT_IWARP: u32 = 0x62_6d74;

/// A port, as it is now.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Port {
    pub(crate) state: ffi::ibv_port_state::Type,
    pub(crate) max_message: usize,
    pub(crate) gids: u32,
    pub(crate) partitions: u16,
    /// Zero on Ethernet.
    pub(crate) lid: u16,
    /// The code of the active MTU: 1 for 256 bytes, up to 5 for 4096.
    pub(crate) mtu: u8,
}

impl Port {
    pub(crate) fn is_active(&self) -> bool {
        self.state == ffi::ibv_port_state::IBV_PORT_ACTIVE
    }
}

/// What a device reports outside its completion queues.
#[derive(Clone, Copy, Debug)]
pub(crate) enum DeviceEvent {
    /// The device, the completion queue or the shared receive queue is of no more use.
    Fatal,
    /// The queue pair with this number refused the peer's request, and has stopped.
    Refused(u32),
    /// The queue pair with this number has stopped for another reason.
    Stopped(u32),
    /// The queue pair with this number has stopped, and takes no further buffer from the shared receive queue.
    Drained(u32),
    Other,
}

/// An open device. Each transport opens its own, because a context's events go to whoever reads first.
pub(crate) struct Context(Handle<ffi::ibv_context>);

impl Context {
    pub(crate) fn open(name: &str) -> io::Result<Self> {
        let context = Self(with_devices(|devices| {
            let found = devices.into_iter().find(|(each, _)| each == name);
            let (_, device) = found.ok_or(io::Error::from_raw_os_error(libc::ENODEV))?;
            // SAFETY: the device is valid here, and an open context keeps it so.
            unsafe { Handle::new(library().ibv_open_device(device), Library::ibv_close_device) }
        })??);
        set_nonblocking(context.events())?;
        Ok(context)
    }

    pub(super) fn ptr(&self) -> *mut ffi::ibv_context {
        self.0.ptr()
    }

    pub(crate) fn limits(&self) -> io::Result<Limits> {
        // SAFETY: the structure is plain data, which the call fills.
        let attributes = unsafe {
            let mut attributes: ffi::ibv_device_attr = blank();
            check(library().ibv_query_device(self.ptr(), &mut attributes))?;
            attributes
        };
        let count = |value| usize::try_from(value).unwrap_or(0);
        // SAFETY: the context keeps its device.
        let iwarp = unsafe { (*(*self.ptr()).device).transport_type } == IBV_TRANSPORT_IWARP;
        Ok(Limits {
            ports: attributes.phys_port_cnt,
            completions: count(attributes.max_cqe),
            send_depth: count(attributes.max_qp_wr),
            // On iWARP a message that finds no buffer ends its link, so each link counts its own.
            receive_depth: if iwarp || attributes.max_srq <= 0 { 0 } else { count(attributes.max_srq_wr) },
            reads: attributes.max_qp_rd_atom.min(attributes.max_qp_init_rd_atom).clamp(0, 16) as u8,
            atomics: !iwarp && attributes.atomic_cap != ffi::ibv_atomic_cap::IBV_ATOMIC_NONE,
            iwarp,
            vendor: attributes.vendor_id,
        })
    }

    pub(crate) fn port(&self, number: u8) -> io::Result<Port> {
        // SAFETY: the structure is plain data, and the call fills its start.
        let attributes = unsafe {
            let mut attributes: ffi::ibv_port_attr = blank();
            check(library().ibv_query_port(self.ptr(), number, (&raw mut attributes).cast()))?;
            attributes
        };
        Ok(Port {
            state: attributes.state,
            max_message: attributes.max_msg_sz as usize,
            lid: attributes.lid,
            mtu: attributes.active_mtu as u8,
            gids: attributes.gid_tbl_len.try_into().unwrap_or(0),
            partitions: attributes.pkey_tbl_len,
        })
    }

    /// An entry of a port's GID table, unless it is empty.
    pub(crate) fn gid(&self, port: u8, index: u8) -> Option<[u8; 16]> {
        let mut gid = ffi::ibv_gid { raw: [0; 16] };
        // SAFETY: the call fills the union, all of whose forms are plain bytes.
        let raw = unsafe {
            check(library().ibv_query_gid(self.ptr(), port, index.into(), &mut gid)).ok()?;
            gid.raw
        };
        (raw != [0; 16]).then_some(raw)
    }

    /// Whether an entry is for RoCE v2, which IP routers forward. An old libibverbs does not say.
    pub(crate) fn is_roce_v2(&self, port: u8, index: u8) -> bool {
        // SAFETY: the structure is plain data, which the call fills.
        unsafe {
            let mut entry: ffi::ibv_gid_entry = blank();
            let size = size_of_val(&entry);
            let query = library()._ibv_query_gid_ex.as_ref();
            query.is_ok_and(|query| query(self.ptr(), port.into(), index.into(), &mut entry, 0, size) == 0)
                && entry.gid_type == ffi::ibv_gid_type::IBV_GID_TYPE_ROCE_V2
        }
    }

    /// An entry of a port's table of partition keys.
    pub(crate) fn partition_key(&self, port: u8, index: u16) -> Option<u16> {
        let mut key = 0;
        // SAFETY: the context is alive, and the call fills the key.
        check(unsafe { library().ibv_query_pkey(self.ptr(), port, index.into(), &mut key) }).ok()?;
        Some(u16::from_be(key))
    }

    /// Readable while there is an event.
    pub(crate) fn events(&self) -> BorrowedFd<'_> {
        // SAFETY: the context owns the descriptor.
        unsafe { BorrowedFd::borrow_raw((*self.ptr()).async_fd) }
    }

    pub(crate) fn next_event(&self) -> Option<DeviceEvent> {
        use ffi::ibv_event_type::*;
        let mut event = MaybeUninit::<ffi::ibv_async_event>::zeroed();
        let event = event.as_mut_ptr();
        // SAFETY: the type says which member of the union is set, and a queue pair outlives its unacknowledged events.
        unsafe {
            if let Err(error) = check(library().ibv_get_async_event(self.ptr(), event)) {
                return (error.raw_os_error() == Some(libc::EIO)).then_some(DeviceEvent::Fatal);
            }
            let pair = || (*(*event).element.qp).qp_num;
            let found = match (*event).event_type {
                IBV_EVENT_DEVICE_FATAL | IBV_EVENT_CQ_ERR | IBV_EVENT_SRQ_ERR => DeviceEvent::Fatal,
                IBV_EVENT_QP_ACCESS_ERR | IBV_EVENT_QP_REQ_ERR => DeviceEvent::Refused(pair()),
                IBV_EVENT_QP_FATAL => DeviceEvent::Stopped(pair()),
                IBV_EVENT_QP_LAST_WQE_REACHED => DeviceEvent::Drained(pair()),
                // The device's retries ride out a port that is down for a moment.
                _ => DeviceEvent::Other,
            };
            library().ibv_ack_async_event(event);
            Some(found)
        }
    }
}
