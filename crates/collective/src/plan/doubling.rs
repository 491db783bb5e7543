//! Allreduce by recursive doubling, which takes the fewest rounds.
//!
//! Partners combine the same two arrays, so they hold the same bits after each round.

use super::{Plan, Span, Team};

impl Plan {
    pub(super) fn double(&mut self, team: Team, input: Span, output: Span) {
        // The members beyond a power of two each leave their part to one below it.
        let core = 1 << team.size.ilog2();
        if team.me >= core {
            self.send(team.rank(team.me - core), input);
            self.wait();
            self.recv(team.rank(team.me - core), output);
            return self.wait();
        }
        let extra = (team.me + core < team.size).then(|| team.rank(team.me + core));
        let spare = if team.size > 1 { self.reserve(input.len) } else { Span::EMPTY };
        let mut partial = input;
        if let Some(extra) = extra {
            self.absorb(extra, partial, output, spare);
            partial = output;
        }
        for round in 0..core.ilog2() {
            let partner = team.rank(team.me ^ 1 << round);
            self.send(partner, partial);
            self.absorb(partner, partial, output, spare);
            partial = output;
        }
        self.copy(output, partial);
        if let Some(extra) = extra {
            self.send(extra, output);
            self.wait();
        }
    }
}
