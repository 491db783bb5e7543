//! The fabric, and opening libfabric's objects in it.

use std::ffi::{c_int, c_void};
use std::ptr::null_mut;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::time::Duration;

use ferrofab_core::{
    Address, Capabilities, Domain, DomainConfig, EndpointId, EndpointType, Error, ErrorKind, EventQueue,
    Fabric, Fault, Info, PassiveEndpoint, Result, TrustedFabric,
};
use ferrofab_ofi_sys::*;

use crate::description::Description;
use crate::object::{Errno, Object, unclaimed};
use crate::queues::Events;
use crate::{domain, listener};

/// How long a waiter sleeps when no descriptor would wake it.
pub(crate) const NAP: Duration = Duration::from_millis(1);

/// What a description does not tell.
#[derive(Clone, Copy, Default)]
pub(crate) struct Habits {
    pub(crate) has_descriptors: bool,
    pub(crate) max_private_data: usize,
}

impl Habits {
    pub(crate) fn probe(description: Description, endpoint_type: EndpointType) -> Result<Self> {
        let info = Info::new("", "", description.source()?, |_| unreachable!("nobody else sees this offer"));
        let mut network =
            Network::new(info, description.into(), Self { has_descriptors: true, ..Self::default() })?;
        let domain = network.open_domain()?;
        network.habits.has_descriptors =
            network.open_queue(&domain).is_ok_and(|it| it.descriptor().is_some());
        network.open_queue(&domain)?;
        if endpoint_type == EndpointType::Msg {
            let listener = network.open_listener(&network.description)?;
            let (size, mut len) = ((&raw mut network.habits.max_private_data).cast(), size_of::<usize>());
            // SAFETY: the option is one `size_t`. A provider without it takes no private data.
            let _ = unsafe {
                call!(listener.ptr() => ops.getopt(listener.fid(), FI_OPT_ENDPOINT, FI_OPT_CM_DATA_SIZE, size, &raw mut len))
            };
        }
        Ok(network.habits)
    }
}

/// What the handles of one fabric share.
pub(crate) struct Network {
    /// Its capabilities and limits are libfabric's own, and every post is checked against them.
    pub(crate) info: Info,
    pub(crate) description: Arc<Description>,
    pub(crate) habits: Habits,
    fabric: Arc<Object<fid_fabric>>,
    last_id: AtomicU32,
}

impl Network {
    fn new(info: Info, description: Arc<Description>, habits: Habits) -> Result<Self> {
        let fabric = description.open_fabric().map_err(|code| code.error("opening the fabric"))?.into();
        Ok(Self { info, description, habits, fabric, last_id: 0.into() })
    }

    pub(crate) fn open(
        info: Info,
        description: &Arc<Description>,
        habits: Habits,
    ) -> Result<Arc<dyn Fabric>> {
        check_family(&info.address, &description.source()?)?;
        Ok(Arc::new(FabricHandle(Self::new(info, Arc::clone(description), habits)?.into())))
    }

    pub(crate) fn new_id(&self) -> EndpointId {
        EndpointId::from_raw(self.last_id.fetch_add(1, Relaxed) % u32::MAX + 1)
    }

    pub(crate) fn has_mode(&self, mode: c_int) -> bool {
        self.description.mr_mode() & mode != 0
    }

    /// libfabric's answer to what was not negotiated is undefined, so it is never asked.
    pub(crate) fn require(&self, capability: Capabilities, lack: &'static &'static str) -> Result<(), Fault> {
        if self.info.capabilities.contains(capability) { Ok(()) } else { Err(unclaimed(lack)) }
    }

    pub(crate) fn require_type(&self, wanted: EndpointType) -> Result<()> {
        if self.info.endpoint_types.contains(&wanted) {
            return Ok(());
        }
        let message = format!("this offer of {} has no {wanted} endpoints", self.info.provider);
        Err(Error::new(ErrorKind::Unsupported, message).advise("name the endpoint type in the hints"))
    }

    /// As [`Info::check_reachable`]. libfabric also needs an address of its own family.
    pub(crate) fn check_reachable(&self, address: &Address) -> Result<()> {
        self.info.check_reachable(address)?;
        check_family(address, &self.info.address)
    }

    /// The description of an endpoint at `address`, or else at the fabric's, that may connect to `peer`.
    pub(crate) fn at(&self, address: Option<&Address>, peer: Option<&Address>) -> Result<Description> {
        let address = address.unwrap_or(&self.info.address);
        check_family(address, &self.info.address)?;
        self.description.between(address, peer)
    }

