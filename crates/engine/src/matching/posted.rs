//! Receives that wait for a message.

use super::chains::{Chain, Chains};
use super::{ANY, Pattern, Source};
use crate::slab::Id;

pub(crate) type PostedId<R> = Id<Node<R>>;

pub(crate) struct Node<R> {
    receive: R,
    pattern: Pattern,
    /// The posting number, which picks the older of two receives in different chains. Zero if it is free.
    number: u64,
    /// The next in its chain, or among the free.
    next: Option<PostedId<R>>,
}

/// Receives are filled in and taken out where they lie, so a free node keeps an empty one.
pub(crate) struct Posted<R> {
    nodes: Vec<Node<R>>,
    free: Option<PostedId<R>>,
    len: usize,
    exact: Chains<Node<R>>,
    wildcards: Chain<Node<R>>,
    /// Receives that are directed or wildcards. While there are none, a match is one look-up.
    special: usize,
    postings: u64,
}

impl<R> Default for Posted<R> {
    fn default() -> Self {
        let (nodes, exact, wildcards) = Default::default();
        Self { nodes, free: None, len: 0, exact, wildcards, special: 0, postings: 0 }
    }
}

impl<R: Default> Posted<R> {
    #[inline]
    pub(crate) fn len(&self) -> usize {
        self.len
    }

    /// Posts an empty receive, for the caller to fill in.
    #[inline(always)]
    pub(crate) fn push(&mut self, pattern: Pattern) -> &mut R {
        let id = self.free.unwrap_or_else(|| self.grow());
        let chain = if pattern.ignore == 0 {
            self.exact.entry((pattern.tag, pattern.source))
        } else {
            &mut self.wildcards
        };
        Self::append(&mut self.nodes, chain, id);
        self.occupy(id, pattern)
    }

    /// As [`push`](Self::push), if that needs neither a new node nor the hash table.
    #[inline(always)]
    pub(crate) fn push_again(&mut self, pattern: Pattern) -> Option<&mut R> {
        let id = self.free.filter(|_| pattern.ignore == 0)?;
        Self::append(&mut self.nodes, self.exact.hot((pattern.tag, pattern.source))?, id);
        Some(self.occupy(id, pattern))
    }

    #[inline(always)]
    fn append(nodes: &mut [Node<R>], chain: &mut Chain<Node<R>>, id: PostedId<R>) {
        match chain.last.replace(id) {
            Some(last) => nodes[last.slot()].next = Some(id),
            None => chain.first = Some(id),
        }
    }

    #[inline(always)]
    fn occupy(&mut self, id: PostedId<R>, pattern: Pattern) -> &mut R {
        if pattern.ignore != 0 || pattern.source != ANY {
            self.special += 1;
        }
        (self.len, self.postings) = (self.len + 1, self.postings + 1);
        let node = &mut self.nodes[id.slot()];
        (self.free, node.pattern, node.number) = (node.next.take(), pattern, self.postings);
        &mut node.receive
    }

    #[cold]
    fn grow(&mut self) -> PostedId<R> {
        let pattern = Pattern { tag: 0, ignore: 0, source: ANY };
        self.nodes.push(Node { receive: R::default(), pattern, number: 0, next: None });
        Id::new(self.nodes.len() as u32).expect("the receive depth is under 2^32")
    }

    /// The oldest receive that fits a message.
    #[inline(always)]
    pub(crate) fn find(&self, tag: u64, source: Source) -> Option<PostedId<R>> {
        let plain = self.exact.first((tag, ANY));
        if self.special == 0 { plain } else { self.find_special(plain, tag, source) }
    }

    #[inline(never)]
    fn find_special(&self, plain: Option<PostedId<R>>, tag: u64, source: Source) -> Option<PostedId<R>> {
        let number = |id: &PostedId<R>| self.nodes[id.slot()].number;
        let exact = plain.into_iter().chain(self.exact.first((tag, source))).min_by_key(number);
        let limit = exact.as_ref().map_or(u64::MAX, number);
        std::iter::successors(self.wildcards.first, |id| self.nodes[id.slot()].next)
            .take_while(|id| number(id) < limit)
            .find(|id| self.nodes[id.slot()].pattern.fits(tag, source))
            .or(exact)
    }

