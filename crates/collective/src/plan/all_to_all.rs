//! All-to-all: straight to each rank, or for short blocks among many ranks by Bruck's algorithm.

use super::{AT_ONCE, Blocks, Plan, Span, Team};

/// Below this many bytes, a block is forwarded, which takes ⌈log2 size⌉ messages in place of size - 1.
const FORWARDED: usize = 256;
/// Up to this many ranks, that saves too few.
const FEW: usize = 8;

impl Plan {
    pub(super) fn all_to_all(&mut self, team: Team, block: usize, input: Span, output: Span) {
        let (input, output) = (Blocks::even(input, team.size, block), Blocks::even(output, team.size, block));
        if block < FORWARDED && team.size > FEW {
            return self.forward(team, block, input, output);
        }
        for distance in 1..team.size {
            let (ahead, behind) =
                ((team.me + distance) % team.size, (team.me + team.size - distance) % team.size);
            self.send(team.rank(ahead), input.one(ahead));
            self.recv(team.rank(behind), output.one(behind));
            if distance.is_multiple_of(AT_ONCE) {
                self.wait();
            }
        }
        self.copy(output.one(team.me), input.one(team.me));
        self.wait();
    }

    /// Slot `d` holds the block that goes `d` ranks ahead. It makes one hop for each bit of `d`.
    fn forward(&mut self, team: Team, block: usize, input: Blocks, output: Blocks) {
        let slots = self.reserve(team.size * block);
        let (outgoing, incoming) = (self.reserve(team.size / 2 * block), self.reserve(team.size / 2 * block));
        let mut filled = 0;
        for span in input.spans(team.me, team.size) {
            self.copy(slots.part(filled, span.len), span);
            filled += span.len;
        }
        for hop in (0..team.size.next_power_of_two().ilog2()).map(|bit| 1 << bit) {
            // Each run of slots with this bit, and its offset in the message.
            let runs = (hop..team.size).step_by(2 * hop).enumerate().map(|(run, first)| {
                (slots.part(first * block, hop.min(team.size - first) * block), run * hop * block)
            });
            let len = runs.clone().map(|(run, _)| run.len).sum();
            runs.clone().for_each(|(run, offset)| self.copy(outgoing.part(offset, run.len), run));
            self.send(team.rank(team.me + hop), outgoing.part(0, len));
            self.recv(team.rank(team.me + team.size - hop), incoming.part(0, len));
            self.wait();
            runs.for_each(|(run, offset)| self.copy(run, incoming.part(offset, run.len)));
        }
        for distance in 0..team.size {
            self.copy(
                output.one((team.me + team.size - distance) % team.size),
                slots.part(distance * block, block),
            );
        }
    }
}
