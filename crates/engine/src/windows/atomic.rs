//! The arithmetic of atomic operations.

use std::sync::atomic::{AtomicU8, AtomicU16, AtomicU32, AtomicU64, Ordering};

use ferrofab_core::{Atomic, AtomicOp, Datatype};
use zerocopy::{FromBytes, Immutable, IntoBytes};

trait Number: Copy + PartialOrd + FromBytes + IntoBytes + Immutable {
    const ZERO: Self;
    const ONE: Self;

    fn sum(self, other: Self) -> Self;
    fn difference(self, other: Self) -> Self;
    fn product(self, other: Self) -> Self;
    /// Applies `mix` to the bits of three values.
    fn bitwise(values: [Self; 3], mix: fn(u64, u64, u64) -> u64) -> Self;

    /// Replaces the value at `ptr` with what `change` makes of it, and returns the old one. An aligned value
    /// changes with the processor's own atomics, so it is atomic with other domains and threads too.
    ///
    /// # Safety
    ///
    /// `ptr` is readable for one value, and writable unless `change` leaves that as it is.
    unsafe fn update(ptr: *mut Self, change: impl Fn(Self) -> Self) -> Self;
}

macro_rules! numbers {
    ($($ty:ty: $bits:ty, $atomic:ty, $sum:expr, $difference:expr, $product:expr;)*) => {$(
        impl Number for $ty {
            const ZERO: Self = 0 as $ty;
            const ONE: Self = 1 as $ty;

            fn sum(self, other: Self) -> Self {
                $sum(self, other)
            }

            fn difference(self, other: Self) -> Self {
                $difference(self, other)
            }

            fn product(self, other: Self) -> Self {
                $product(self, other)
            }

            fn bitwise(values: [Self; 3], mix: fn(u64, u64, u64) -> u64) -> Self {
                let [a, b, c] = values.map(|value| u64::from(<$bits>::from_ne_bytes(value.to_ne_bytes())));
                Self::from_ne_bytes((mix(a, b, c) as $bits).to_ne_bytes())
            }

            unsafe fn update(ptr: *mut Self, change: impl Fn(Self) -> Self) -> Self {
                if !ptr.cast::<$atomic>().is_aligned() {
                    // SAFETY: the caller's promise.
                    return unsafe {
                        let old = ptr.read_unaligned();
                        if change(old).to_ne_bytes() != old.to_ne_bytes() {
                            ptr.write_unaligned(change(old));
                        }
                        old
                    };
                }
                // SAFETY: the caller's promise, and the value is aligned.
                let cell = unsafe { <$atomic>::from_ptr(ptr.cast()) };
                let from_bits = |bits: $bits| Self::from_ne_bytes(bits.to_ne_bytes());
                let step = |old| Some(<$bits>::from_ne_bytes(change(from_bits(old)).to_ne_bytes())).filter(|new| *new != old);
                from_bits(cell.fetch_update(Ordering::SeqCst, Ordering::SeqCst, step).unwrap_or_else(|same| same))
            }
        }
    )*};
}

numbers! {
    i8: u8, AtomicU8, i8::wrapping_add, i8::wrapping_sub, i8::wrapping_mul;
    u8: u8, AtomicU8, u8::wrapping_add, u8::wrapping_sub, u8::wrapping_mul;
    i16: u16, AtomicU16, i16::wrapping_add, i16::wrapping_sub, i16::wrapping_mul;
    u16: u16, AtomicU16, u16::wrapping_add, u16::wrapping_sub, u16::wrapping_mul;
    i32: u32, AtomicU32, i32::wrapping_add, i32::wrapping_sub, i32::wrapping_mul;
    u32: u32, AtomicU32, u32::wrapping_add, u32::wrapping_sub, u32::wrapping_mul;
    i64: u64, AtomicU64, i64::wrapping_add, i64::wrapping_sub, i64::wrapping_mul;
    u64: u64, AtomicU64, u64::wrapping_add, u64::wrapping_sub, u64::wrapping_mul;
    f32: u32, AtomicU32, std::ops::Add::add, std::ops::Sub::sub, std::ops::Mul::mul;
    f64: u64, AtomicU64, std::ops::Add::add, std::ops::Sub::sub, std::ops::Mul::mul;
}

