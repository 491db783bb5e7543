//! The algorithms with a root. A member's *place* counts from the root, and a subtree has consecutive places.

use std::ops::Range;

use super::{AT_ONCE, Blocks, Plan, Span, Team};

#[derive(Clone, Copy)]
pub(super) struct Tree<'a> {
    pub team: Team<'a>,
    pub root: usize,
    /// Every member is a child of the root. Otherwise the tree is binomial.
    star: bool,
}

/// A subtree: the rank at its top, that one's index in the team, and the number of its members.
#[derive(Clone, Copy)]
struct Branch {
    rank: usize,
    first: usize,
    count: usize,
}

impl<'a> Tree<'a> {
    pub fn binomial(team: Team<'a>, root: usize) -> Self {
        Self { team, root, star: false }
    }

    pub fn star(team: Team<'a>, root: usize) -> Self {
        Self { team, root, star: true }
    }

    fn place(self) -> usize {
        (self.team.me + self.team.size - self.root) % self.team.size
    }

    fn branch(self, place: usize) -> Branch {
        let most = match place {
            0 => self.team.size,
            _ if self.star => 1,
            _ => 1 << place.trailing_zeros(),
        };
        let first = (self.root + place) % self.team.size;
        Branch { rank: self.team.rank(first), first, count: most.min(self.team.size - place) }
    }

    fn own(self) -> Branch {
        self.branch(self.place())
    }

    fn parent(self) -> Option<usize> {
        let place = self.place();
        (place > 0).then(|| self.branch(if self.star { 0 } else { place & (place - 1) }).rank)
    }

    /// The nearest first.
    fn children(self) -> impl DoubleEndedIterator<Item = Branch> {
        let members = self.own().count;
        let count = if self.star { members - 1 } else { members.next_power_of_two().ilog2() as usize };
        (0..count)
            .map(move |child| self.branch(self.place() + if self.star { child + 1 } else { 1 << child }))
    }
}

/// Where a member keeps the blocks of its subtree.
#[derive(Clone, Copy)]
struct Store<'a> {
    blocks: Blocks<'a>,
    span: Span,
    /// The byte of the whole that `span` starts with, and how many follow before it wraps round.
    start: usize,
    before_wrap: usize,
}

impl Store<'_> {
    fn span(self, bytes: Range<usize>) -> Span {
        let offset = bytes.start.checked_sub(self.start).unwrap_or(self.before_wrap + bytes.start);
        self.span.part(offset, bytes.len())
    }

    fn spans(self, branch: Branch) -> impl Iterator<Item = Span> {
        self.blocks.ranges(branch.first, branch.count).map(move |bytes| self.span(bytes))
    }

    fn top(self, branch: Branch) -> Span {
        self.spans(branch).next().map_or(Span::EMPTY, |span| {
            span.part(0, self.blocks.ranges(branch.first, 1).map(|bytes| bytes.len()).sum())
        })
    }
}

impl Plan {
    /// The root learns that all have come this far.
    pub(super) fn fan_in(&mut self, tree: Tree) {
        tree.children().for_each(|child| self.recv(child.rank, Span::EMPTY));
        self.wait();
        tree.parent().inspect(|parent| self.send(*parent, Span::EMPTY));
    }

    /// As [`fan_in`](Self::fan_in), before data goes down the same tree. The child that is served first knows about its
    /// own subtree, so the root need not hear from it before it sends.
    pub(super) fn fan_in_before_data(&mut self, tree: Tree) {
        if tree.parent().is_some() {
            return self.fan_in(tree);
        }
        let mut children = tree.children();
        let farthest = children.next_back();
        children.for_each(|child| self.recv(child.rank, Span::EMPTY));
        self.wait();
        farthest.inspect(|child| self.recv(child.rank, Span::EMPTY));
    }

    pub(super) fn fan_out(&mut self, tree: Tree, data: Span) {
        if let Some(parent) = tree.parent() {
            self.recv(parent, data);
            self.wait();
        }
        for child in tree.children().rev() {
            self.send(child.rank, data);
            self.wait();
        }
    }

    /// Gives where this member's subtree is combined.
    pub(super) fn reduce_up(&mut self, tree: Tree, input: Span, work: Span) -> Span {
        let mut partial = input;
        let spare = if tree.own().count > 1 { self.reserve(input.len) } else { Span::EMPTY };
        for child in tree.children() {
            self.absorb(child.rank, partial, work, spare);
            partial = work;
        }
        if let Some(parent) = tree.parent() {
            self.send(parent, partial);
            self.wait();
        }
        partial
    }

    /// A leaf needs only `own`, and a member without room for all the blocks uses scratch memory.
    fn store<'a>(&mut self, tree: Tree, blocks: Blocks<'a>, own: Span) -> Store<'a> {
        let Branch { first, count, .. } = tree.own();
        let ranges = blocks.ranges(first, count);
        let head = ranges.clone().next().unwrap_or_default();
        let span = match count {
            1 if tree.parent().is_some() => own,
            _ if blocks.is_whole() => return Store { blocks, span: blocks.span, start: 0, before_wrap: 0 },
            _ => self.reserve(ranges.map(|bytes| bytes.len()).sum()),
        };
        Store { blocks, span, start: head.start, before_wrap: head.len() }
    }

    /// Brings each member's `own` to the root's `blocks`.
    pub(super) fn gather(&mut self, tree: Tree, blocks: Blocks, own: Span) {
        let store = self.store(tree, blocks, own);
        for child in tree.children() {
            store.spans(child).for_each(|span| self.recv(child.rank, span));
        }
        self.copy(store.top(tree.own()), own);
        self.wait();
        if let Some(parent) = tree.parent() {
            store.spans(tree.own()).for_each(|span| self.send(parent, span));
            self.wait();
        }
    }

    /// Brings the root's `blocks` to each member's `own`.
    pub(super) fn scatter(&mut self, tree: Tree, blocks: Blocks, own: Span) {
        let store = self.store(tree, blocks, own);
        if let Some(parent) = tree.parent() {
            store.spans(tree.own()).for_each(|span| self.recv(parent, span));
            self.wait();
        }
        for (served, child) in (1_usize..).zip(tree.children().rev()) {
            store.spans(child).for_each(|span| self.send(child.rank, span));
            if !tree.star || served.is_multiple_of(AT_ONCE) {
                self.wait();
            }
        }
        self.copy(own, store.top(tree.own()));
        self.wait();
    }
}
