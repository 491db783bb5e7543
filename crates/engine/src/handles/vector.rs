//! Address vectors.

use std::sync::Arc;

use ferrofab_core::{Address, AddressVector, Peer, Result};

use super::own;
use super::shared::Shared;
use crate::Transport;
use crate::roster::Roster;
use crate::slab::Id;
use crate::vector::Vector;

pub(super) struct VectorHandle<T: Transport> {
    shared: Arc<Shared<T>>,
    id: Id<Vector>,
}

impl<T: Transport> VectorHandle<T> {
    pub(super) fn open(shared: &Arc<Shared<T>>, roster: Option<Roster>) -> Self {
        let id = shared.enter(|domain, _| domain.common.vectors.insert(Vector::new(roster)));
        Self { shared: Arc::clone(shared), id }
    }

    pub(super) fn id_in(shared: &Arc<Shared<T>>, vector: &Arc<dyn AddressVector>) -> Result<Id<Vector>> {
        Ok(own::<Self>(&**vector, "address vector", |vector| Arc::ptr_eq(&vector.shared, shared))?.id)
    }
}

impl<T: Transport> AddressVector for VectorHandle<T> {
    fn insert(&self, address: &Address) -> Result<Peer> {
        self.shared.network.info.check_reachable(address)?;
        self.shared.enter(|domain, _| domain.insert_address(self.id, address))
    }

    fn resolve(&self, name: &str) -> Result<Peer> {
        self.insert(&self.shared.network.info.resolve(name)?)
    }

    fn remove(&self, peer: Peer) -> Result<()> {
        self.shared.enter(|domain, transport| domain.remove_address(transport, self.id, peer))
    }

    fn lookup(&self, peer: Peer) -> Result<Address> {
        Ok(self.shared.enter(|domain, _| domain.lookup(self.id, peer).cloned())?)
    }
}

impl<T: Transport> Drop for VectorHandle<T> {
    fn drop(&mut self) {
        self.shared.dispose(|domain, _| _ = domain.common.vectors.remove(self.id));
    }
}
