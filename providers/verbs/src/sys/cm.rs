//! The RDMA connection manager. Its ids own no queue pair here, so they can move between transports.

use std::ffi::c_int;
use std::net::{Ipv6Addr, SocketAddr, SocketAddrV6};
use std::os::fd::{AsFd, BorrowedFd};
use std::ptr::NonNull;
use std::sync::Arc;
use std::time::Duration;
use std::{io, ptr, slice};

use ferrofab_os::internal::CloseOnFork;
use ferrofab_verbs_sys::{self as ffi, Library};
use socket2::SockAddr;

use super::datagram_pair::Answer;
use super::queue_pair::{RNR_FOR_EVER, Stage, Transition};
use super::{Handle, check, library, set_nonblocking};

/// Where the events of some ids arrive. Their ports and connections last until its descriptor closes.
pub(crate) struct Channel(CloseOnFork<Handle<ffi::rdma_event_channel>>);

/// Tells an id from all others that are alive.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Key(usize);

pub(crate) struct Event {
    /// The id that it concerns. For a connection request, the listener.
    pub(crate) key: Key,
    pub(crate) kind: ffi::rdma_cm_event_type::Type,
    /// A negated `errno`, or the reason for a rejection.
    pub(crate) status: i32,
    /// The peer's private data, padded with zeros.
    pub(crate) data: Vec<u8>,
    /// The reads and atomics that the peer allows to be outstanding, in either direction.
    pub(crate) reads: u8,
    /// For a connection request, its new id.
    pub(crate) request: Option<Id>,
    /// The answer to an id that asked for a datagram queue pair.
    pub(crate) answer: Option<Answer>,
}

impl Channel {
    /// The error is `EOPNOTSUPP` if librdmacm is not installed.
    pub(crate) fn new() -> io::Result<Arc<Self>> {
        unsafe fn destroy(library: &Library, channel: *mut ffi::rdma_event_channel) -> c_int {
            // SAFETY: the handle passes its own channel.
            unsafe { library.rdma_destroy_event_channel(channel) };
            0
        }
        // Of the functions that are used, these came last.
        if super::load()?.rdma_establish.is_err() || library().rdma_init_qp_attr.is_err() {
            return Err(io::Error::from_raw_os_error(libc::EOPNOTSUPP));
        }
        // SAFETY: a channel is made from nothing.
        let channel =
            Self(CloseOnFork::new(unsafe { Handle::new(library().rdma_create_event_channel(), destroy)? }));
        set_nonblocking(channel.as_fd())?;
        Ok(Arc::new(channel))
    }

    /// The next event. It is acknowledged already, so destroying or moving its id never waits.
    pub(crate) fn next_event(self: &Arc<Self>) -> Option<Event> {
        let mut raw = ptr::null_mut();
        // SAFETY: the event and its private data live until it is acknowledged. The union is plain data,
        // and both of its forms start with the private data. The id of a request is new, and made on this channel.
        unsafe {
            check(library().rdma_get_cm_event(self.0.ptr(), &mut raw)).ok()?;
            let ffi::rdma_cm_event { id, listen_id, event: kind, status, .. } = *raw;
            let peer = (*raw).param.conn;
            let data = match peer.private_data.cast::<u8>() {
                data if data.is_null() => Vec::new(),
                data => slice::from_raw_parts(data, peer.private_data_len.into()).to_vec(),
            };
            let is_answer = kind == ffi::rdma_cm_event_type::RDMA_CM_EVENT_ESTABLISHED
                && (*id).qp_type == ffi::ibv_qp_type::IBV_QPT_UD;
            let answer = is_answer
                .then(|| Answer((*raw).param.ud.ah_attr, (*raw).param.ud.qp_num, (*raw).param.ud.qkey));
            library().rdma_ack_cm_event(raw);
            let is_request = kind == ffi::rdma_cm_event_type::RDMA_CM_EVENT_CONNECT_REQUEST;
            let request = is_request.then(|| Id::adopt(id, self).ok()).flatten();
            let key = Key(if is_request { listen_id } else { id }.addr());
            let reads = peer.initiator_depth.min(peer.responder_resources);
            Some(Event { key, kind, status, data, reads, request, answer })
        }
    }
}

impl AsFd for Channel {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

impl AsFd for Handle<ffi::rdma_event_channel> {
    fn as_fd(&self) -> BorrowedFd<'_> {
        // SAFETY: the channel owns the descriptor.
        unsafe { BorrowedFd::borrow_raw((*self.ptr()).fd) }
    }
}

