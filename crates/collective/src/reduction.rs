//! Combining two arrays, element by element.
//!
//! Every operation gives the same bits whichever operand comes first, for zeros and NaNs too. That is what lets two
//! ranks exchange their arrays, combine them on their own, and agree.

use ferrofab_core::{AtomicOp, Datatype, ErrorKind, Fault};

/// An operation, and the type of the elements that it combines.
///
/// Integers wrap round. Among floats, a NaN in either operand gives NaN, and -0 is less than 0.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Reduction {
    op: AtomicOp,
    datatype: Datatype,
}

impl Reduction {
    /// `op` is the minimum, the maximum, the sum, the product, or a logical or bitwise operation.
    #[inline]
    pub fn new(op: AtomicOp, datatype: Datatype) -> Result<Self, Fault> {
        use AtomicOp::*;
        let reason = match op {
            BitOr | BitAnd | BitXor if !op.applies_to(datatype) => &"floats have no bitwise reductions",
            Min | Max | Sum | Product | LogicalOr | LogicalAnd | LogicalXor | BitOr | BitAnd | BitXor => {
                return Ok(Self { op, datatype });
            }
            _ => &"a reduction is a minimum, a maximum, a sum, a product, or a logical or bitwise operation",
        };
        Err(Fault::new(ErrorKind::Unsupported, reason))
    }

    pub(crate) fn element_size(self) -> usize {
        self.datatype.size()
    }

    /// Tells reductions apart in a stamp.
    pub(crate) fn number(self) -> u64 {
        (self.op as u64) << 8 | self.datatype as u64
    }

    /// Combines `other` into `into`. Neither need be aligned.
    pub(crate) fn apply(self, into: &mut [u8], other: &[u8]) {
        #[cfg(target_arch = "x86_64")]
        if is_x86_feature_detected!("avx2") {
            // SAFETY: the processor has the feature.
            return unsafe { self.apply_with_avx2(into, other) };
        }
        self.dispatch(into, other);
    }

    #[cfg(target_arch = "x86_64")]
    #[target_feature(enable = "avx2")]
    fn apply_with_avx2(self, into: &mut [u8], other: &[u8]) {
        self.dispatch(into, other);
    }

    #[inline(always)]
    fn dispatch(self, into: &mut [u8], other: &[u8]) {
        macro_rules! each {
            ($ty:ty, |$a:ident, $b:ident| $result:expr) => {
                for (into, other) in into.as_chunks_mut().0.iter_mut().zip(other.as_chunks().0) {
                    let ($a, $b) = (<$ty>::from_ne_bytes(*into), <$ty>::from_ne_bytes(*other));
                    *into = <$ty>::to_ne_bytes($result);
                }
            };
        }
        macro_rules! logical {
            ($ty:ty) => {{
                let holds = |value: $ty| value != <$ty>::default();
                match self.op {
                    AtomicOp::LogicalOr => each!($ty, |a, b| (holds(a) | holds(b)).into()),
                    AtomicOp::LogicalAnd => each!($ty, |a, b| (holds(a) & holds(b)).into()),
                    _ => each!($ty, |a, b| (holds(a) ^ holds(b)).into()),
                }
            }};
        }
        macro_rules! integer {
            ($ty:ty) => {
                match self.op {
                    AtomicOp::Min => each!($ty, |a, b| a.min(b)),
                    AtomicOp::Max => each!($ty, |a, b| a.max(b)),
                    AtomicOp::Sum => each!($ty, |a, b| a.wrapping_add(b)),
                    AtomicOp::Product => each!($ty, |a, b| a.wrapping_mul(b)),
                    AtomicOp::BitOr => each!($ty, |a, b| a | b),
                    AtomicOp::BitAnd => each!($ty, |a, b| a & b),
                    AtomicOp::BitXor => each!($ty, |a, b| a ^ b),
                    _ => logical!($ty),
                }
            };
        }
        macro_rules! float {
            ($ty:ty) => {{
                // Which NaN the processor gives depends on the order of the operands.
                let one_nan = |value: $ty| if value.is_nan() { <$ty>::NAN } else { value };
                let pick = |a: $ty, b: $ty, first: bool| match a.is_nan() | b.is_nan() {
                    true => <$ty>::NAN,
                    false if first => a,
                    false => b,
                };
                match self.op {
                    AtomicOp::Min => each!($ty, |a, b| pick(a, b, a.total_cmp(&b).is_lt())),
                    AtomicOp::Max => each!($ty, |a, b| pick(a, b, a.total_cmp(&b).is_gt())),
                    AtomicOp::Sum => each!($ty, |a, b| one_nan(a + b)),
                    AtomicOp::Product => each!($ty, |a, b| one_nan(a * b)),
                    _ => logical!($ty),
                }
            }};
        }
        match self.datatype {
            Datatype::I8 => integer!(i8),
            Datatype::U8 => integer!(u8),
            Datatype::I16 => integer!(i16),
            Datatype::U16 => integer!(u16),
            Datatype::I32 => integer!(i32),
            Datatype::U32 => integer!(u32),
            Datatype::I64 => integer!(i64),
            Datatype::U64 => integer!(u64),
            Datatype::F32 => float!(f32),
            Datatype::F64 => float!(f64),
            other => unreachable!("{other:?} has no reductions"),
        }
    }
}

