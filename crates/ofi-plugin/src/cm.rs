//! Names and connections: passive endpoints and `fi_ops_cm`.

use std::collections::BTreeSet;
use std::ffi::{c_int, c_void};
use std::net::SocketAddr;
use std::sync::{Arc, Mutex};

use ferrofab::{Address, PassiveEndpoint};
use ferrofab_ofi_sys::*;

use crate::abi::*;
use crate::endpoint::{self, Endpoint};
use crate::eq::Events;
use crate::errors::{BAD_STATE, Errno, INVALID, Outcome, UNSUPPORTED};
use crate::fabric::Fabric;
use crate::info::Description;
use crate::request::Request;
use crate::scalable::Scalable;

/// The handles of the passive endpoints that are open.
static PASSIVES: Mutex<BTreeSet<u64>> = Mutex::new(BTreeSet::new());

struct Setup {
    description: Description,
    events: Option<Arc<Events>>,
    listener: Option<Arc<dyn PassiveEndpoint>>,
}

#[repr(C)]
pub(crate) struct Passive {
    head: Head<fid_pep>,
    pub(crate) fabric: Arc<Fabric>,
    setup: Mutex<Setup>,
}

// SAFETY: it starts with its head.
unsafe impl Object for Passive {
    const CLASS: usize = FI_CLASS_PEP;

    fn bind(&self, other: Fid, _: u64) -> Outcome {
        let mut setup = locked(&self.setup);
        setup.listener.is_none().then_some(()).ok_or(BAD_STATE)?;
        setup.events = Some(other.share().ok_or(INVALID)?);
        Ok(())
    }

    /// The backlog is the most that the kernel allows, whatever is asked.
    unsafe fn control(&self, command: c_int, _: *mut c_void) -> Outcome {
        (command == FI_BACKLOG).then_some(()).ok_or(UNSUPPORTED)
    }
}

impl Passive {
    /// Whether a description's handle is an open passive endpoint's. It may as well be a spent request's.
    pub(crate) fn exists(handle: u64) -> bool {
        locked(&PASSIVES).contains(&handle)
    }

    fn listen(&self, setup: &mut Setup) -> Outcome<SocketAddr> {
        if setup.listener.is_none() {
            let events = setup.events.as_ref().ok_or(Errno(FI_ENOEQ))?;
            let address = setup.description.source.map(Address::from);
            setup.listener = Some(events.admit((&self.head, Some(setup.description.clone())), || {
                let listener = self.fabric.inner.listen(address.as_ref(), &events.inner)?;
                Ok((listener.id(), listener))
            })?);
        }
        setup.listener.as_ref().and_then(|listener| listener.address().socket()).ok_or(BAD_STATE)
    }

    /// Only listening finds a free port, so asking for one starts it.
    pub(crate) fn address(&self) -> Outcome<SocketAddr> {
        let mut setup = locked(&self.setup);
        match setup.description.source {
            Some(chosen) if setup.listener.is_none() && (chosen.port() != 0 || setup.events.is_none()) => {
                Ok(chosen)
            }
            _ => self.listen(&mut setup),
        }
    }
}

impl Drop for Passive {
    fn drop(&mut self) {
        let setup = locked(&self.setup);
        if let Some((events, listener)) = setup.events.as_ref().zip(setup.listener.as_ref()) {
            events.dismiss(listener.id());
        }
        let handle = number(self.head.fid().cast());
        locked(&PASSIVES).remove(&handle);
        Request::reject_all(handle);
    }
}

pub(crate) static OPS: fi_ops_cm = fi_ops_cm {
    size: size_of::<fi_ops_cm>(),
    setname: Some(setname),
    getname: Some(getname),
    getpeer: Some(getpeer),
    connect: Some(connect),
    listen: Some(listen),
    accept: Some(accept),
    reject: Some(reject),
    shutdown: Some(shutdown),
    join: Some(crate::collective::join),
};

