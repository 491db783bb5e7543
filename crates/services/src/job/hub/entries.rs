//! The record of each operation that has a key, from its post until its result is taken.
//!
//! A record is written field by field where it lies. Moving one whole would stall on the stores that had just filled it.

use std::sync::Arc;

use ferrofab::{Error, Fault, Memory};

use super::directory::Members;

/// Names an entry, and never a later one in its place. It is the context of the post, and its top bit is clear.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Key(pub u64);

impl Key {
    /// Of no entry.
    pub const NONE: Self = Self(u32::MAX as u64);

    #[inline]
    fn index(self) -> usize {
        self.0 as u32 as usize
    }
}

/// Who gets the result.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Owner {
    /// Whoever has the key.
    Caller,
    Nobody,
    /// The groups, since it receives their notices.
    Notices,
}

/// What an operation does with the other side, whose rank is the job's.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Party {
    To(usize),
    /// By an RMA read.
    ReadFrom(usize),
    From(usize),
    /// A receive from any source, or work that is no post.
    Any,
}

impl Party {
    #[inline]
    pub fn rank(self) -> Option<usize> {
        match self {
            Self::To(rank) | Self::ReadFrom(rank) | Self::From(rank) => Some(rank),
            Self::Any => None,
        }
    }

    /// Posts in one lane keep their order. Each destination has one, and all receives share one.
    #[inline]
    pub fn lane(self) -> Option<usize> {
        self.rank().filter(|_| !matches!(self, Self::From(_)))
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Stage {
    Free,
    Open,
    Ended,
}

pub struct Entry {
    key: Key,
    pub stage: Stage,
    pub owner: Owner,
    /// A receive from any source ends with its sender here, or with the rank whose loss has failed it.
    pub party: Party,
    pub len: usize,
    pub tag: u64,
    pub memory: Memory,
    pub rare: Option<Box<Rare>>,
}

/// What most entries do without.
#[derive(Default)]
pub struct Rare {
    /// For a receive from any source: the ranks whose loss fails it.
    pub senders: Option<Arc<Members>>,
    /// Once it is cancelled: the rank to blame, and the fault to give.
    pub cancelled: Option<(Option<usize>, Fault)>,
    pub backlogged: bool,
    pub error: Option<Error>,
}

impl Entry {
    #[inline]
    pub fn error(&self) -> Option<&Error> {
        self.rare.as_ref()?.error.as_ref()
    }

    pub fn rare(&mut self) -> &mut Rare {
        self.rare.get_or_insert_default()
    }
}

#[derive(Default)]
pub struct Entries {
    /// A free one has the key of its next use, no memory and nothing rare.
    slots: Vec<Entry>,
    free: Vec<u32>,
}

impl Entries {
    #[inline(always)]
    pub fn open(&mut self, owner: Owner, party: Party) -> Key {
        let index = self.free.pop().map_or_else(|| self.grow(), |index| index as usize);
        let entry = &mut self.slots[index];
        entry.stage = Stage::Open;
        entry.owner = owner;
        entry.party = party;
        entry.key
    }

    #[cold]
    fn grow(&mut self) -> usize {
        let index = self.slots.len();
        assert!(index < Key::NONE.index(), "too many operations");
        self.slots.push(Entry {
            key: Key(index as u64),
            stage: Stage::Free,
            owner: Owner::Nobody,
            party: Party::Any,
            len: 0,
            tag: 0,
            memory: Memory::empty(),
            rare: None,
        });
        index
    }

    #[inline(always)]
    pub fn get(&self, key: Key, stage: Stage) -> Option<&Entry> {
        self.slots.get(key.index()).filter(|entry| entry.key == key && entry.stage == stage)
    }

    #[inline(always)]
    pub fn get_mut(&mut self, key: Key, stage: Stage) -> Option<&mut Entry> {
        self.slots.get_mut(key.index()).filter(|entry| entry.key == key && entry.stage == stage)
    }

    #[inline(always)]
    pub fn remove(&mut self, key: Key, stage: Stage) {
        let Some(entry) = self.get_mut(key, stage) else { return };
        entry.key = Key((key.0 + (1 << 32)) & u64::MAX >> 1);
        entry.stage = Stage::Free;
        entry.memory = Memory::empty();
        entry.rare = None;
        self.free.push(key.index() as u32);
    }

    pub fn open_ones(&self) -> impl Iterator<Item = (Key, &Entry)> {
        self.slots.iter().filter(|entry| entry.stage == Stage::Open).map(|entry| (entry.key, entry))
    }
}