/// What one side tells the other when it connects or accepts.
pub(crate) struct Terms<'a> {
    pub(crate) queue_pair: u32,
    pub(crate) reads: u8,
    pub(crate) retry_count: u8,
    pub(crate) shares_receives: bool,
    pub(crate) data: &'a [u8],
}

impl Terms<'_> {
    fn raw(&self) -> io::Result<ffi::rdma_conn_param> {
        Ok(ffi::rdma_conn_param {
            private_data: self.data.as_ptr().cast(),
            private_data_len: self.data.len().try_into().map_err(|_| io::ErrorKind::InvalidInput)?,
            responder_resources: self.reads,
            initiator_depth: self.reads,
            flow_control: 0,
            retry_count: self.retry_count,
            rnr_retry_count: RNR_FOR_EVER,
            srq: self.shares_receives.into(),
            qp_num: self.queue_pair,
        })
    }
}

/// Where an id is bound.
pub(crate) struct Binding {
    pub(crate) device: String,
    pub(crate) port: u8,
    pub(crate) gid: [u8; 16],
}

/// A listener, or one end of a connection. Dropping it rejects or disconnects.
pub(crate) struct Id {
    handle: Handle<ffi::rdma_cm_id>,
    channel: Arc<Channel>,
}

impl Id {
    /// # Safety
    ///
    /// `raw` is a new id on `channel`.
    unsafe fn adopt(raw: *mut ffi::rdma_cm_id, channel: &Arc<Channel>) -> io::Result<Self> {
        // SAFETY: the id keeps its channel.
        let handle = unsafe { Handle::new(raw, Library::rdma_destroy_id)? };
        Ok(Self { handle, channel: Arc::clone(channel) })
    }

    pub(crate) fn new(channel: &Arc<Channel>, type_of_service: Option<u8>) -> io::Result<Self> {
        Self::in_space(channel, ffi::rdma_port_space::RDMA_PS_TCP, type_of_service)
    }

    /// Its `connect` only asks for the queue pair at an address, and its `accept` only answers that.
    pub(crate) fn for_datagrams(channel: &Arc<Channel>, type_of_service: Option<u8>) -> io::Result<Self> {
        Self::in_space(channel, ffi::rdma_port_space::RDMA_PS_UDP, type_of_service)
    }

    fn in_space(
        channel: &Arc<Channel>,
        space: ffi::rdma_port_space::Type,
        type_of_service: Option<u8>,
    ) -> io::Result<Self> {
        let mut raw = ptr::null_mut();
        // SAFETY: the first call makes an id on the channel, and the option is one byte.
        unsafe {
            check(library().rdma_create_id(channel.0.ptr(), &mut raw, ptr::null_mut(), space))?;
            let id = Self::adopt(raw, channel)?;
            if let Some(mut value) = type_of_service {
                check(library().rdma_set_option(
                    raw,
                    ffi::RDMA_OPTION_ID,
                    ffi::RDMA_OPTION_ID_TOS,
                    (&raw mut value).cast(),
                    1,
                ))?;
            }
            Ok(id)
        }
    }

    pub(crate) fn key(&self) -> Key {
        Key(self.handle.ptr().addr())
    }

    pub(crate) fn bind(&self, address: SocketAddr) -> io::Result<()> {
        let address = SockAddr::from(address);
        // SAFETY: the id is alive, and the address is only read.
        check(unsafe { library().rdma_bind_addr(self.handle.ptr(), address.as_ptr().cast_mut().cast()) })
    }

    /// The device that its address belongs to, if there is one.
    pub(crate) fn binding(&self) -> Option<Binding> {
        let id = self.handle.ptr();
        // SAFETY: the id is alive, and keeps its context and that context's device. Other threads' ids share the
        // context and its lock, so it is not borrowed.
        unsafe {
            let device = super::device::name_of((*NonNull::new((*id).verbs)?.as_ptr()).device)?;
            Some(Binding { device, port: (*id).port_num, gid: (*id).route.addr.addr.ibaddr.sgid.raw })
        }
    }

    pub(crate) fn local_address(&self) -> Option<SocketAddr> {
        // SAFETY: the id is alive, and the union is as large as any socket address.
        unsafe { socket_address((&raw const (*self.handle.ptr()).route.addr.__bindgen_anon_1).cast()) }
    }