/// # Safety
///
/// `data` is null or readable for `len` bytes.
unsafe fn private_data<'a>(fabric: &Fabric, data: *const c_void, len: usize) -> Outcome<&'a [u8]> {
    // fi_cm(3) has what is too long cut short.
    let len = len.min(fabric.inner.info().attributes.max_private_data);
    // SAFETY: the caller's promise.
    unsafe { array(data.cast(), len) }
}

entry! {
    pub(crate) fn open_passive(
        fabric: *mut fid_fabric, info: *mut fi_info, out: *mut *mut fid_pep, context: *mut c_void,
    ) -> c_int {
        let head = Head::new(fid_pep { fid: Passive::fid(context), ops: table(&endpoint::OPS), cm: table(&OPS) });
        let setup = Mutex::new(Setup { description: Description::read(info)?, events: None, listener: None });
        Passive { head, fabric: Fabric::share(fabric)?, setup }.give(out)?;
        locked(&PASSIVES).insert(number((*out).cast()));
        Ok(0)
    }

    fn setname(handle: *mut fid, address: *mut c_void, len: usize) -> c_int {
        let address = sockaddr::decode(array(address.cast(), len)?).ok_or(INVALID)?;
        if let Some(passive) = Fid::new(handle).get::<Passive>() {
            let mut setup = locked(&passive.setup);
            setup.listener.is_none().then_some(()).ok_or(BAD_STATE)?;
            setup.description.source = Some(address);
        } else {
            Endpoint::at(handle)?.set_address(address)?;
        }
        Ok(0)
    }

    fn getname(handle: *mut fid, out: *mut c_void, len: *mut usize) -> c_int {
        let address = match (Fid::new(handle).get::<Passive>(), Fid::new(handle).get::<Scalable>()) {
            (Some(passive), _) => passive.address()?,
            (_, Some(scalable)) => scalable.enable()?,
            _ => Endpoint::at(handle)?.address()?,
        };
        put_bytes(&sockaddr::encode(address), out, len).map(|()| 0)
    }

    fn getpeer(ep: *mut fid_ep, out: *mut c_void, len: *mut usize) -> c_int {
        let address = Endpoint::at(ep)?.live()?.inner.peer_address().or(Err(Errno(libc::ENOTCONN)))?;
        put_bytes(&sockaddr::encode(address.socket().ok_or(INVALID)?), out, len).map(|()| 0)
    }

    fn connect(ep: *mut fid_ep, address: *const c_void, data: *const c_void, len: usize) -> c_int {
        let endpoint = Endpoint::at(ep)?;
        let address = if address.is_null() { endpoint.destination } else { sockaddr::read(address).map(|found| found.0) };
        let data = private_data(&endpoint.domain.fabric, data, len)?;
        endpoint.enable()?.inner.connect(&address.ok_or(INVALID)?.into(), data)?;
        Ok(0)
    }

    fn listen(pep: *mut fid_pep) -> c_int {
        let passive = Passive::at(pep)?;
        passive.listen(&mut locked(&passive.setup)).map(|_| 0)
    }

    fn accept(ep: *mut fid_ep, data: *const c_void, len: usize) -> c_int {
        let endpoint = Endpoint::at(ep)?;
        let (data, live) = (private_data(&endpoint.domain.fabric, data, len)?, endpoint.enable()?);
        live.inner.accept(endpoint.take_request()?, data)?;
        Ok(0)
    }

    fn reject(pep: *mut fid_pep, handle: *mut fid, data: *const c_void, len: usize) -> c_int {
        let data = private_data(&Passive::at(pep)?.fabric, data, len)?;
        Request::take(number(handle.cast()))?.reject(data)?;
        Ok(0)
    }

    fn shutdown(ep: *mut fid_ep, _: u64) -> c_int {
        Endpoint::at(ep)?.live()?.inner.shutdown()?;
        Ok(0)
    }
}
