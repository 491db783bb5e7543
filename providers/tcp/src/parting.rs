//! Closing a socket so that the kernel still delivers what it holds.
//!
//! Linux answers unread bytes, and bytes that come after the close, with a reset, and throws away what it had to send.
//! A receiver returns credit as it reads, so one that is slow would draw that reset every time.

use std::mem::MaybeUninit;

use socket2::{SockFilter, Socket};

use crate::liveness;

/// A filter gives the length to cut a segment to, and TCP keeps its header whatever that is. So with this one, the kernel
/// still hears acknowledgements, and no more data. It lasts for as long as the kernel keeps the connection.
const HEADERS_ONLY: SockFilter = SockFilter::new((libc::BPF_RET | libc::BPF_K) as u16, 0, 0, 1);

/// The reads that drop what has arrived, at most. A peer may go on sending if the filter is refused.
const DRAINS: usize = 1024;

/// Each step only helps, so none that fails is an error.
pub(crate) fn prepare(socket: &Socket) {
    if liveness::unacknowledged(socket) > 0 {
        let _ = socket.attach_filter(&[HEADERS_ONLY]);
        liveness::be_patient(socket);
    }
    // With `MSG_TRUNC`, TCP copies nothing.
    let mut unread = [MaybeUninit::uninit(); 16 << 10];
    (0..DRAINS).find(|_| !matches!(socket.recv_with_flags(&mut unread, libc::MSG_TRUNC), Ok(1..)));
}
