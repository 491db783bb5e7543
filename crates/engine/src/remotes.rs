//! What each endpoint knows of each peer. That outlasts their channel for as long as the peer has a name in the
//! address vector, or messages from it are kept.

use std::sync::Arc;

use ferrofab_core::{Address, Fault, Peer};
use hashbrown::HashMap;

use crate::amount::Amount;
use crate::bindings::Bindings;
use crate::names::{ChannelKey, EndpointKey, RemoteKey, RemoteKind};
use crate::slab::{Id, Slab};

/// Who a message is from: its remote in the high half, and in the low half a number for its address, which the
/// endpoints of a shared context have in common.
pub(crate) type Source = u64;

pub(crate) struct Remote {
    pub(crate) endpoint: EndpointKey,
    pub(crate) bindings: Bindings,
    pub(crate) address: Address,
    pub(crate) source: Source,
    pub(crate) peer: Option<Peer>,
    /// Its address again, for completions, while it is an RDM peer with no name.
    pub(crate) sender: Option<Arc<Address>>,
    /// The channel that posts go by.
    pub(crate) channel: Option<ChannelKey>,
    /// Why the last dial failed, for an inject that waited for it.
    pub(crate) dial_fault: Option<Box<Fault>>,
    /// What the receiver keeps of its messages.
    pub(crate) held: Amount,
    /// How many of those messages came by channels that have ended.
    pub(crate) departed: usize,
    /// Its channels, and the MSG endpoint whose partner it is.
    pub(crate) users: usize,
}

impl Remote {
    /// Gives an RDM peer its entry in the address vector, or none.
    pub(crate) fn name(&mut self, peer: Option<Peer>) {
        self.peer = peer;
        self.sender = peer.is_none().then(|| Arc::new(self.address.clone()));
    }
}

#[derive(Default)]
pub(crate) struct Remotes {
    table: Slab<Remote, RemoteKind>,
    by_address: HashMap<EndpointKey, HashMap<Address, RemoteKey>>,
    /// The numbers of the addresses that shared contexts hear from, and how many remotes have each.
    numbers: HashMap<Address, Id<usize>>,
    uses: Slab<usize>,
}

impl Remotes {
    #[inline(always)]
    pub(crate) fn get(&mut self, id: RemoteKey) -> &mut Remote {
        &mut self.table[id]
    }

    pub(crate) fn find(&self, endpoint: EndpointKey, address: &Address) -> Option<RemoteKey> {
        self.by_address.get(&endpoint)?.get(address).copied()
    }

    pub(crate) fn of(&self, endpoint: EndpointKey) -> Vec<RemoteKey> {
        let mut all =
            Vec::from_iter(self.by_address.get(&endpoint).into_iter().flat_map(HashMap::values).copied());
        // A simulation must replay, whatever the hasher's seed.
        all.sort_unstable_by_key(|id| id.number());
        all
    }

    /// Another endpoint of the same context that has a channel to the same peer.
    pub(crate) fn heir(&self, id: RemoteKey) -> Option<Source> {
        let Remote { address, bindings, .. } = &self.table[id];
        let others =
            self.by_address.values().filter_map(|remotes| remotes.get(address)).filter(|other| **other != id);
        let fit = |other: &&Remote| {
            other.bindings.matcher == bindings.matcher && other.channel.is_some() && other.peer.is_some()
        };
        others.map(|other| &self.table[*other]).filter(fit).map(|other| other.source).min()
    }

    pub(crate) fn add(
        &mut self,
        endpoint: EndpointKey,
        bindings: Bindings,
        shares_context: bool,
        address: &Address,
    ) -> RemoteKey {
        let mut number = 0;
        if shares_context {
            let id = *self.numbers.entry(address.clone()).or_insert_with(|| self.uses.insert(0));
            self.uses[id] += 1;
            number = id.number();
        }
        let id = self.table.insert_with(|weak| Remote {
            endpoint,
            bindings,
            address: address.clone(),
            source: u64::from(weak.id().number()) << 32 | u64::from(number),
            peer: None,
            sender: None,
            channel: None,
            dial_fault: None,
            held: Amount::ZERO,
            departed: 0,
            users: 0,
        });
        self.by_address.entry(endpoint).or_default().insert(address.clone(), id);
        id
    }

    pub(crate) fn forget_if_unused(&mut self, id: RemoteKey) {
        if let Remote { peer: None, users: 0, held: Amount::ZERO, .. } = self.table[id] {
            self.forget(id);
        }
    }

    pub(crate) fn forget_endpoint(&mut self, endpoint: EndpointKey) {
        self.of(endpoint).into_iter().for_each(|id| self.forget(id));
        self.by_address.remove(&endpoint);
    }

    fn forget(&mut self, id: RemoteKey) {
        let remote = self.table.remove(id);
        self.by_address.entry(remote.endpoint).or_default().remove(&remote.address);
        if let Some(number) = Id::new(remote.source as u32) {
            self.uses[number] -= 1;
            if self.uses[number] == 0 {
                self.uses.remove(number);
                self.numbers.remove(&remote.address);
            }
        }
    }
}
