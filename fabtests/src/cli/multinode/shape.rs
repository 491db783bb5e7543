//! Who sends to whom in each pattern.

/// The most peers that a rank sends to, or hears from, at once. It bounds memory in a job of any size.
pub const FAN: usize = 16;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Shape {
    Ring,
    AllToAll,
    Gather,
    Broadcast,
}

/// One rank's part in a step that all ranks take together.
#[derive(Debug, Default)]
pub struct Step {
    pub to: Vec<usize>,
    pub from: Vec<usize>,
}

impl Shape {
    pub const ALL: [Self; 4] = [Self::Ring, Self::AllToAll, Self::Gather, Self::Broadcast];

    pub fn name(self) -> &'static str {
        match self {
            Self::Ring => "ring",
            Self::AllToAll => "all_to_all",
            Self::Gather => "gather",
            Self::Broadcast => "broadcast",
        }
    }

    /// Rank 0 is the root. Every pattern but the ring pairs a rank with itself too.
    pub fn steps(self, rank: usize, size: usize) -> impl Iterator<Item = Step> {
        let spread = if self == Self::Ring { 1 } else { size };
        (0..spread).step_by(FAN).map(move |first| {
            let some = first..spread.min(first + FAN);
            let (above, below) = (|by: usize| (rank + by) % size, |by: usize| (rank + size - by) % size);
            let root = Vec::from_iter(some.contains(&rank).then_some(0));
            let leaves = if rank == 0 { some.clone().collect() } else { Vec::new() };
            match self {
                Self::Ring => Step { to: vec![above(1)], from: vec![below(1)] },
                Self::AllToAll => {
                    Step { to: some.clone().map(above).collect(), from: some.map(below).collect() }
                }
                Self::Gather => Step { to: root, from: leaves },
                Self::Broadcast => Step { to: leaves, from: root },
            }
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn both_ends_of_each_pair_meet_in_one_step_and_every_pair_is_there() {
        for (shape, size) in
            Shape::ALL.into_iter().flat_map(|shape| [1, 2, 16, 17, 50].map(|size| (shape, size)))
        {
            let (mut sent, mut heard) = (Vec::new(), Vec::new());
            for rank in 0..size {
                for (index, step) in shape.steps(rank, size).enumerate() {
                    assert!(step.to.len() <= FAN && step.from.len() <= FAN);
                    sent.extend(step.to.iter().map(|to| (rank, *to, index)));
                    heard.extend(step.from.iter().map(|from| (*from, rank, index)));
                }
            }
            sent.sort();
            heard.sort();
            assert_eq!(sent, heard, "{shape:?} of {size}");
            let belongs = |&(from, to): &(usize, usize)| match shape {
                Shape::Ring => to == (from + 1) % size,
                Shape::AllToAll => true,
                Shape::Gather => to == 0,
                Shape::Broadcast => from == 0,
            };
            let wanted = (0..size).flat_map(|from| (0..size).map(move |to| (from, to))).filter(belongs);
            assert!(sent.iter().map(|(from, to, _)| (*from, *to)).eq(wanted), "{shape:?} of {size}");
        }
    }
}
