//! An operation as a value, to be posted later.

use crate::{Atomic, AtomicOp, Datatype, Memory, RecvOptions, RmaOptions, SendOptions};

/// What [`Endpoint::trigger`](crate::Endpoint::trigger) starts. Each kind has the arguments of the method of its name.
#[derive(Debug)]
#[non_exhaustive]
pub enum Post {
    /// A send. Its bytes are read when it starts.
    Send(Memory, SendOptions),
    /// A receive.
    Recv(Memory, RecvOptions),
    /// An RMA read of so many bytes.
    Read(Memory, usize, RmaOptions),
    /// An RMA write. Its bytes are read when it starts.
    Write(Memory, RmaOptions),
    /// See [`Post::atomic`].
    #[non_exhaustive]
    Atomic {
        /// What to do.
        op: AtomicOp,
        /// The type of the elements.
        datatype: Datatype,
        /// A copy of the operands.
        operands: Vec<u8>,
        /// A copy of the values to compare with.
        compare: Vec<u8>,
        /// Where the elements go, if it fetches them.
        result: Option<Memory>,
        /// Where it applies.
        options: RmaOptions,
    },
}

impl Post {
    /// An atomic operation, which fetches if it has a `result`. Its values are copied now.
    pub fn atomic(atomic: &Atomic<'_>, result: Option<Memory>, options: &RmaOptions) -> Self {
        let Atomic { op, datatype, operands, compare } = *atomic;
        Self::Atomic {
            op,
            datatype,
            operands: operands.into(),
            compare: compare.into(),
            result,
            options: *options,
        }
    }

    /// What comes back in its completion.
    pub fn context(&self) -> u64 {
        match self {
            Self::Send(_, options) => options.context,
            Self::Recv(_, options) => options.context,
            Self::Read(_, _, options) | Self::Write(_, options) | Self::Atomic { options, .. } => {
                options.context
            }
        }
    }

    /// Its memory.
    pub fn into_memory(self) -> Memory {
        match self {
            Self::Send(memory, _)
            | Self::Recv(memory, _)
            | Self::Read(memory, ..)
            | Self::Write(memory, _) => memory,
            Self::Atomic { result, .. } => result.unwrap_or_else(Memory::empty),
        }
    }
}
