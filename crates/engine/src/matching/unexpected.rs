//! Messages that wait for a receive.

use super::chains::{Chains, Key};
use super::{ANY, Pattern, Source};
use crate::slab::{Id, Slab};

/// The lists that a message can be in, each in the order of arrival.
#[derive(Clone, Copy)]
enum List {
    All,
    Tag,
    TagAndSource,
}

const LISTS: [List; 3] = [List::All, List::Tag, List::TagAndSource];

pub(crate) struct Node<M> {
    message: M,
    tag: u64,
    source: Source,
    previous: [Option<Id<Self>>; LISTS.len()],
    next: [Option<Id<Self>>; LISTS.len()],
}

pub(crate) struct Unexpected<M> {
    nodes: Slab<Node<M>>,
    /// By [`List`]. Most programs ask in one way only, so an index is built when a receive first needs it.
    lists: [Option<Chains<Node<M>>>; LISTS.len()],
}

impl<M> Default for Unexpected<M> {
    fn default() -> Self {
        Self { nodes: Slab::default(), lists: [Some(Chains::default()), None, None] }
    }
}

impl List {
    fn key(self, tag: u64, source: Source) -> Key {
        match self {
            Self::All => (0, ANY),
            Self::Tag => (tag, ANY),
            Self::TagAndSource => (tag, source),
        }
    }
}

impl<M> Unexpected<M> {
    #[inline]
    pub(crate) fn is_empty(&self) -> bool {
        self.nodes.is_empty()
    }

    pub(crate) fn push(&mut self, tag: u64, source: Source, message: M) {
        let id = self.nodes.insert(Node {
            message,
            tag,
            source,
            previous: Default::default(),
            next: Default::default(),
        });
        LISTS.into_iter().for_each(|list| self.append(list, id));
    }

    fn append(&mut self, list: List, id: Id<Node<M>>) {
        let (Some(chains), node) = (&mut self.lists[list as usize], &mut self.nodes[id]) else { return };
        let chain = chains.entry(list.key(node.tag, node.source));
        node.previous[list as usize] = chain.last;
        match chain.last.replace(id) {
            Some(last) => self.nodes[last].next[list as usize] = Some(id),
            None => chain.first = Some(id),
        }
    }

    fn in_order(&self) -> impl Iterator<Item = Id<Node<M>>> {
        let first = self.lists[List::All as usize].as_ref().and_then(|all| all.first(List::All.key(0, ANY)));
        std::iter::successors(first, |id| self.nodes[*id].next[List::All as usize])
    }

    /// The oldest message that fits a receive.
    pub(crate) fn find(&mut self, pattern: &Pattern) -> Option<Id<Node<M>>> {
        if pattern.ignore != 0 {
            return self.in_order().find(|id| pattern.fits(self.nodes[*id].tag, self.nodes[*id].source));
        }
        let list = if pattern.source == ANY { List::Tag } else { List::TagAndSource };
        if self.lists[list as usize].is_none() {
            self.lists[list as usize] = Some(Chains::default());
            Vec::from_iter(self.in_order()).into_iter().for_each(|id| self.append(list, id));
        }
        self.lists[list as usize].as_ref()?.first((pattern.tag, pattern.source))
    }

    pub(crate) fn get(&self, id: Id<Node<M>>) -> &M {
        &self.nodes[id].message
    }

    pub(crate) fn remove(&mut self, id: Id<Node<M>>) -> M {
        let Node { message, tag, source, previous, next } = self.nodes.remove(id);
        for (list, chains) in LISTS.into_iter().zip(&mut self.lists) {
            let Some(chain) = chains.as_mut().map(|chains| chains.entry(list.key(tag, source))) else {
                continue;
            };
            let list = list as usize;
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
