//! Naming the peers of an address vector, which other processes may share.
//!
//! A process catches up with the others' entries when it meets an index, an address or a link that it does not know.

use ferrofab_core::{Address, Error, ErrorKind, Fault, Peer, Result};

use super::Domain;
use crate::Transport;
use crate::names::RemoteKey;
use crate::roster::Roster;
use crate::slab::Id;
use crate::vector::Vector;

impl Domain {
    /// Inserts what other processes have.
    pub(super) fn catch_up(&mut self, vector: Id<Vector>) {
        for address in self.common.vectors[vector].roster.as_mut().map(Roster::news).unwrap_or_default() {
            // A vector that is full is so for all, and whoever inserted the address is told.
            let _ = self.insert_here(vector, &address);
        }
    }

    /// Catches up, if that might name `address`.
    pub(super) fn learn_of(&mut self, vector: Id<Vector>, address: &Address) {
        if self.common.vectors[vector].roster.is_some() && self.common.vectors[vector].find(address).is_none()
        {
            self.catch_up(vector);
        }
    }

    pub(crate) fn lookup(&mut self, vector: Id<Vector>, peer: Peer) -> Result<&Address, Fault> {
        if self.common.vectors[vector].lookup(peer).is_err() {
            self.catch_up(vector);
        }
        self.common.vectors[vector].lookup(peer)
    }

    pub(crate) fn insert_address(&mut self, vector: Id<Vector>, address: &Address) -> Result<Peer> {
        self.learn_of(vector, address);
        let table = &mut self.common.vectors[vector];
        if table.roster.is_some() && table.find(address).is_none() {
            table.roster.iter_mut().try_for_each(|roster| roster.append(address))?;
            self.catch_up(vector);
        }
        self.insert_here(vector, address)
    }

    /// The records that the endpoints of an address vector have of the peer at `address`.
    fn remotes_at(&self, vector: Id<Vector>, address: &Address) -> Vec<RemoteKey> {
        let users = self.endpoints.select(|endpoint| endpoint.vector() == Some(vector));
        users.into_iter().filter_map(|endpoint| self.common.remotes.find(endpoint, address)).collect()
    }

    fn insert_here(&mut self, vector: Id<Vector>, address: &Address) -> Result<Peer> {
        let peer = self.common.vectors[vector].insert(address)?;
        for remote in self.remotes_at(vector, address) {
            self.channels.name_remote(remote, Some(peer), &mut self.common);
        }
        Ok(peer)
    }

    pub(crate) fn remove_address(
        &mut self,
        transport: &mut impl Transport,
        vector: Id<Vector>,
        peer: Peer,
    ) -> Result<()> {
        if self.common.vectors[vector].roster.is_some() {
            return Err(Error::new(
                ErrorKind::Unsupported,
                "other processes may rely on a shared address vector's entries",
            ));
        }
        let address = self.common.vectors[vector].remove(peer)?;
        for remote in self.remotes_at(vector, &address) {
            self.common.fail_directed(remote, Fault::new(ErrorKind::Cancelled, &"its peer was removed"));
            self.endpoints[self.common.remotes.get(remote).endpoint].set_route(peer, None);
            self.channels.dismiss(remote, &mut self.common);
            self.channels.name_remote(remote, None, &mut self.common);
        }
        self.serve(transport);
        Ok(())
    }
}