    /// The address that `get` stores, as `fi_getname` does.
    pub(crate) fn name(
        &self,
        get: impl FnOnce(*mut c_void, *mut usize) -> Result<usize, Errno>,
    ) -> Result<Address> {
        let (mut bytes, mut len) = ([0_u8; Address::MAX_BYTES], Address::MAX_BYTES);
        get(bytes.as_mut_ptr().cast(), &raw mut len).map_err(|code| code.error("giving an address"))?;
        self.description.address(&bytes[..len.min(bytes.len())])
    }

    fn wait_object(&self) -> fi_wait_obj {
        if self.habits.has_descriptors { FI_WAIT_FD } else { FI_WAIT_NONE }
    }

    /// `None` if a waiter may sleep on the descriptor of `queue` for ever, or else for how long it may.
    pub(crate) fn try_wait<T>(&self, queue: &Object<T>) -> Option<Duration> {
        if !self.habits.has_descriptors {
            return Some(NAP);
        }
        let (fabric, mut fid) = (self.fabric.ptr(), queue.fid());
        // SAFETY: both are open.
        match unsafe { call!(fabric => ops.trywait(fabric, &raw mut fid, 1)) } {
            Ok(_) => None,
            Err(crate::object::AGAIN) => Some(Duration::ZERO),
            Err(_) => Some(NAP),
        }
    }

    pub(crate) fn open_domain(&self) -> Result<Arc<Object<fid_domain>>> {
        let (fabric, info) = (self.fabric.ptr(), self.description.ptr());
        // SAFETY: the description is of this fabric.
        let opened = unsafe {
            Object::open(
                self.fabric.clone(),
                |out| call!(fabric => ops.domain(fabric, info, out, null_mut())),
            )
        };
        opened.map(Arc::new).map_err(|code| code.error("opening a domain"))
    }

    /// A completion queue with room for all that one endpoint can have posted.
    pub(crate) fn open_queue(&self, domain: &Arc<Object<fid_domain>>) -> Result<Object<fid_cq>> {
        let size = self.description.transmit_depth().saturating_add(self.description.receive_depth());
        let (format, wait_obj) = (
            if self.description.has_tags() { FI_CQ_FORMAT_TAGGED } else { FI_CQ_FORMAT_DATA },
            self.wait_object(),
        );
        let mut attr = fi_cq_attr { size, format, wait_obj, ..Default::default() };
        // SAFETY: the domain is open, and the attributes are whole.
        let opened = unsafe {
            let open = |out| call!(domain.ptr() => ops.cq_open(domain.ptr(), &raw mut attr, out, null_mut()));
            Object::open(domain.clone(), open)
        };
        opened.map_err(|code| code.error("opening a completion queue"))
    }

    pub(crate) fn open_events(&self) -> Result<Object<fid_eq>> {
        let (fabric, mut attr) =
            (self.fabric.ptr(), fi_eq_attr { wait_obj: self.wait_object(), ..Default::default() });
        // SAFETY: the fabric is open, and the attributes are whole.
        let opened = unsafe {
            let open = |out| call!(fabric => ops.eq_open(fabric, &raw mut attr, out, null_mut()));
            Object::open(self.fabric.clone(), open)
        };
        opened.map_err(|code| code.error("opening an event queue"))
    }

    pub(crate) fn open_listener(&self, description: &Arc<Description>) -> Result<Object<fid_pep>> {
        let fabric = self.fabric.ptr();
        // SAFETY: the description is of this fabric. The listener keeps it, since some providers point into it.
        let opened = unsafe {
            let open = |out| call!(fabric => ops.passive_ep(fabric, description.ptr(), out, null_mut()));
            Object::open(Arc::new((self.fabric.clone(), description.clone())), open)
        };
        opened.map_err(|code| code.error("opening a listener"))
    }
}

fn check_family(address: &Address, own: &Address) -> Result<()> {
    let family = |address: &Address| address.socket().map(|socket| socket.is_ipv4());
    let refusal =
        || Error::new(ErrorKind::InvalidArgument, format!("{address} is not of the family of {own}"));
    (family(address) == family(own)).then_some(()).ok_or_else(refusal)
}

struct FabricHandle(Arc<Network>);

// SAFETY: a post's memory is held until libfabric completes it, or its endpoint has closed.
unsafe impl TrustedFabric for FabricHandle {}

impl Fabric for FabricHandle {
    fn trusted(&self) -> Option<&dyn TrustedFabric> {
        Some(self)
    }

    fn info(&self) -> &Info {
        &self.0.info
    }

    fn domain_with(&self, config: &DomainConfig) -> Result<Arc<dyn Domain>> {
        domain::open(&self.0, config)
    }

    fn event_queue(&self) -> Result<Arc<dyn EventQueue>> {
        Events::open(&self.0)
    }

    fn listen(
        &self,
        address: Option<&Address>,
        events: &Arc<dyn EventQueue>,
    ) -> Result<Arc<dyn PassiveEndpoint>> {
        listener::open(&self.0, address, Events::of(&self.0, events)?)
    }
}
