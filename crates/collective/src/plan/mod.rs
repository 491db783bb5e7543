//! Turning a call into one rank's steps. This file picks the algorithms, by length and by host.
//!
//! Two ranks plan their messages to each other in the same order and with the same lengths. No step writes the input,
//! and a [`Step::Wait`] comes between a transfer and any step that conflicts with it.

mod all_to_all;
mod circulant;
mod doubling;
mod ranks;
mod span;
mod tree;

pub(crate) use ranks::Hosts;
use ranks::Team;
use span::Blocks;
pub(crate) use span::{Area, Span};
use tree::Tree;

use crate::Call;

/// From this many bytes, a reduction or a broadcast is cut into a block for each rank. That moves the fewest bytes, in
/// twice the rounds.
const LONG: usize = 32 << 10;
/// From this many bytes, a block goes straight to its rank, and through no other.
const DIRECT: usize = 2 << 10;
/// Ranks that share memory cut a long reduction into slices with about this many bytes for each. Then no message waits for
/// its receive, and a block is still in the cache when it is combined and passed on.
const SLICE_BLOCK: usize = 64 << 10;
/// The first round sends half a slice in one message.
const SLICE_BLOCKS: usize = 4;
/// How many ranks one rank sends to at once, where it sends to all.
const AT_ONCE: usize = 16;

#[derive(Clone, Copy, Debug)]
pub(crate) enum Step {
    Send(usize, Span),
    Recv(usize, Span),
    /// For every transfer so far.
    Wait,
    Copy {
        into: Span,
        from: Span,
    },
    Combine {
        into: Span,
        from: Span,
    },
}

/// All that a plan depends on, besides the group.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Shape {
    pub call: Call,
    pub block: usize,
    pub in_place: bool,
}

#[derive(Debug, Default)]
pub(crate) struct Plan {
    steps: Vec<Step>,
    /// The scratch memory that is in use at the last step, and at any.
    reserved: usize,
    scratch: usize,
    /// No cut falls inside this many bytes.
    element: usize,
}

impl Plan {
    #[inline]
    pub fn steps(&self) -> &[Step] {
        &self.steps
    }

    #[inline]
    pub fn scratch(&self) -> usize {
        self.scratch
    }

    pub fn make(&mut self, hosts: &Hosts, Shape { call, block, in_place }: Shape) {
        self.steps.clear();
        self.reserved = 0;
        self.scratch = 0;
        self.element = call.reduction().map_or(1, |reduction| reduction.element_size());
        let all = hosts.all();
        let (inputs, outputs) = call.blocks(all.me, all.size);
        let output = Span::whole(Area::Output, outputs * block);
        let input = match in_place && inputs == outputs {
            true => output,
            false => Span::whole(Area::Input, inputs * block),
        };
        let root = call.root().unwrap_or(0);
        let (local, leaders) = hosts.levels(root);
        let by_host = leaders.map(|leaders| Tree::binomial(leaders, hosts.host_of(root)));
        let on_host = Tree::binomial(local, local.index_of(root).unwrap_or(0));
        let by_rank = if block < DIRECT { Tree::binomial(all, root) } else { Tree::star(all, root) };
        match call {
            Call::Barrier => {
                self.fan_in(on_host);
                leaders.inspect(|leaders| self.disseminate(*leaders));
                self.fan_out(on_host, Span::EMPTY);
            }
            Call::Broadcast { .. } => {
                self.fan_in(on_host);
                if let Some(by_host) = by_host {
                    self.fan_in_before_data(by_host);
                    self.broadcast(by_host, output);
                }
                self.broadcast(on_host, output);
            }
            Call::Reduce { .. } => {
                let work = if all.me == root { output } else { self.reserve(block) };
                let partial = self.reduce(on_host, input, work);
                if let Some(by_host) = by_host {
                    let result = self.reduce(by_host, partial, work);
                    if all.me == root {
                        self.copy(output, result);
                    }
                    self.fan_out(by_host, Span::EMPTY);
                }
                self.fan_out(on_host, Span::EMPTY);
            }
            Call::Allreduce(_) => {
                let partial = self.reduce(on_host, input, output);
                leaders.inspect(|leaders| self.allreduce(*leaders, partial, output));
                self.broadcast(on_host, output);
            }
            Call::Gather { .. } => {
                self.gather(by_rank, Blocks::even(output, all.size, block), input);
                self.fan_out(Tree::binomial(all, root), Span::EMPTY);
            }
            Call::Scatter { .. } => {
                self.fan_in(Tree::binomial(all, root));
                self.scatter(by_rank, Blocks::even(input, all.size, block), output);
            }
            Call::AllGather => self.all_gather_by_host(hosts, block, input, output),
            Call::ReduceScatter(_) => self.reduce_scatter_by_host(hosts, block, input, output),
            Call::AllToAll => self.all_to_all(all, block, input, output),
        }
    }