fn result<N: Number>(op: AtomicOp, target: N, operand: N, compare: N) -> N {
    let swap_if = |condition: bool| if condition { operand } else { target };
    let truth = |value: bool| if value { N::ONE } else { N::ZERO };
    let bitwise = |mix| N::bitwise([target, operand, compare], mix);
    match op {
        AtomicOp::Min => swap_if(operand < target),
        AtomicOp::Max => swap_if(operand > target),
        AtomicOp::Sum => target.sum(operand),
        AtomicOp::Difference => target.difference(operand),
        AtomicOp::Product => target.product(operand),
        AtomicOp::LogicalOr => truth(target != N::ZERO || operand != N::ZERO),
        AtomicOp::LogicalAnd => truth(target != N::ZERO && operand != N::ZERO),
        AtomicOp::LogicalXor => truth((target != N::ZERO) != (operand != N::ZERO)),
        AtomicOp::BitOr => bitwise(|target, operand, _| target | operand),
        AtomicOp::BitAnd => bitwise(|target, operand, _| target & operand),
        AtomicOp::BitXor => bitwise(|target, operand, _| target ^ operand),
        AtomicOp::Write => operand,
        AtomicOp::CompareSwap => swap_if(compare == target),
        AtomicOp::CompareSwapNe => swap_if(compare != target),
        AtomicOp::CompareSwapLe => swap_if(compare <= target),
        AtomicOp::CompareSwapLt => swap_if(compare < target),
        AtomicOp::CompareSwapGe => swap_if(compare >= target),
        AtomicOp::CompareSwapGt => swap_if(compare > target),
        AtomicOp::MaskedSwap => bitwise(|target, operand, mask| (operand & mask) | (target & !mask)),
        _ => target,
    }
}

/// # Safety
///
/// As for [`apply`].
unsafe fn apply_to<N: Number>(atomic: &Atomic<'_>, target: *mut u8, mut old: Option<&mut Vec<u8>>) {
    for offset in (0..atomic.operands.len()).step_by(size_of::<N>()) {
        let value = |bytes: &[u8]| N::read_from_prefix(bytes.get(offset..)?).ok().map(|(value, _)| value);
        let [operand, compare] =
            [atomic.operands, atomic.compare].map(|bytes| value(bytes).unwrap_or(N::ZERO));
        // SAFETY: the operands are whole elements, so this one is inside the caller's range.
        let before =
            unsafe { N::update(target.add(offset).cast(), |now| result(atomic.op, now, operand, compare)) };
        old.iter_mut().for_each(|old| old.extend_from_slice(before.as_bytes()));
    }
}

/// Applies an operation, and appends the elements as they were to `old`.
///
/// # Safety
///
/// The operation passed its check, and `target` is readable and writable for the length of its operands.
pub(super) unsafe fn apply(atomic: &Atomic<'_>, target: *mut u8, old: Option<&mut Vec<u8>>) {
    let apply = match atomic.datatype {
        Datatype::I8 => apply_to::<i8>,
        Datatype::U8 => apply_to::<u8>,
        Datatype::I16 => apply_to::<i16>,
        Datatype::U16 => apply_to::<u16>,
        Datatype::I32 => apply_to::<i32>,
        Datatype::U32 => apply_to::<u32>,
        Datatype::I64 => apply_to::<i64>,
        Datatype::U64 => apply_to::<u64>,
        Datatype::F32 => apply_to::<f32>,
        Datatype::F64 => apply_to::<f64>,
        _ => return,
    };
    // SAFETY: the caller's promise.
    unsafe { apply(atomic, target, old) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn unaligned_elements_change_like_aligned_ones() {
        for shift in [0, 1] {
            let mut memory = [0_u64; 3];
            let bytes = &mut memory.as_mut_bytes()[shift..shift + 8];
            bytes.copy_from_slice([i32::MAX, -5].as_bytes());
            let mut old = Vec::new();
            // SAFETY: `bytes` has room for the two operands.
            unsafe { apply(&Atomic::new(AtomicOp::Sum, &[1, 7]), bytes.as_mut_ptr(), Some(&mut old)) };
            assert_eq!((&old[..], &bytes[..]), ([i32::MAX, -5].as_bytes(), [i32::MIN, 2].as_bytes()));
        }
    }
}
