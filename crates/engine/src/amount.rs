//! The unit of credit and of budgets.

use std::ops::{Add, Sub};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Amount {
    pub(crate) messages: usize,
    pub(crate) bytes: usize,
}

impl Amount {
    pub(crate) const ZERO: Self = Self { messages: 0, bytes: 0 };

    #[inline(always)]
    pub(crate) fn message(bytes: usize) -> Self {
        Self { messages: 1, bytes }
    }

    /// By how much it exceeds `other`, in messages and in bytes.
    pub(crate) fn beyond(self, other: Self) -> Self {
        Self {
            messages: self.messages.saturating_sub(other.messages),
            bytes: self.bytes.saturating_sub(other.bytes),
        }
    }

    #[inline(always)]
    pub(crate) fn covers(self, cost: Self) -> bool {
        self.messages >= cost.messages && self.bytes >= cost.bytes
    }
}

impl Add for Amount {
    type Output = Self;

    #[inline(always)]
    fn add(self, other: Self) -> Self {
        Self { messages: self.messages + other.messages, bytes: self.bytes + other.bytes }
    }
}

impl Sub for Amount {
    type Output = Self;

    #[inline(always)]
    fn sub(self, other: Self) -> Self {
        Self { messages: self.messages - other.messages, bytes: self.bytes - other.bytes }
    }
}
