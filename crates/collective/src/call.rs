//! The collective calls, and the memory that each takes.

use crate::Reduction;

/// What the ranks do together. It works on *blocks*, whose length all ranks agree on.
///
/// Where there is a block for each rank, they lie in rank order.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Call {
    /// Ends once all have entered it.
    Barrier,
    /// Copies the root's output block to every other output. It has no input.
    Broadcast {
        /// The rank that has the block.
        root: usize,
    },
    /// Combines the input blocks in the root's output.
    Reduce {
        /// The rank that gets the result.
        root: usize,
        /// How to combine.
        reduction: Reduction,
    },
    /// Combines the input blocks in every output, with the same bits in each.
    Allreduce(Reduction),
    /// Puts every input block in the root's output.
    Gather {
        /// The rank that gets the blocks.
        root: usize,
    },
    /// Gives each rank its block of the root's input.
    Scatter {
        /// The rank that has the blocks.
        root: usize,
    },
    /// Puts every input block in every output.
    AllGather,
    /// Combines the inputs, which have a block for each rank, and gives each rank its block of the result.
    ReduceScatter(Reduction),
    /// Block `j` of rank `i`'s input becomes block `i` of rank `j`'s output.
    AllToAll,
}

impl Call {
    /// How many blocks the input and the output have, on `rank` among `size`.
    #[inline]
    pub fn blocks(self, rank: usize, size: usize) -> (usize, usize) {
        let at_root = |blocks| if self.root() == Some(rank) { blocks } else { 0 };
        match self {
            Self::Barrier => (0, 0),
            Self::Broadcast { .. } => (0, 1),
            Self::Reduce { .. } => (1, at_root(1)),
            Self::Allreduce(_) => (1, 1),
            Self::Gather { .. } => (1, at_root(size)),
            Self::Scatter { .. } => (at_root(size), 1),
            Self::AllGather => (1, size),
            Self::ReduceScatter(_) => (size, 1),
            Self::AllToAll => (size, size),
        }
    }

    #[inline]
    pub(crate) fn root(self) -> Option<usize> {
        match self {
            Self::Broadcast { root }
            | Self::Reduce { root, .. }
            | Self::Gather { root }
            | Self::Scatter { root } => Some(root),
            _ => None,
        }
    }

    #[inline]
    pub(crate) fn reduction(self) -> Option<Reduction> {
        match self {
            Self::Reduce { reduction, .. } | Self::Allreduce(reduction) | Self::ReduceScatter(reduction) => {
                Some(reduction)
            }
            _ => None,
        }
    }

    /// Tells the kinds apart in a stamp.
    pub(crate) fn number(self) -> u64 {
        match self {
            Self::Barrier => 0,
            Self::Broadcast { .. } => 1,
            Self::Reduce { .. } => 2,
            Self::Allreduce(_) => 3,
            Self::Gather { .. } => 4,
            Self::Scatter { .. } => 5,
            Self::AllGather => 6,
            Self::ReduceScatter(_) => 7,
            Self::AllToAll => 8,
        }
    }
}
