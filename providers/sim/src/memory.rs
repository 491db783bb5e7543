//! The simulated device: registered memory, and one-sided operations on it.

use std::ptr;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

use ferrofab_core::{Access, ErrorKind, Fault};
use ferrofab_engine::{Action, OneSided, Posted};

use crate::connection::{EndId, Packet, RESET};
use crate::world::{DeviceId, World};

/// The one-sided operations that a link holds at once.
const DEPTH: usize = 4;
/// One in this many reads and writes of unregistered memory cannot be done by the device.
const EMULATED: u8 = 8;

/// Registered memory. It stays mapped for as long as the world has it.
pub(crate) struct Region {
    pub(crate) device: DeviceId,
    /// The exposed address of its first byte.
    pub(crate) start: u64,
    pub(crate) len: u64,
    pub(crate) access: Access,
}

/// A one-sided operation on its way. Closing its link takes it off the wire.
pub(crate) struct Request {
    action: Action,
    /// The exposed address of the local range.
    local: usize,
    len: usize,
    address: u64,
    key: u64,
    token: u32,
}

impl World {
    /// # Safety
    ///
    /// The local range stays valid until the end is told of the outcome, or is closed.
    pub(crate) unsafe fn post(&mut self, id: EndId, operation: &OneSided<'_>) -> Posted {
        let OneSided { action, local, address, key, token, .. } = *operation;
        if self.is_stopped(id) || self.end(id).posted == DEPTH || self.stumbles(id) {
            return Posted::Full;
        }
        let transfers = matches!(action, Action::Read | Action::Write);
        if transfers && local.registration.is_none() && self.rng.u8(..EMULATED) == 0 {
            return Posted::Emulate;
        }
        self.end(id).posted += 1;
        let request =
            Request { action, local: local.ptr.expose_provenance(), len: local.len, address, key, token };
        self.transmit(id, Packet::Request(request));
        Posted::Started
    }

    /// Does what a request that has arrived at `id` asks, and answers it.
    pub(crate) fn serve(&mut self, id: EndId, request: &Request) {
        let end = self.end(id);
        let device = end.device().filter(|_| end.admitted);
        let status = match self.regions.get(&request.key).filter(|region| Some(region.device) == device) {
            // SAFETY: the request was still on the wire, and the region is registered.
            Some(region) => unsafe { apply(request, region) },
            None => Err(Fault::new(ErrorKind::BadKey, &"the peer's device knows no such key")),
        };
        if status.is_ok() {
            return self.transmit(id, Packet::Done(request.token, status));
        }
        // As on a real device, a refusal breaks the link, so that nothing which counts on the request follows.
        self.end(id).recall_requests();
        self.transmit(id, Packet::Done(request.token, status));
        self.transmit(id, Packet::End(RESET));
        self.end(id).fault = Some(RESET);
        self.report(id);
    }
}

/// # Safety
///
/// The request's local range and the region are both valid.
unsafe fn apply(request: &Request, region: &Region) -> Result<(), Fault> {
    let &Request { action, len, address, .. } = request;
    let right = match action {
        Action::Read => Access::READ,
        Action::Write => Access::WRITE,
        _ => Access::WORD_ATOMIC,
    };
    let end = address.checked_sub(region.start).and_then(|offset| offset.checked_add(len as u64));
    if !region.access.contains(right) {
        return Err(Fault::new(ErrorKind::AccessDenied, &"the peer's device does not give that right"));
    } else if end.is_none_or(|end| end > region.len) {
        return Err(Fault::new(ErrorKind::OutOfRange, &"the range is not inside the peer's registration"));
    } else if right == Access::WORD_ATOMIC && !(address.is_multiple_of(8) && len == 8) {
        return Err(Fault::new(ErrorKind::Device, &"an atomic operation needs one aligned word"));
    }
    let [local, remote] = [request.local, address as usize].map(ptr::with_exposed_provenance_mut::<u8>);
    // SAFETY: both ranges are valid for `len` bytes, and a remote word is aligned.
    unsafe {
        let word = || AtomicU64::from_ptr(remote.cast());
        let fetched = |old: u64| local.cast::<u64>().write_unaligned(old);
        match action {
            Action::Read => remote.copy_to(local, len),
            Action::Write => local.copy_to(remote, len),
            Action::FetchAdd(amount) => fetched(word().fetch_add(amount, SeqCst)),
            Action::CompareSwap { expected, new } => {
                fetched(word().compare_exchange(expected, new, SeqCst, SeqCst).unwrap_or_else(|old| old));
            }
            _ => return Err(Fault::new(ErrorKind::Unsupported, &"the simulated device cannot do that")),
        }
    }
    Ok(())
}