    pub(crate) fn peer_address(&self) -> Option<SocketAddr> {
        // SAFETY: as above.
        unsafe { socket_address((&raw const (*self.handle.ptr()).route.addr.__bindgen_anon_2).cast()) }
    }

    pub(crate) fn listen(&self, backlog: u16) -> io::Result<()> {
        // SAFETY: the id is alive.
        check(unsafe { library().rdma_listen(self.handle.ptr(), backlog.into()) })
    }

    pub(crate) fn resolve_address(
        &self,
        from: SocketAddr,
        to: SocketAddr,
        within: Duration,
    ) -> io::Result<()> {
        let addresses = [from, to].map(SockAddr::from);
        let [from, to] = addresses.each_ref().map(|each| each.as_ptr().cast_mut().cast());
        // SAFETY: the id is alive, and the addresses are only read.
        check(unsafe { library().rdma_resolve_addr(self.handle.ptr(), from, to, milliseconds(within)) })
    }

    pub(crate) fn resolve_route(&self, within: Duration) -> io::Result<()> {
        // SAFETY: the id is alive.
        check(unsafe { library().rdma_resolve_route(self.handle.ptr(), milliseconds(within)) })
    }

    /// What takes a queue pair to `stage` on this connection's path.
    pub(crate) fn transition(&self, stage: Stage) -> io::Result<Transition> {
        let (Transition(mut attributes, _), mut mask) = (Transition::to(stage as _), 0);
        // SAFETY: the id is alive, and the call fills the other two.
        check(unsafe { library().rdma_init_qp_attr(self.handle.ptr(), &mut attributes, &mut mask) })?;
        Ok(Transition(attributes, mask as u32))
    }

    pub(crate) fn connect(&self, terms: &Terms<'_>) -> io::Result<()> {
        // SAFETY: the id is alive, and the private data is copied.
        check(unsafe { library().rdma_connect(self.handle.ptr(), &mut terms.raw()?) })
    }

    pub(crate) fn accept(&self, terms: &Terms<'_>) -> io::Result<()> {
        // SAFETY: the id is alive, and the private data is copied.
        check(unsafe { library().rdma_accept(self.handle.ptr(), &mut terms.raw()?) })
    }

    /// Tells the side that accepted that the dialler's queue pair is ready.
    pub(crate) fn establish(&self) -> io::Result<()> {
        // SAFETY: the id is alive.
        check(unsafe { library().rdma_establish(self.handle.ptr()) })
    }

    pub(crate) fn reject(&self, data: &[u8]) -> io::Result<()> {
        let len = data.len().try_into().map_err(|_| io::ErrorKind::InvalidInput)?;
        // SAFETY: the id is alive, and the private data is copied.
        check(unsafe { library().rdma_reject(self.handle.ptr(), data.as_ptr().cast(), len) })
    }

    /// Sends its events, also those that are waiting, to `channel`.
    pub(crate) fn migrate(&mut self, channel: &Arc<Channel>) -> io::Result<()> {
        if !Arc::ptr_eq(&self.channel, channel) {
            // SAFETY: both are alive, and the id keeps its new channel.
            check(unsafe { library().rdma_migrate_id(self.handle.ptr(), channel.0.ptr()) })?;
            self.channel = Arc::clone(channel);
        }
        Ok(())
    }
}

fn milliseconds(time: Duration) -> c_int {
    time.as_millis().clamp(1, 60_000) as c_int
}

/// # Safety
///
/// `raw` points to an initialised `sockaddr_storage`.
unsafe fn socket_address(raw: *const libc::sockaddr_storage) -> Option<SocketAddr> {
    // SAFETY: the family says which structure the storage holds.
    unsafe {
        match c_int::from((*raw).ss_family) {
            libc::AF_INET => {
                let v4 = raw.cast::<libc::sockaddr_in>().read();
                Some((v4.sin_addr.s_addr.to_ne_bytes(), u16::from_be(v4.sin_port)).into())
            }
            libc::AF_INET6 => {
                let v6 = raw.cast::<libc::sockaddr_in6>().read();
                let ip = Ipv6Addr::from(v6.sin6_addr.s6_addr);
                let scope = if ip.is_unicast_link_local() { v6.sin6_scope_id } else { 0 };
                Some(SocketAddrV6::new(ip, u16::from_be(v6.sin6_port), 0, scope).into())
            }
            _ => None,
        }
    }
}
