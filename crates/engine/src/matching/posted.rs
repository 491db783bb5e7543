//! Receives that wait for a message.

use super::chains::{Chain, Chains};
use super::{ANY, Pattern, Source};
use crate::slab::{Id, Slab};

pub(crate) type PostedId<R> = Id<Node<R>>;

pub(crate) struct Node<R> {
    receive: R,
    pattern: Pattern,
    /// The posting number, which picks the older of two receives in different chains.
    number: u64,
    next: Option<PostedId<R>>,
}

pub(crate) struct Posted<R> {
    nodes: Slab<Node<R>>,
    exact: Chains<Node<R>>,
    wildcards: Chain<Node<R>>,
    /// Receives that are directed or wildcards. While there are none, a match is one look-up.
    special: usize,
    postings: u64,
}

impl<R> Default for Posted<R> {
    fn default() -> Self {
        let (nodes, exact, wildcards) = Default::default();
        Self { nodes, exact, wildcards, special: 0, postings: 0 }
    }
}

impl<R> Posted<R> {
    #[inline]
    pub(crate) fn len(&self) -> usize {
        self.nodes.len()
    }

    #[inline(always)]
    pub(crate) fn push(&mut self, pattern: Pattern, receive: R) {
        self.postings += 1;
        let id = self.nodes.insert(Node { receive, pattern, number: self.postings, next: None });
        self.special += usize::from(pattern.ignore != 0 || pattern.source != ANY);
        let chain = if pattern.ignore == 0 {
            self.exact.entry((pattern.tag, pattern.source))
        } else {
            &mut self.wildcards
        };
        match chain.last.replace(id) {
            Some(last) => self.nodes[last].next = Some(id),
            None => chain.first = Some(id),
        }
    }

    /// The oldest receive that fits a message.
    #[inline(always)]
    pub(crate) fn find(&self, tag: u64, source: Source) -> Option<PostedId<R>> {
        let plain = self.exact.first((tag, ANY));
        if self.special == 0 { plain } else { self.find_special(plain, tag, source) }
    }

    #[inline(never)]
    fn find_special(&self, plain: Option<PostedId<R>>, tag: u64, source: Source) -> Option<PostedId<R>> {
        let number = |id: &PostedId<R>| self.nodes[*id].number;
        let exact = plain.into_iter().chain(self.exact.first((tag, source))).min_by_key(number);
        let limit = exact.as_ref().map_or(u64::MAX, number);
        std::iter::successors(self.wildcards.first, |id| self.nodes[*id].next)
            .take_while(|id| number(id) < limit)
            .find(|id| self.nodes[*id].pattern.fits(tag, source))
            .or(exact)
    }

    #[inline(always)]
    pub(crate) fn get(&self, id: PostedId<R>) -> &R {
        &self.nodes[id].receive
    }

    /// Takes a receive out, with the source that it asked for.
    #[inline(always)]
    pub(crate) fn remove(&mut self, id: PostedId<R>) -> (R, Source) {
        let Node { receive, pattern, next, .. } = self.nodes.remove(id);
        self.special -= usize::from(pattern.ignore != 0 || pattern.source != ANY);
        let chain = if pattern.ignore == 0 {
            self.exact.entry((pattern.tag, pattern.source))
        } else {
            &mut self.wildcards
        };
        let mut before = None;
        let mut cursor = chain.first;
        while let Some(other) = cursor.filter(|other| *other != id) {
            (before, cursor) = (cursor, self.nodes[other].next);
        }
        match before {
            Some(before) => self.nodes[before].next = next,
            None => chain.first = next,
        }
        if next.is_none() {
            chain.last = before;
        }
        (receive, pattern.source)
    }

    /// The receives that pass `test`, oldest first.
    pub(crate) fn select(&self, test: impl Fn(&R, Source) -> bool) -> Vec<PostedId<R>> {
        let mut ids = self.nodes.select(|node| test(&node.receive, node.pattern.source));
        ids.sort_unstable_by_key(|id| self.nodes[*id].number);
        ids
    }
}
