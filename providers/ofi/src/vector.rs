//! Address vectors.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::ptr::null_mut;
use std::sync::{Arc, Mutex};

use ferrofab_core::{Address, AddressVector, ErrorKind, Fault, Peer, Result};
use ferrofab_ofi_sys::*;
use hashbrown::HashMap;

use crate::description::encode;
use crate::domain::{Owner, Shared};
use crate::object::{Errno, Object, locked};
use crate::queues::own;

#[derive(Default)]
struct Entries {
    /// By index: the generation, and the entry unless it was removed.
    places: Vec<(u32, Option<(Address, fi_addr_t)>)>,
    free: BinaryHeap<Reverse<u32>>,
    peers: HashMap<fi_addr_t, Peer>,
    /// All that libfabric was ever given. Removing an address from it is undefined while a transfer uses that.
    inserted: HashMap<Address, fi_addr_t>,
}

impl Entries {
    fn get(&self, peer: Peer) -> Result<&(Address, fi_addr_t), Fault> {
        let place = self.places.get(peer.index() as usize).filter(|place| place.0 == peer.generation());
        let unknown = Fault::new(ErrorKind::UnknownPeer, &"the peer is not in the address vector");
        place.and_then(|place| place.1.as_ref()).ok_or(unknown)
    }
}

pub(crate) struct Vector {
    pub(crate) object: Object<fid_av>,
    entries: Mutex<Entries>,
}

impl Vector {
    pub(crate) fn of(shared: &Arc<Shared>, handle: &Arc<dyn AddressVector>) -> Result<Arc<Self>> {
        let belongs = |it: &VectorHandle| Arc::ptr_eq(&it.0.shared, shared);
        Ok(Arc::clone(&own(&**handle, "address vector", belongs)?.1))
    }

    pub(crate) fn target(&self, peer: Peer) -> Result<fi_addr_t, Fault> {
        locked(&self.entries).get(peer).map(|entry| entry.1)
    }

    pub(crate) fn address(&self, peer: Peer) -> Result<Address, Fault> {
        locked(&self.entries).get(peer).map(|entry| entry.0.clone())
    }

    pub(crate) fn peer(&self, source: fi_addr_t) -> Option<Peer> {
        locked(&self.entries).peers.get(&source).copied()
    }

    fn introduce(&self, address: &Address) -> Result<fi_addr_t, Errno> {
        let (av, bytes, mut target) = (self.object.ptr(), encode(address).0, FI_ADDR_NOTAVAIL);
        // SAFETY: the bytes are longer than any address, and there is room for one result.
        let count =
            unsafe { call!(av => ops.insert(av, bytes.as_ptr().cast(), 1, &raw mut target, 0, null_mut())) }?;
        if count == 1 && target != FI_ADDR_NOTAVAIL { Ok(target) } else { Err(Errno(libc::EINVAL)) }
    }
}

pub(crate) fn open(owner: &Arc<Owner>) -> Result<Arc<dyn AddressVector>> {
    let (domain, mut attr) =
        (&owner.shared.registrar.domain, fi_av_attr { type_: FI_AV_TABLE, ..Default::default() });
    // SAFETY: the domain is open, and the attributes are whole.
    let object = unsafe {
        let open = |out| call!(domain.ptr() => ops.av_open(domain.ptr(), &raw mut attr, out, null_mut()));
        Object::open(domain.clone(), open)
    };
    let object = object.map_err(|code| code.error("opening an address vector"))?;
    Ok(Arc::new(VectorHandle(Arc::clone(owner), Vector { object, entries: Mutex::default() }.into())))
}

struct VectorHandle(Arc<Owner>, Arc<Vector>);

impl AddressVector for VectorHandle {
    fn insert(&self, address: &Address) -> Result<Peer> {
        self.0.shared.network.check_reachable(address)?;
        let entries = &mut *locked(&self.1.entries);
        let target = match entries.inserted.get(address) {
            Some(target) => *target,
            None => self.1.introduce(address).map_err(|code| code.error(&format!("inserting {address}")))?,
        };
        entries.inserted.insert(address.clone(), target);
        Ok(*entries.peers.entry(target).or_insert_with(|| {
            let Reverse(index) = entries.free.pop().unwrap_or_else(|| {
                entries.places.push((0, None));
                Reverse(entries.places.len() as u32 - 1)
            });
            let place = &mut entries.places[index as usize];
            place.1 = Some((address.clone(), target));
            Peer::new(index, place.0)
        }))
    }

    fn resolve(&self, name: &str) -> Result<Peer> {
        self.insert(&self.0.shared.network.info.resolve(name)?)
    }

    fn remove(&self, peer: Peer) -> Result<()> {
        let mut entries = locked(&self.1.entries);
        let target = entries.get(peer)?.1;
        entries.peers.remove(&target);
        entries.places[peer.index() as usize] = (peer.generation().wrapping_add(1) % u32::MAX, None);
        entries.free.push(Reverse(peer.index()));
        drop(entries);
        self.0.shared.enter(|state| {
            for (_, port) in &mut state.ports {
                if port.vector.as_ref().is_some_and(|vector| Arc::ptr_eq(vector, &self.1)) {
                    while port.cancel(&self.0.shared, |_, from| from == Some(peer)) {}
                }
            }
        });
        Ok(())
    }

    fn lookup(&self, peer: Peer) -> Result<Address> {
        Ok(self.1.address(peer)?)
    }
}
