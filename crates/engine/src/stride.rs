//! The blocks of a window that a strided read or write reaches.

use std::num::NonZeroU32;

use ferrofab_core::{ErrorKind, Fault, Layout};

use crate::faults::invalid;

#[derive(Clone, Copy)]
pub(crate) struct Stride {
    block: NonZeroU32,
    step: u32,
}

impl Stride {
    pub(crate) fn new(asked: ferrofab_core::Stride) -> Result<Self, Fault> {
        Self::checked(asked.block, asked.stride)
    }

    fn checked(block: usize, step: usize) -> Result<Self, Fault> {
        let step =
            u32::try_from(step).or(Err(Fault::new(ErrorKind::TooLarge, &"the stride is 4 GiB or more")))?;
        let block = u32::try_from(block).ok().and_then(NonZeroU32::new).filter(|block| block.get() <= step);
        Ok(Self { block: block.ok_or(invalid(&"a block must have from one byte to the stride"))?, step })
    }

    pub(crate) fn to_word(self) -> u64 {
        u64::from(self.step) << 32 | u64::from(self.block.get())
    }

    pub(crate) fn from_word(word: u64) -> Option<Self> {
        Self::checked(word as u32 as usize, (word >> 32) as usize).ok()
    }

    /// The bytes of the window from the first to the last of `len`.
    #[inline(always)]
    pub(crate) fn extent(stride: Option<Self>, len: u64) -> u64 {
        let (Some(Self { block, step }), Some(last)) = (stride, len.checked_sub(1)) else { return len };
        let block = u64::from(block.get());
        (last / block).saturating_mul(step.into()).saturating_add(last % block + 1)
    }

    /// It is good for any range whose [`extent`](Self::extent) fits a window.
    pub(crate) fn layout(self) -> Layout {
        Layout::strided(usize::MAX, self.block.get() as usize, self.step as usize)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_extent_ends_with_the_last_byte_and_never_wraps() {
        let stride = Stride::from_word(Stride::checked(8, 100).unwrap().to_word());
        assert_eq!(
            [0, 1, 8, 9, 20, u64::MAX].map(|len| Stride::extent(stride, len)),
            [0, 1, 8, 101, 204, u64::MAX]
        );
        assert!(
            [(0, 8), (9, 8), (8, 1 << 32)]
                .into_iter()
                .all(|(block, step)| Stride::checked(block, step).is_err())
        );
    }
}
