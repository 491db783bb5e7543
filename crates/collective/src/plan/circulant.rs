//! The algorithms in which every member talks to those a *skip* ahead and behind, wrapping round.
//!
//! The skips are the team's size halved again and again, rounding up. For any size, that takes ⌈log2 size⌉ rounds, and
//! each member sends size - 1 blocks. A block is finished on one member, so all get the same bits.

use super::{Blocks, Plan, Span, Team};

/// The skip and the number of blocks of each round, from the longest skip down.
fn rounds(size: usize) -> impl DoubleEndedIterator<Item = (usize, usize)> {
    (0..size.next_power_of_two().ilog2()).map(move |round| {
        let held = size.div_ceil(1 << round);
        (held.div_ceil(2), held / 2)
    })
}

impl Plan {
    /// A barrier.
    pub(super) fn disseminate(&mut self, team: Team) {
        for (skip, _) in rounds(team.size).rev() {
            self.send(team.rank(team.me + team.size - skip), Span::EMPTY);
            self.recv(team.rank(team.me + skip), Span::EMPTY);
            self.wait();
        }
    }

    /// Each member starts with its own block in place. Nothing is sent to `has_all`.
    pub(super) fn all_gather(&mut self, team: Team, blocks: Blocks, has_all: Option<usize>) {
        for (skip, count) in rounds(team.size).rev() {
            let (behind, ahead) = ((team.me + team.size - skip) % team.size, team.me + skip);
            if has_all != Some(behind) {
                blocks.spans(team.me, count).for_each(|span| self.send(team.rank(behind), span));
            }
            if has_all != Some(team.me) {
                blocks.spans(ahead, count).for_each(|span| self.recv(team.rank(ahead), span));
            }
            self.wait();
        }
    }

    /// Combines this member's block of every `input` in `result`. `work` may be the input, and may hold the result.
    pub(super) fn reduce_scatter(&mut self, team: Team, input: Span, work: Blocks, result: Span) {
        let mut held = work.of(input);
        if team.size == 1 {
            return self.copy(result, input);
        }
        for (skip, count) in rounds(team.size) {
            let (behind, ahead) = (team.rank(team.me + team.size - skip), team.me + skip);
            held.spans(ahead, count).for_each(|span| self.send(team.rank(ahead), span));
            let mut combine = [(Span::EMPTY, Span::EMPTY); 2];
            let pairs = held.spans(team.me, count).zip(work.spans(team.me, count));
            for ((own, into), combine) in pairs.zip(&mut combine) {
                let into = if skip == 1 { result } else { into };
                let landing = if own == into { self.reserve(own.len) } else { into };
                self.recv(behind, landing);
                *combine = (into, if own == into { landing } else { own });
            }
            if skip > count {
                self.copy(work.one((team.me + count) % team.size), held.one((team.me + count) % team.size));
            }
            self.wait();
            combine.into_iter().for_each(|(into, from)| self.combine(into, from));
            held = work;
        }
    }
}
