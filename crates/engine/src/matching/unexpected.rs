//! Messages that wait for a receive.

use super::chains::{Chain, Chains};
use super::{ANY, Pattern, Source};
use crate::slab::{Id, Slab};

/// Each message is in three lists, in the order of arrival: of all, of its tag, and of its tag and source.
const LISTS: usize = 3;

pub(crate) struct Node<M> {
    message: M,
    tag: u64,
    source: Source,
    previous: [Option<Id<Self>>; LISTS],
    next: [Option<Id<Self>>; LISTS],
}

pub(crate) struct Unexpected<M> {
    nodes: Slab<Node<M>>,
    all: Chain<Node<M>>,
    by_tag: Chains<Node<M>>,
    by_source: Chains<Node<M>>,
}

impl<M> Default for Unexpected<M> {
    fn default() -> Self {
        let (nodes, all, by_tag, by_source) = Default::default();
        Self { nodes, all, by_tag, by_source }
    }
}

impl<M> Unexpected<M> {
    #[inline]
    pub(crate) fn is_empty(&self) -> bool {
        self.nodes.is_empty()
    }

    pub(crate) fn push(&mut self, tag: u64, source: Source, message: M) {
        let id =
            self.nodes.insert(Node { message, tag, source, previous: [None; LISTS], next: [None; LISTS] });
        let chains = [&mut self.all, self.by_tag.entry((tag, ANY)), self.by_source.entry((tag, source))];
        for (list, chain) in chains.into_iter().enumerate() {
            self.nodes[id].previous[list] = chain.last;
            match chain.last.replace(id) {
                Some(last) => self.nodes[last].next[list] = Some(id),
                None => chain.first = Some(id),
            }
        }
    }

    /// The oldest message that fits a receive.
    pub(crate) fn find(&self, pattern: &Pattern) -> Option<Id<Node<M>>> {
        match pattern {
            Pattern { ignore: 0, source: ANY, tag } => self.by_tag.first((*tag, ANY)),
            Pattern { ignore: 0, source, tag } => self.by_source.first((*tag, *source)),
            _ => std::iter::successors(self.all.first, |id| self.nodes[*id].next[0])
                .find(|id| pattern.fits(self.nodes[*id].tag, self.nodes[*id].source)),
        }
    }

    pub(crate) fn get(&self, id: Id<Node<M>>) -> &M {
        &self.nodes[id].message
    }

    pub(crate) fn remove(&mut self, id: Id<Node<M>>) -> M {
        let Node { message, tag, source, previous, next } = self.nodes.remove(id);
        let chains = [&mut self.all, self.by_tag.entry((tag, ANY)), self.by_source.entry((tag, source))];
        for (list, chain) in chains.into_iter().enumerate() {
            match previous[list] {
                Some(previous) => self.nodes[previous].next[list] = next[list],
                None => chain.first = next[list],
            }
            match next[list] {
                Some(next) => self.nodes[next].previous[list] = previous[list],
                None => chain.last = previous[list],
            }
        }
        message
    }

    /// The messages that pass `test`.
    pub(crate) fn select(&self, test: impl Fn(&M) -> bool) -> Vec<Id<Node<M>>> {
        self.nodes.select(|node| test(&node.message))
    }
}
