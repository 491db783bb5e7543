//! What an endpoint knows of each peer.

use ferrofab_core::{Address, ErrorKind, Fault, Peer, Result};

use super::endpoint::Role;
use super::link::Stage;
use super::vector::make_room;
use super::{Amount, Endpoint, Link, State, Vector, invalid};
use crate::slab::Id;

/// One peer of one endpoint. It exists from the first use, whether or not the address vector has it.
pub(super) struct Remote {
    pub(super) peer: Option<Peer>,
    /// The link that operations go by.
    pub(super) link: Option<Id<Link>>,
    /// A newer link, which takes over if `link` turns out to be dead.
    pub(super) successor: Option<Id<Link>>,
    pub(super) endpoint: Id<Endpoint>,
    pub(super) address: Address,
    /// Of the endpoint that `link` reaches.
    pub(super) incarnation: u64,
    /// The links that refer to this.
    pub(super) links: usize,
    /// The posted receives that name it.
    pub(super) directed: usize,
    pub(super) held: Amount,
    /// An inject has been told to wait for the dial.
    pub(super) inject_waits: bool,
    /// Why the dial failed, for the next inject.
    pub(super) dial_fault: Option<Fault>,
}

impl State {
    pub(crate) fn insert_address(&mut self, vector: Id<Vector>, address: &Address) -> Result<Peer> {
        let peer = self.vectors[vector].insert(address)?;
        for remote in self.remotes_at(vector, address) {
            self.name_remote(remote, Some(peer));
        }
        Ok(peer)
    }

    pub(crate) fn remove_address(&mut self, vector: Id<Vector>, peer: Peer) -> Result<()> {
        let address = self.vectors[vector].remove(peer)?;
        for remote in self.remotes_at(vector, &address) {
            self.fail_directed(remote, Fault::new(ErrorKind::Cancelled, &"its peer was removed"));
            let endpoint = self.remotes[remote].endpoint;
            if let Some(route) = self.endpoints[endpoint].routes.get_mut(peer.index() as usize) {
                *route = None;
            }
            self.name_remote(remote, None);
            self.forget_if_unused(remote);
        }
        Ok(())
    }

    fn name_remote(&mut self, id: Id<Remote>, peer: Option<Peer>) {
        let remote = &mut self.remotes[id];
        remote.peer = peer;
        let links = match remote.link {
            only @ Some(_) if remote.links == 1 => Vec::from_iter(only),
            _ if remote.links == 0 => Vec::new(),
            _ => self.links.select(|link| link.remote == Some(id)),
        };
        links.into_iter().for_each(|link| self.links[link].peer = peer);
        // A send that names no peer must not find a link that has lost its name.
        self.aimed = None;
    }

    fn remotes_at(&self, vector: Id<Vector>, address: &Address) -> Vec<Id<Remote>> {
        let users = self.endpoints.iter().filter(|(_, endpoint)| endpoint.role == Role::Rdm(vector));
        users.filter_map(|(_, endpoint)| endpoint.remotes.get(address).copied()).collect()
    }

    /// A peer that listens on every address may have been inserted by the one that its link `id` comes from,
    /// and not by the one that it `reports`.
    pub(super) fn inserted_as(&self, id: Id<Link>, reports: Address) -> Address {
        let link = &self.links[id];
        let Role::Rdm(vector) = self.endpoints[link.endpoint].role else { return reports };
        let alias = link.address.socket().zip(reports.socket()).map(|(mut from, reported)| {
            from.set_port(reported.port());
            Address::from(from)
        });
        let inserted = |address: &Address| self.vectors[vector].find(address).is_some();
        alias.filter(|alias| inserted(alias) && !inserted(&reports)).unwrap_or(reports)
    }

    /// Finds or makes the endpoint's record of the peer at `address`.
    pub(super) fn remote_at(&mut self, endpoint: Id<Endpoint>, address: &Address) -> Id<Remote> {
        let owner = &mut self.endpoints[endpoint];
        *owner.remotes.entry(address.clone()).or_insert_with(|| {
            self.remotes.insert(Remote {
                peer: if let Role::Rdm(vector) = owner.role {
                    self.vectors[vector].find(address)
                } else {
                    None
                },
                link: None,
                successor: None,
                endpoint,
                address: address.clone(),
                incarnation: 0,
                links: 0,
                directed: 0,
                held: Amount::ZERO,
                inject_waits: false,
                dial_fault: None,
            })
        })
    }

    pub(super) fn forget_if_unused(&mut self, id: Id<Remote>) {
        let remote = &self.remotes[id];
        let endpoint = &mut self.endpoints[remote.endpoint];
        if remote.peer.is_none()
            && remote.links == 0
            && remote.held == Amount::ZERO
            && endpoint.partner != Some(id)
        {
            endpoint.remotes.remove(&self.remotes.remove(id).address);
        }
    }

    /// The peer that a post names, if it has been used before.
    #[inline(always)]
    pub(super) fn known_remote(&self, endpoint: Id<Endpoint>, peer: Option<Peer>) -> Option<&Remote> {
        let endpoint = &self.endpoints[endpoint];
        if let Some(partner) = endpoint.partner {
            return Some(&self.remotes[partner]);
        }
        let remote = &self.remotes[(*endpoint.routes.get(peer?.index() as usize)?)?];
        (remote.peer == peer).then_some(remote)
    }

    /// The peer that a post on an open RDM endpoint names.
    pub(super) fn route(
        &mut self,
        endpoint: Id<Endpoint>,
        vector: Id<Vector>,
        peer: Peer,
    ) -> Result<Id<Remote>, Fault> {
        let index = peer.index() as usize;
        if let Some(Some(remote)) = self.endpoints[endpoint].routes.get(index)
            && self.remotes[*remote].peer == Some(peer)
        {
            return Ok(*remote);
        }
        let address = self.vectors[vector].lookup(peer)?.clone();
        let remote = self.remote_at(endpoint, &address);
        let routes = &mut self.endpoints[endpoint].routes;
        make_room(routes, index + 1);
        routes.resize(routes.len().max(index + 1), None);
        routes[index] = Some(remote);
        Ok(remote)
    }

    /// The peer of a send, RMA or atomic operation.
    pub(super) fn target(&mut self, id: Id<Endpoint>, peer: Option<Peer>) -> Result<Id<Remote>, Fault> {
        let endpoint = &self.endpoints[id];
        endpoint.check_usable()?;
        match endpoint.role {
            Role::Rdm(vector) => {
                self.route(id, vector, peer.ok_or(invalid(&"a post on an RDM endpoint must name its peer"))?)
            }
            _ => endpoint.partner.ok_or(Fault::new(ErrorKind::WrongState, &"connect or accept first")),
        }
    }

    /// The link to a peer, which is dialled if there is none.
    pub(super) fn link_to(&mut self, remote: Id<Remote>) -> Id<Link> {
        let known = &self.remotes[remote];
        if let Some(id) = known.link {
            return id;
        }
        let id = self.new_link(known.endpoint, known.address.clone(), Stage::Undialled);
        self.bind_link(id, remote);
        self.remotes[remote].link = Some(id);
        self.mark_busy(id);
        id
    }

    pub(super) fn bind_link(&mut self, id: Id<Link>, remote: Id<Remote>) {
        (self.links[id].remote, self.links[id].peer) = (Some(remote), self.remotes[remote].peer);
        self.remotes[remote].links += 1;
    }
}
