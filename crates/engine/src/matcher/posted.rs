//! Receives that wait for a message, oldest first.

use super::message::Receive;
use super::pattern::{Mask, Pattern, SHALLOW};
use crate::index::Index;
use crate::names::RemoteKey;
use crate::remotes::Source;
use crate::slab::{Id, List, Slab};

pub(super) struct Node {
    pub(super) receive: Receive,
    pub(super) pattern: Pattern,
    /// The posting number, which picks the older of two candidates.
    pub(super) number: u64,
}

#[derive(Default)]
pub(super) struct Posted {
    nodes: Slab<Node>,
    order: List<Node>,
    /// Its keys have the place in `masks` on top.
    by_pattern: Index<Node>,
    by_context: Index<Node>,
    by_remote: Index<Node>,
    /// The masks in `by_pattern`, and how many receives there have each.
    masks: Vec<(Mask, usize)>,
}

impl Posted {
    #[inline(always)]
    pub(super) fn len(&self) -> usize {
        self.order.len()
    }

    #[inline(always)]
    pub(super) fn push(&mut self, make: impl FnOnce() -> Node) -> Id<Node> {
        self.nodes.push(&mut self.order, |_| make()).0
    }

    #[inline(always)]
    pub(super) fn get(&mut self, id: Id<Node>) -> &mut Node {
        &mut self.nodes[id]
    }

    pub(super) fn oldest(&self) -> Option<Id<Node>> {
        self.order.first()
    }

    /// The oldest receive that fits a message.
    #[inline(always)]
    pub(super) fn find(&mut self, tag: u64, source: Source) -> Option<Id<Node>> {
        let oldest = self.order.first()?;
        if self.nodes[oldest].pattern.fits(tag, source) { Some(oldest) } else { self.search(tag, source) }
    }

    #[inline(never)]
    fn search(&mut self, tag: u64, source: Source) -> Option<Id<Node>> {
        let Self { nodes, order, by_pattern, masks, .. } = self;
        if by_pattern.len() <= SHALLOW {
            let mut shallow = nodes.starting_at(order.first()).take(SHALLOW);
            let found = shallow.find(|id| nodes[*id].pattern.fits(tag, source));
            if found.is_some() || order.len() <= SHALLOW {
                return found;
            }
        }
        let key = |place: usize, mask: Mask, tag, source| {
            let (tag, source) = mask.key(tag, source);
            (tag, (place as u64) << 32 | source)
        };
        by_pattern.catch_up(nodes, order, |Node { pattern, .. }| {
            let same = masks.iter().position(|(mask, _)| *mask == pattern.mask);
            let place =
                same.or_else(|| masks.iter().position(|(_, users)| *users == 0)).unwrap_or(masks.len());
            masks.resize(masks.len().max(place + 1), Default::default());
            masks[place] = (pattern.mask, masks[place].1 + 1);
            key(place, pattern.mask, pattern.tag, pattern.source)
        });
        let live = masks.iter().enumerate().filter(|(_, (_, users))| *users > 0);
        let candidates =
            live.filter_map(|(place, (mask, _))| by_pattern.first(key(place, *mask, tag, source)));
        candidates.reduce(|one, other| if nodes[one].number < nodes[other].number { one } else { other })
    }

    pub(super) fn oldest_with_context(&mut self, context: u64) -> Option<Id<Node>> {
        self.by_context.catch_up(&self.nodes, &self.order, |node| (node.receive.context, 0));
        self.by_context.first((context, 0))
    }

    pub(super) fn oldest_directed_at(&mut self, remote: RemoteKey) -> Option<Id<Node>> {
        self.by_remote.catch_up(&self.nodes, &self.order, |node| (node.pattern.source >> 32, 0));
        self.by_remote.first((remote.number().into(), 0))
    }

    /// Ties the receives that `remote` watches for, and that any endpoint can serve, to `heir` in its place.
    pub(super) fn hand_on(&mut self, remote: RemoteKey, heir: Source) {
        let mut next = self.oldest_directed_at(remote);
        let mut ids = Vec::new();
        while let Some(id) = next {
            ids.push(id);
            self.by_remote.remove(id);
            next = self.by_remote.first((remote.number().into(), 0));
        }
        for id in ids {
            let pattern = &mut self.nodes[id].pattern;
            if pattern.is_by_address() {
                pattern.source = heir;
            }
            self.by_remote.insert((pattern.source >> 32, 0), id);
        }
    }

    pub(super) fn remove(&mut self, id: Id<Node>) -> Node {
        self.unindex(id);
        self.nodes.remove_from(&mut self.order, id)
    }

    /// As [`remove`](Self::remove), for a receive that has been emptied where it is.
    #[inline(always)]
    pub(super) fn discard(&mut self, id: Id<Node>) {
        if self.by_pattern.len() | self.by_context.len() | self.by_remote.len() != 0 {
            self.unindex(id);
        }
        self.nodes.drop_from(&mut self.order, id);
    }

    #[inline(never)]
    fn unindex(&mut self, id: Id<Node>) {
        self.by_context.remove(id);
        self.by_remote.remove(id);
        if let Some((_, placed)) = self.by_pattern.remove(id) {
            self.masks[(placed >> 32) as usize].1 -= 1;
        }
        if self.by_pattern.len() == 0 {
            self.masks.clear();
        }
    }
}
