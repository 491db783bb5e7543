//! Devices, their ports and their events.

use std::ffi::CStr;
use std::io;
use std::mem::MaybeUninit;
use std::os::fd::BorrowedFd;

use rdma_mummy_sys as ffi;

use super::{Handle, blank, check, set_nonblocking};

/// The name of `device`, unless it is an iWARP one, whose queue pairs connect in another way.
///
/// # Safety
///
/// `device` is alive.
pub(super) unsafe fn name_of(device: *mut ffi::ibv_device) -> Option<String> {
    // SAFETY: the caller vouches for the device, and its name ends with a zero.
    unsafe {
        ((*device).transport_type == ffi::ibv_transport_type::IBV_TRANSPORT_IB)
            .then(|| CStr::from_ptr((*device).name.as_ptr()).to_string_lossy().into_owned())
    }
}

/// libibverbs says `ENOSYS`, "no RDMA here", whatever keeps it from opening sysfs: also a lack of descriptors.
fn true_cause(reported: io::Error) -> io::Error {
    let no_descriptor = |error: &io::Error| matches!(error.raw_os_error(), Some(libc::EMFILE | libc::ENFILE));
    std::fs::File::open("/").err().filter(no_descriptor).unwrap_or(reported)
}

/// Shows `visit` the host's InfiniBand and RoCE devices, which are valid during the call.
fn with_devices<R>(visit: impl FnOnce(Vec<(String, *mut ffi::ibv_device)>) -> R) -> io::Result<R> {
    super::prepare_for_forks();
    let mut count = 0;
    // SAFETY: the list has `count` devices, which live until it is freed.
    unsafe {
        let list = ffi::ibv_get_device_list(&mut count);
        if list.is_null() {
            return Err(true_cause(io::Error::last_os_error()));
        }
        let devices = (0..count as usize).map(|at| *list.add(at));
        let result = visit(devices.filter_map(|device| Some((name_of(device)?, device))).collect());
        ffi::ibv_free_device_list(list);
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
    pub(crate) receive_depth: usize,
    /// The reads and atomics that a queue pair can have outstanding, in either direction.
    pub(crate) reads: u8,
    pub(crate) atomics: bool,
}

/// A port, as it is now.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Port {
    pub(crate) state: ffi::ibv_port_state::Type,
    pub(crate) max_message: usize,
    pub(crate) gids: u32,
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
    PortDown(u8),
    /// The queue pair with this number refused the peer's request, and has stopped.
    Refused(u32),
    /// The queue pair with this number has stopped for another reason.
    Stopped(u32),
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
            unsafe { Handle::new(ffi::ibv_open_device(device), ffi::ibv_close_device) }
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
            check(ffi::ibv_query_device(self.ptr(), &mut attributes))?;
            attributes
        };
        let count = |value| usize::try_from(value).unwrap_or(0);
        Ok(Limits {
            ports: attributes.phys_port_cnt,
            completions: count(attributes.max_cqe),
            send_depth: count(attributes.max_qp_wr),
            receive_depth: count(attributes.max_srq_wr),
            reads: attributes.max_qp_rd_atom.min(attributes.max_qp_init_rd_atom).clamp(0, 16) as u8,
            atomics: attributes.atomic_cap != ffi::ibv_atomic_cap::IBV_ATOMIC_NONE,
        })
    }

    pub(crate) fn port(&self, number: u8) -> io::Result<Port> {
        // SAFETY: the structure is plain data, which the call fills.
        let attributes = unsafe {
            let mut attributes: ffi::ibv_port_attr = blank();
            check(ffi::ibv_query_port(self.ptr(), number, &mut attributes))?;
            attributes
        };
        Ok(Port {
            state: attributes.state,
            max_message: attributes.max_msg_sz as usize,
            lid: attributes.lid,
            mtu: attributes.active_mtu as u8,
            gids: attributes.gid_tbl_len.try_into().unwrap_or(0),
        })
    }

    /// An entry of a port's GID table, unless it is empty.
    pub(crate) fn gid(&self, port: u8, index: u8) -> Option<[u8; 16]> {
        let mut gid = ffi::ibv_gid { raw: [0; 16] };
        // SAFETY: the call fills the union, all of whose forms are plain bytes.
        let raw = unsafe {
            check(ffi::ibv_query_gid(self.ptr(), port, index.into(), &mut gid)).ok()?;
            gid.raw
        };
        (raw != [0; 16]).then_some(raw)
    }

    /// Whether an entry is for RoCE v2, which IP routers forward. An old libibverbs does not say.
    pub(crate) fn is_roce_v2(&self, port: u8, index: u8) -> bool {
        // SAFETY: the structure is plain data, which the call fills.
        unsafe {
            let mut entry: ffi::ibv_gid_entry = blank();
            ffi::ibv_query_gid_ex(self.ptr(), port.into(), index.into(), &mut entry, 0) == 0
                && entry.gid_type == ffi::IBV_GID_TYPE_ROCE_V2
        }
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
        // SAFETY: the type is read as a number, since a newer kernel has types that the enum lacks. It says
        // which member of the union is set, and a queue pair outlives its unacknowledged events.
        unsafe {
            if let Err(error) = check(ffi::ibv_get_async_event(self.ptr(), event)) {
                return (error.raw_os_error() == Some(libc::EIO)).then_some(DeviceEvent::Fatal);
            }
            let kind = (&raw const (*event).event_type).cast::<u32>().read();
            let is = |any: &[ffi::ibv_event_type]| any.iter().any(|each| *each as u32 == kind);
            let found = if is(&[IBV_EVENT_DEVICE_FATAL, IBV_EVENT_CQ_ERR, IBV_EVENT_SRQ_ERR]) {
                DeviceEvent::Fatal
            } else if is(&[IBV_EVENT_PORT_ERR]) {
                DeviceEvent::PortDown((*event).element.port_num as u8)
            } else if is(&[IBV_EVENT_QP_ACCESS_ERR, IBV_EVENT_QP_REQ_ERR]) {
                DeviceEvent::Refused((*(*event).element.qp).qp_num)
            } else if is(&[IBV_EVENT_QP_FATAL, IBV_EVENT_QP_LAST_WQE_REACHED]) {
                DeviceEvent::Stopped((*(*event).element.qp).qp_num)
            } else {
                DeviceEvent::Other
            };
            ffi::ibv_ack_async_event(event);
            Some(found)
        }
    }
}
