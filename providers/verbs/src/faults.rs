//! What went wrong, in words, and what to check.

use std::io;

use ferrofab_core::{ErrorKind, Fault};
use ferrofab_verbs_sys::ibv_wc_status::{self, *};

pub(crate) const DEVICE_GONE: Fault = Fault::new(
    ErrorKind::Device,
    &"the RDMA device was removed or has failed; check `rdma link` and the kernel's log, then open the fabric again",
);
pub(crate) const PORT_DOWN: Fault =
    Fault::new(ErrorKind::Device, &"the RDMA port is down; check its cable, its switch port and `rdma link`");
pub(crate) const DISCONNECTED: Fault =
    Fault::new(ErrorKind::PeerLost, &"the peer closed the connection, or its process ended");
pub(crate) const REFUSED_REQUEST: Fault = Fault::new(
    ErrorKind::PeerLost,
    &"this device refused a request of the peer's, which breaks the link; check the peer's keys and ranges",
);
pub(crate) const STOPPED: Fault = Fault::new(
    ErrorKind::PeerLost,
    &"the device stopped the queue pair; check the peer's errors and the kernel's log",
);
pub(crate) const FORKED: Fault = Fault::new(
    ErrorKind::WrongState,
    &"a forked child cannot use its parent's verbs domain; open a new fabric",
);
pub(crate) const TOO_MANY_LINKS: Fault = Fault::new(
    ErrorKind::Exhausted,
    &"the device's completion queue has no room for another link; spread the peers over more domains",
);

/// Whether `error` is how the kernel says that locked memory has run out.
pub(crate) fn lacks_locked_memory(error: &io::Error) -> bool {
    matches!(error.raw_os_error(), Some(libc::ENOMEM | libc::EPERM))
}

/// A failure to make a domain's queues and buffers, or a queue pair.
pub(crate) fn allocation(error: io::Error) -> Fault {
    if lacks_locked_memory(&error) {
        let reason = &"no locked memory for RDMA queues and buffers (raise `ulimit -l`, or lower verbs_receive_buffers)";
        return Fault::os(reason, &error).with_kind(ErrorKind::Exhausted);
    }
    match error.raw_os_error() {
        Some(libc::ENODEV | libc::EIO) => DEVICE_GONE,
        _ => Fault::os(&"making RDMA queues", &error),
    }
}

/// A work request's status.
pub(crate) fn status(status: ibv_wc_status::Type) -> Fault {
    use ErrorKind::{AccessDenied, BadKey, Device, PeerLost, Protocol};
    let (kind, reason) = match status {
        IBV_WC_RETRY_EXC_ERR | IBV_WC_RESP_TIMEOUT_ERR => (
            PeerLost,
            &"transport retries exceeded: the peer's device does not answer; check its host, the network and both MTUs",
        ),
        IBV_WC_RNR_RETRY_EXC_ERR => {
            (PeerLost, &"receiver-not-ready retries exceeded: the peer has no receive buffer")
        }
        IBV_WC_WR_FLUSH_ERR => return STOPPED,
        IBV_WC_REM_ACCESS_ERR => (
            BadKey,
            &"remote access error: the peer's device refused the key, the right or the range; check that its window is open",
        ),
        IBV_WC_REM_INV_REQ_ERR => (
            AccessDenied,
            &"remote invalid request: the peer's device does not allow the operation; check its rights and its alignment",
        ),
        IBV_WC_REM_OP_ERR | IBV_WC_REM_ABORT_ERR => (
            PeerLost,
            &"remote operation error: the peer's device failed; check the kernel's log on its host",
        ),
        IBV_WC_LOC_LEN_ERR => (Protocol, &"local length error: a message was longer than its buffer"),
        IBV_WC_BAD_RESP_ERR => (Protocol, &"bad response: the peer's device answered out of turn"),
        IBV_WC_LOC_PROT_ERR | IBV_WC_LOC_ACCESS_ERR => (
            Device,
            &"local protection error: check that the registration covers the memory, and is writable for a read",
        ),
        IBV_WC_LOC_QP_OP_ERR => {
            (Device, &"local queue pair error: the device could not send; check the interface and its routes")
        }
        _ => (Device, &"the device failed a work request; check the kernel's log"),
    };
    Fault::new(kind, reason)
}
