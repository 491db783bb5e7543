//! Telling a dead host from a peer that is only not polling. The peer's kernel answers for it either way.
//!
//! Keepalive covers an idle connection. With data outstanding, `TCP_USER_TIMEOUT` would be the obvious tool,
//! but it also ends a connection whose window stays shut, as a busy peer's does. So the transport reads
//! `TCP_INFO`, and gives up only when segments or window probes go unanswered.

use std::io;
use std::os::fd::AsRawFd;
use std::time::Duration;

use ferrofab_core::{ErrorKind, Fault};
use socket2::{Socket, TcpKeepalive};

pub(crate) const SILENT: Fault =
    Fault::new(ErrorKind::TimedOut, &"the peer's host stopped answering within peer_timeout");

/// Caps the retransmission and window probe interval, in milliseconds, from Linux 6.15.
const TCP_RTO_MAX_MS: libc::c_int = 44;
const LONGEST_RTO_MS: u64 = 120_000;

/// Sets the kernel's own probes to give up by `timeout`, as far as its whole seconds allow.
pub(crate) fn keep_alive(socket: &Socket, timeout: Duration) -> io::Result<()> {
    let seconds = timeout.as_secs().clamp(2, 32_767);
    let interval = (seconds / 6).max(1);
    let probes = (seconds / interval / 2).max(1);
    // The kernel's timers may run an eighth late.
    let idle = (seconds - seconds / 8 - probes * interval).max(1);
    let [idle, every] = [idle, interval].map(Duration::from_secs);
    socket.set_tcp_keepalive(
        &TcpKeepalive::new().with_time(idle).with_interval(every).with_retries(probes as u32),
    )?;
    // Window probes back off to two minutes apart. An older kernel refuses this, and notices that much later.
    let _ = set_option(
        socket,
        libc::IPPROTO_TCP,
        TCP_RTO_MAX_MS,
        (interval * 1000).min(LONGEST_RTO_MS) as libc::c_int,
    );
    Ok(())
}

/// Lifts the cap again. The kernel gives up on a closed socket once its window probes have backed off to that.
pub(crate) fn be_patient(socket: &Socket) {
    let _ = set_option(socket, libc::IPPROTO_TCP, TCP_RTO_MAX_MS, LONGEST_RTO_MS as libc::c_int);
}

/// Sets an option that `socket2` has no method for.
pub(crate) fn set_option(
    socket: &Socket,
    level: libc::c_int,
    name: libc::c_int,
    value: libc::c_int,
) -> io::Result<()> {
    let len = size_of_val(&value) as libc::socklen_t;
    // SAFETY: the pointer and the length describe `value`.
    let failed =
        unsafe { libc::setsockopt(socket.as_raw_fd(), level, name, (&raw const value).cast(), len) } != 0;
    if failed { Err(io::Error::last_os_error()) } else { Ok(()) }
}

/// The bytes in the kernel that the peer has not acknowledged.
pub(crate) fn unacknowledged(socket: &Socket) -> usize {
    let mut bytes: libc::c_int = 0;
    // SAFETY: this request writes one `int`. If it fails, the count stays zero.
    unsafe { libc::ioctl(socket.as_raw_fd(), libc::TIOCOUTQ, &raw mut bytes) };
    bytes.try_into().unwrap_or(0)
}

/// For how long the peer's kernel has left retransmissions or window probes unanswered.
pub(crate) fn silence(socket: &Socket) -> Duration {
    // SAFETY: the struct is plain integers, for which zero is a value.
    let mut info: libc::tcp_info = unsafe { std::mem::zeroed() };
    let mut len = size_of_val(&info) as libc::socklen_t;
    // SAFETY: the kernel writes at most `len` bytes. If it fails, the struct stays zero.
    unsafe {
        libc::getsockopt(
            socket.as_raw_fd(),
            libc::IPPROTO_TCP,
            libc::TCP_INFO,
            (&raw mut info).cast(),
            &raw mut len,
        )
    };
    // One probe may simply be on its way.
    let unanswered = info.tcpi_retransmits > 0 || info.tcpi_probes > 1;
    Duration::from_millis(if unanswered {
        info.tcpi_last_ack_recv.min(info.tcpi_last_data_recv).into()
    } else {
        0
    })
}
