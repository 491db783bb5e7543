//! Remote atomic operations: which there are, and on what.

use crate::{Access, ErrorKind, Fault};

/// Declares an enum whose numbers travel on the wire, with the list of its values.
macro_rules! numbered {
    ($(#[$doc:meta])* $name:ident { $($(#[$each:meta])* $variant:ident,)* }) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        #[repr(u8)]
        #[non_exhaustive]
        pub enum $name { $($(#[$each])* $variant,)* }

        impl $name {
            /// Every value, in the order of its number.
            pub const ALL: &'static [Self] = &[$(Self::$variant),*];
        }
    };
}

numbered! {
    /// The type of the elements that an atomic operation works on.
    Datatype {
        /// `i8`.
        I8,
        /// `u8`.
        U8,
        /// `i16`.
        I16,
        /// `u16`.
        U16,
        /// `i32`.
        I32,
        /// `u32`.
        U32,
        /// `i64`.
        I64,
        /// `u64`.
        U64,
        /// `f32`.
        F32,
        /// `f64`.
        F64,
    }
}

impl Datatype {
    /// The bytes in one element.
    pub fn size(self) -> usize {
        match self {
            Self::I8 | Self::U8 => 1,
            Self::I16 | Self::U16 => 2,
            Self::I32 | Self::U32 | Self::F32 => 4,
            Self::I64 | Self::U64 | Self::F64 => 8,
        }
    }
}

numbered! {
    /// What an atomic operation makes of each `target` element. Integers wrap round.
    AtomicOp {
        /// `operand` if it is less than `target`.
        Min,
        /// `operand` if it is greater than `target`.
        Max,
        /// `target + operand`.
        Sum,
        /// `target * operand`.
        Product,
        /// 1 if either is not zero, else 0.
        LogicalOr,
        /// 1 if neither is zero, else 0.
        LogicalAnd,
        /// `target | operand`.
        BitOr,
        /// `target & operand`.
        BitAnd,
        /// 1 if exactly one is zero, else 0.
        LogicalXor,
        /// `target ^ operand`.
        BitXor,
        /// No change. The operands give only the number of elements to fetch.
        Read,
        /// `operand`.
        Write,
        /// `operand` if `compare == target`.
        CompareSwap,
        /// `operand` if `compare != target`.
        CompareSwapNe,
        /// `operand` if `compare <= target`.
        CompareSwapLe,
        /// `operand` if `compare < target`.
        CompareSwapLt,
        /// `operand` if `compare >= target`.
        CompareSwapGe,
        /// `operand` if `compare > target`.
        CompareSwapGt,
        /// `(operand & compare) | (target & !compare)`.
        MaskedSwap,
        /// `target - operand`.
        Difference,
    }
}

impl AtomicOp {
    /// Whether it takes `compare` values as well as operands.
    pub fn compares(self) -> bool {
        (Self::CompareSwap as u8..=Self::MaskedSwap as u8).contains(&(self as u8))
    }

    /// Whether it has a meaning for `datatype`: floats have no bitwise operations.
    pub fn applies_to(self, datatype: Datatype) -> bool {
        let bitwise = matches!(self, Self::BitOr | Self::BitAnd | Self::BitXor | Self::MaskedSwap);
        !(bitwise && matches!(datatype, Datatype::F32 | Datatype::F64))
    }
}

/// A Rust type that is a [`Datatype`]. Slices of it can be sent as bytes, and read back with
/// [`Completion::values`](crate::Completion::values).
pub trait Element: Copy + sealed::Sealed {
    /// Which.
    const DATATYPE: Datatype;

    /// The bytes of `elements`, without a copy.
    fn bytes_of(elements: &[Self]) -> &[u8];

    /// The bytes of `elements`, to fill.
    fn bytes_of_mut(elements: &mut [Self]) -> &mut [u8];
}

mod sealed {
    pub trait Sealed {
        /// `bytes` are exactly one element's.
        fn read(bytes: &[u8]) -> Self;
    }
}

macro_rules! elements {
    ($($ty:ty => $datatype:ident),*) => {$(
        impl sealed::Sealed for $ty {
            #[inline]
            fn read(bytes: &[u8]) -> Self {
                Self::from_ne_bytes(bytes.try_into().expect("one element"))
            }
        }

        impl Element for $ty {
            const DATATYPE: Datatype = Datatype::$datatype;

            #[inline]
            fn bytes_of(elements: &[Self]) -> &[u8] {
                zerocopy::IntoBytes::as_bytes(elements)
            }

            #[inline]
            fn bytes_of_mut(elements: &mut [Self]) -> &mut [u8] {
                zerocopy::IntoBytes::as_mut_bytes(elements)
            }
        }
    )*};
}
elements!(i8 => I8, u8 => U8, i16 => I16, u16 => U16, i32 => I32, u32 => U32, i64 => I64, u64 => U64);
elements!(f32 => F32, f64 => F64);

/// An atomic operation on an array, each element of which changes atomically on its own.
///
/// The values are copied when it is posted.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Atomic<'a> {
    /// What to do.
    pub op: AtomicOp,
    /// The type of the elements.
    pub datatype: Datatype,
    /// One operand for each element.
    pub operands: &'a [u8],
    /// One value for each element if the operation [compares](AtomicOp::compares), and otherwise none.
    pub compare: &'a [u8],
}

impl<'a> Atomic<'a> {
    /// An operation that does not compare: `Atomic::new(AtomicOp::Sum, &[1_u64])`.
    pub fn new<T: Element>(op: AtomicOp, operands: &'a [T]) -> Self {
        Self::comparing(op, operands, &[])
    }

    /// Stores `new` where the target is `expected`, in the order of `std`'s `compare_exchange`.
    pub fn compare_swap<T: Element>(expected: &'a [T], new: &'a [T]) -> Self {
        Self::comparing(AtomicOp::CompareSwap, new, expected)
    }

    /// Any operation that compares.
    pub fn comparing<T: Element>(op: AtomicOp, operands: &'a [T], compare: &'a [T]) -> Self {
        Self::from_bytes(op, T::DATATYPE, T::bytes_of(operands), T::bytes_of(compare))
    }

    /// An operation whose type is known only at run time.
    pub fn from_bytes(op: AtomicOp, datatype: Datatype, operands: &'a [u8], compare: &'a [u8]) -> Self {
        Self { op, datatype, operands, compare }
    }

    /// Whether [`Access::WORD_ATOMIC`] is enough for it.
    #[inline]
    pub fn is_word(&self) -> bool {
        matches!(self.op, AtomicOp::Sum | AtomicOp::CompareSwap)
            && matches!(self.datatype, Datatype::I64 | Datatype::U64)
            && self.operands.len() == 8
    }

    /// For providers: the right that it needs of a window which gives `given`. An atomic read can do with the right to read.
    #[inline]
    pub fn right(&self, given: Access) -> Access {
        match self.op {
            AtomicOp::Read if given.contains(Access::READ) => Access::READ,
            _ if self.is_word() => Access::WORD_ATOMIC,
            _ => Access::ATOMIC,
        }
    }

    /// For providers: whether the parts fit together.
    #[inline]
    pub fn check(&self) -> Result<(), Fault> {
        let invalid = |reason| Err(Fault::new(ErrorKind::InvalidArgument, reason));
        if !self.op.applies_to(self.datatype) {
            return Err(Fault::new(ErrorKind::Unsupported, &"floats have no bitwise atomic operations"));
        }
        if self.operands.is_empty() || !self.operands.len().is_multiple_of(self.datatype.size()) {
            return invalid(&"the operands must be one or more whole elements");
        }
        if self.compare.len() != if self.op.compares() { self.operands.len() } else { 0 } {
            return invalid(&"a comparing atomic takes one compare value for each operand, and others none");
        }
        Ok(())
    }
}
