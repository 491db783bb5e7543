//! What each atomic operation must do, worked out in wide numbers and apart from any provider's code.

use ferrofab_core::{AtomicOp, Datatype};

use crate::Pattern;

/// One element. Both of an operation's values are of the same variant.
#[derive(Clone, Copy, Debug, PartialEq, PartialOrd)]
pub enum Value {
    Integer(i128),
    Float(f64),
}

use Value::{Float, Integer};

/// The least and the greatest value of an integer type.
fn range(datatype: Datatype) -> Option<(i128, i128)> {
    let count = 1_i128 << (8 * datatype.size());
    match datatype {
        Datatype::F32 | Datatype::F64 => None,
        Datatype::I8 | Datatype::I16 | Datatype::I32 | Datatype::I64 => Some((-count / 2, count / 2 - 1)),
        _ => Some((0, count - 1)),
    }
}

/// Values that tell signed from unsigned, and that overflow. The last is seeded.
pub fn samples(datatype: Datatype, seed: Pattern) -> [Value; 6] {
    let random = seed.number();
    match range(datatype) {
        Some((least, most)) => {
            let beyond_the_sign = if least < 0 { least } else { most / 2 + 1 };
            let anywhere = least + i128::from(random) % (most - least + 1);
            [0, 1, least / 3 + 2, beyond_the_sign, most, anywhere].map(Integer)
        }
        None => [0.0, -0.0, 1.0, -2.5, 3e38, random as i32 as f32 / 7.0].map(|value| Float(value.into())),
    }
}

/// The bytes of the values. Narrowing is what makes integers wrap and `f32` round.
pub fn encode(datatype: Datatype, values: impl IntoIterator<Item = Value>) -> Vec<u8> {
    let mut bytes = Vec::new();
    for value in values {
        match (value, datatype.size()) {
            (Float(value), 4) => bytes.extend((value as f32).to_ne_bytes()),
            (Float(value), _) => bytes.extend(value.to_ne_bytes()),
            (Integer(value), 1) => bytes.push(value as u8),
            (Integer(value), 2) => bytes.extend((value as u16).to_ne_bytes()),
            (Integer(value), 4) => bytes.extend((value as u32).to_ne_bytes()),
            (Integer(value), _) => bytes.extend((value as u64).to_ne_bytes()),
        }
    }
    bytes
}

/// What the target becomes, or `None` if the operation has no meaning for these values.
pub fn apply(op: AtomicOp, target: Value, operand: Value, compare: Value) -> Option<Value> {
    let like_target = |number: u8| match target {
        Integer(_) => Integer(number.into()),
        Float(_) => Float(number.into()),
    };
    let true_ones = [target, operand].iter().filter(|value| **value != like_target(0)).count();
    let replaced = |condition| if condition { operand } else { target };
    Some(match (op, target, operand, compare) {
        (AtomicOp::Read, ..) => target,
        (AtomicOp::Write, ..) => operand,
        (AtomicOp::Min, ..) => replaced(target > operand),
        (AtomicOp::Max, ..) => replaced(target < operand),
        (AtomicOp::Sum, Integer(a), Integer(b), _) => Integer(a + b),
        (AtomicOp::Sum, Float(a), Float(b), _) => Float(a + b),
        (AtomicOp::Difference, Integer(a), Integer(b), _) => Integer(a - b),
        (AtomicOp::Difference, Float(a), Float(b), _) => Float(a - b),
        (AtomicOp::Product, Integer(a), Integer(b), _) => Integer(a.wrapping_mul(b)),
        (AtomicOp::Product, Float(a), Float(b), _) => Float(a * b),
        (AtomicOp::LogicalOr, ..) => like_target((true_ones >= 1).into()),
        (AtomicOp::LogicalAnd, ..) => like_target((true_ones == 2).into()),
        (AtomicOp::LogicalXor, ..) => like_target((true_ones == 1).into()),
        (AtomicOp::BitOr, Integer(a), Integer(b), _) => Integer(a | b),
        (AtomicOp::BitAnd, Integer(a), Integer(b), _) => Integer(a & b),
        (AtomicOp::BitXor, Integer(a), Integer(b), _) => Integer(a ^ b),
        (AtomicOp::MaskedSwap, Integer(a), Integer(b), Integer(mask)) => Integer(a ^ ((a ^ b) & mask)),
        (AtomicOp::CompareSwap, ..) => replaced(target == compare),
        (AtomicOp::CompareSwapNe, ..) => replaced(target != compare),
        (AtomicOp::CompareSwapLe, ..) => replaced(target >= compare),
        (AtomicOp::CompareSwapLt, ..) => replaced(target > compare),
        (AtomicOp::CompareSwapGe, ..) => replaced(target <= compare),
        (AtomicOp::CompareSwapGt, ..) => replaced(target < compare),
        _ => return None,
    })
}