    fn all_gather_by_host(&mut self, hosts: &Hosts, block: usize, input: Span, output: Span) {
        let (local, leaders, starts) = hosts.consecutive_levels();
        let on_host = Tree::binomial(local, 0);
        let own = output.part(local.rank(0) * block, local.size * block);
        self.gather(on_host, Blocks::even(own, local.size, block), input);
        if let Some(leaders) = leaders {
            self.all_gather(leaders, Blocks::runs(output, leaders.size, block, starts), None);
        }
        self.broadcast(on_host, output);
    }

    fn reduce_scatter_by_host(&mut self, hosts: &Hosts, block: usize, input: Span, output: Span) {
        let (local, leaders, starts) = hosts.consecutive_levels();
        let on_host = Tree::binomial(local, 0);
        // Among two, the one round goes straight into the output.
        let work = if hosts.size() > 2 { self.reserve(input.len) } else { input };
        let partial = self.reduce(on_host, input, work);
        let own = if local.size == 1 { output } else { work.part(local.rank(0) * block, local.size * block) };
        if let Some(leaders) = leaders {
            self.reduce_scatter(leaders, partial, Blocks::runs(work, leaders.size, block, starts), own);
        }
        self.scatter(on_host, Blocks::even(own, local.size, block), output);
    }

    fn broadcast(&mut self, tree: Tree, data: Span) {
        if data.len < LONG || tree.team.size <= 2 {
            return self.fan_out(tree, data);
        }
        let blocks = Blocks::cut(data, tree.team.size, self.element);
        self.scatter(tree, blocks, blocks.one(tree.team.me));
        self.all_gather(tree.team, blocks, Some(tree.root));
    }

    /// Gives where the root has the result: in `work`, or in `input` if it is alone.
    fn reduce(&mut self, tree: Tree, input: Span, work: Span) -> Span {
        if input.len < LONG || tree.team.size == 1 {
            return self.reduce_up(tree, input, work);
        }
        self.reduce_in_blocks(tree.team, input, work, |plan, blocks| {
            plan.gather(tree, blocks, blocks.one(tree.team.me))
        });
        work
    }

    fn allreduce(&mut self, team: Team, input: Span, output: Span) {
        if input.len < LONG {
            return self.double(team, input, output);
        }
        self.reduce_in_blocks(team, input, output, |plan, blocks| plan.all_gather(team, blocks, None));
    }

    /// For each slice, leaves every member with its block of the result in `work`, and has `spread` go on from there.
    fn reduce_in_blocks(&mut self, team: Team, input: Span, work: Span, spread: impl Fn(&mut Self, Blocks)) {
        let slice = if team.near { SLICE_BLOCK * team.size.min(SLICE_BLOCKS) } else { input.len };
        let reserved = self.reserved;
        for offset in (0..input.len).step_by(slice) {
            let len = slice.min(input.len - offset);
            let blocks = Blocks::cut(work.part(offset, len), team.size, self.element);
            self.reduce_scatter(team, input.part(offset, len), blocks, blocks.one(team.me));
            spread(self, blocks);
            self.reserved = reserved;
        }
    }

    fn reserve(&mut self, len: usize) -> Span {
        let offset = self.reserved.next_multiple_of(64);
        self.reserved = offset + len;
        self.scratch = self.scratch.max(self.reserved);
        Span { area: Area::Scratch, offset, len }
    }

    fn send(&mut self, rank: usize, span: Span) {
        self.steps.push(Step::Send(rank, span));
    }

    /// It goes ahead of the sends just before it. A rank then polls right after its last send, and so before its peer's
    /// next message can come and find no receive.
    fn recv(&mut self, rank: usize, span: Span) {
        assert!(span.area != Area::Input || span.len == 0);
        let sends = self.steps.iter().rev().take_while(|step| matches!(step, Step::Send(..))).count();
        self.steps.insert(self.steps.len() - sends, Step::Recv(rank, span));
    }

    fn wait(&mut self) {
        if !matches!(self.steps.last(), None | Some(Step::Wait)) {
            self.steps.push(Step::Wait);
        }
    }

    fn copy(&mut self, into: Span, from: Span) {
        if into != from && into.len > 0 {
            assert!(into.can_take(from));
            self.steps.push(Step::Copy { into, from });
        }
    }

    fn combine(&mut self, into: Span, from: Span) {
        if into.len > 0 {
            assert!(into.can_take(from));
            self.steps.push(Step::Combine { into, from });
        }
    }

    /// Receives from `rank`, and leaves that combined with `own` in `result`. `spare` is used if those two are one.
    fn absorb(&mut self, rank: usize, own: Span, result: Span, spare: Span) {
        let (landing, other) = if own == result { (spare, spare) } else { (result, own) };
        self.recv(rank, landing);
        self.wait();
        self.combine(result, other);
    }
}