    #[inline(always)]
    pub(crate) fn get(&self, id: PostedId<R>) -> &R {
        &self.nodes[id.slot()].receive
    }

    /// Finds and unposts the receive for a message, unless `accept` turns that receive down.
    #[inline(always)]
    pub(crate) fn remove_match(
        &mut self,
        tag: u64,
        source: Source,
        accept: impl FnOnce(&R) -> bool,
    ) -> Option<(&mut R, Source)> {
        if self.special > 0 || self.exact.hot((tag, ANY)).is_none() {
            return self.remove_any_match(tag, source, accept);
        }
        self.remove_again(tag, accept).map(|receive| (receive, ANY))
    }

    /// As [`remove_match`](Self::remove_match), if that needs neither a search nor the hash table.
    #[inline(always)]
    pub(crate) fn remove_again(&mut self, tag: u64, accept: impl FnOnce(&R) -> bool) -> Option<&mut R> {
        let chain = self.exact.hot((tag, ANY)).filter(|_| self.special == 0)?;
        let id = chain.first?;
        let node = self.nodes.get_mut(id.slot()).filter(|node| accept(&node.receive))?;
        chain.first = node.next;
        if node.next.is_none() {
            chain.last = None;
        }
        self.len -= 1;
        (node.next, node.number) = (self.free.replace(id), 0);
        Some(&mut node.receive)
    }

    #[inline(never)]
    fn remove_any_match(
        &mut self,
        tag: u64,
        source: Source,
        accept: impl FnOnce(&R) -> bool,
    ) -> Option<(&mut R, Source)> {
        self.find(tag, source).filter(|id| accept(self.get(*id))).map(|id| self.remove(id))
    }

    /// Unposts a receive, which the caller must leave empty. Also returns the source that it asked for.
    #[inline(always)]
    pub(crate) fn remove(&mut self, id: PostedId<R>) -> (&mut R, Source) {
        let Node { pattern, next, .. } = self.nodes[id.slot()];
        let chain = if pattern.ignore == 0 {
            self.exact.entry((pattern.tag, pattern.source))
        } else {
            &mut self.wildcards
        };
        let mut before = None;
        if chain.first == Some(id) {
            chain.first = next;
        } else {
            before = Self::bypass(&mut self.nodes, chain.first, id);
        }
        if next.is_none() {
            chain.last = before;
        }
        self.special -= usize::from(pattern.ignore != 0 || pattern.source != ANY);
        self.len -= 1;
        let node = &mut self.nodes[id.slot()];
        (node.next, node.number) = (self.free.replace(id), 0);
        (&mut node.receive, pattern.source)
    }

    /// Links the node before `id` to the one after it, and returns the one before.
    #[inline(never)]
    fn bypass(nodes: &mut [Node<R>], first: Option<PostedId<R>>, id: PostedId<R>) -> Option<PostedId<R>> {
        let next = |node: &PostedId<R>| nodes[node.slot()].next;
        let (before, after) =
            (std::iter::successors(first, next).find(|node| next(node) == Some(id))?, next(&id));
        nodes[before.slot()].next = after;
        Some(before)
    }

    /// The receives that pass `test`, oldest first.
    pub(crate) fn select(&self, test: impl Fn(&R, Source) -> bool) -> Vec<PostedId<R>> {
        let passes = |node: &Node<R>| node.number != 0 && test(&node.receive, node.pattern.source);
        let mut ids: Vec<_> = (1..)
            .zip(&self.nodes)
            .filter(|(_, node)| passes(node))
            .filter_map(|(number, _)| Id::new(number))
            .collect();
        ids.sort_unstable_by_key(|id| self.nodes[id.slot()].number);
        ids
    }
}
