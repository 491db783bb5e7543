//! Messages that wait for a receive, oldest first.

use super::message::{Message, Payload};
use super::pattern::{Mask, Pattern, SHALLOW};
use crate::index::Index;
use crate::names::ChannelKind;
use crate::remotes::Source;
use crate::slab::{Id, List, Slab, Weak};

/// Each index costs memory for each message. A receive with yet another mask searches the list.
const MAX_INDICES: usize = 32;

pub(super) struct Node {
    message: Message,
    tag: u64,
    source: Source,
}

#[derive(Default)]
pub(super) struct Unexpected {
    nodes: Slab<Node>,
    order: List<Node>,
    /// One for each mask that a deep search has had.
    indices: Vec<(Mask, Index<Node>)>,
    /// The offers, by their channel, and by that and their token.
    offers: [Index<Node>; 2],
}

impl Unexpected {
    #[inline(always)]
    pub(super) fn is_empty(&self) -> bool {
        self.order.len() == 0
    }

    pub(super) fn push(&mut self, tag: u64, source: Source, message: Message) {
        self.nodes.push(&mut self.order, |_| Node { message, tag, source });
    }

    /// The oldest message that fits a receive.
    pub(super) fn find(&mut self, pattern: &Pattern) -> Option<Id<Node>> {
        let Self { nodes, order, indices, .. } = self;
        let fits = |id: &Id<Node>| pattern.fits(nodes[*id].tag, nodes[*id].source);
        let found = nodes.starting_at(order.first()).take(SHALLOW).find(fits);
        if found.is_some() || order.len() <= SHALLOW {
            return found;
        }
        let same = indices.iter().position(|(mask, _)| *mask == pattern.mask);
        let place =
            same.or_else(|| indices.iter().position(|(_, index)| index.len() == 0)).unwrap_or(indices.len());
        if place == MAX_INDICES {
            return nodes.starting_at(order.first()).find(fits);
        }
        indices.resize_with(indices.len().max(place + 1), Default::default);
        let (mask, index) = &mut indices[place];
        *mask = pattern.mask;
        index.catch_up(nodes, order, |node| mask.key(node.tag, node.source));
        index.first(mask.key(pattern.tag, pattern.source))
    }

    /// The offer with this token that came by a channel, or else its oldest.
    pub(super) fn find_offer(&mut self, channel: Weak<ChannelKind>, token: Option<u32>) -> Option<Id<Node>> {
        let index = &mut self.offers[usize::from(token.is_some())];
        index.catch_up(&self.nodes, &self.order, |Node { message: Message { arrival, payload }, .. }| {
            match payload {
                Payload::Offered(_) => {
                    (arrival.origin.channel.bits(), token.map_or(0, |_| arrival.token.into()))
                }
                Payload::Here(_) => (0, 0),
            }
        });
        index.first((channel.bits(), token.unwrap_or(0).into()))
    }

    pub(super) fn get(&self, id: Id<Node>) -> &Message {
        &self.nodes[id].message
    }

    pub(super) fn remove(&mut self, id: Id<Node>) -> Message {
        self.indices.iter_mut().for_each(|(_, index)| _ = index.remove(id));
        self.offers.iter_mut().for_each(|index| _ = index.remove(id));
        self.nodes.remove_from(&mut self.order, id).message
    }

    /// Takes out the messages that pass `test`.
    pub(super) fn extract(&mut self, mut test: impl FnMut(&Message) -> bool) -> Vec<Message> {
        let ids = Vec::from_iter(self.nodes.starting_at(self.order.first()).filter(|id| test(self.get(*id))));
        ids.into_iter().map(|id| self.remove(id)).collect()
    }
}