#[cfg(test)]
mod tests {
    use ferrofab_core::Element;

    use super::*;

    fn combined<T: Element>(op: AtomicOp, mut into: Vec<T>, other: &[T]) -> Vec<T> {
        Reduction::new(op, T::DATATYPE).unwrap().apply(T::bytes_of_mut(&mut into), T::bytes_of(other));
        into
    }

    #[test]
    fn each_operation_has_its_meaning() {
        use AtomicOp::*;
        for (op, result) in [
            (Min, [-3, 0, 100]),
            (Max, [6, 5, 100]),
            (Sum, [3, 5, -56]),
            (Product, [-18, 0, 16]),
            (LogicalOr, [1, 1, 1]),
            (LogicalAnd, [1, 0, 1]),
            (LogicalXor, [0, 1, 0]),
            (BitOr, [-1, 5, 100]),
            (BitAnd, [4, 0, 100]),
            (BitXor, [-5, 5, 0]),
        ] {
            assert_eq!(combined::<i8>(op, vec![6, 0, 100], &[-3, 5, 100]), result, "{op:?}");
        }
        for (op, result) in [(Min, -2.0), (Max, 1.5), (Sum, -0.5), (Product, -3.0), (LogicalXor, 0.0)] {
            assert_eq!(combined::<f32>(op, vec![1.5], &[-2.0]), [result], "{op:?}");
        }
        assert!(
            Reduction::new(BitOr, Datatype::F64).is_err() && Reduction::new(Write, Datatype::U8).is_err()
        );
    }

    #[test]
    fn the_order_of_the_operands_changes_no_bit() {
        let odd = [0.0, -0.0, 1.0, f64::INFINITY, f64::NEG_INFINITY, f64::NAN, -f64::NAN, f64::from_bits(!0)];
        let (left, right): (Vec<_>, Vec<_>) = odd.iter().flat_map(|a| odd.map(|b| (*a, b))).unzip();
        for (&op, &datatype) in
            AtomicOp::ALL.iter().flat_map(|op| Datatype::ALL.iter().map(move |it| (op, it)))
        {
            let Ok(reduction) = Reduction::new(op, datatype) else { continue };
            let (mut one, mut other) = (f64::bytes_of(&left).to_vec(), f64::bytes_of(&right).to_vec());
            reduction.apply(&mut one, f64::bytes_of(&right));
            reduction.apply(&mut other, f64::bytes_of(&left));
            assert_eq!(one, other, "{reduction:?}");
        }
    }
}
