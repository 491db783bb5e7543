//! The enums, flag sets and addresses as people read and type them.
//!
//! Parsing takes what `Display` or `Debug` calls a value, in any case, and with or without `_` and `-`.

use std::fmt;
use std::net::SocketAddr;
use std::str::FromStr;

use bitflags::Flags;

use crate::spelling::letters;
use crate::{
    Access, Address, AtomicOp, Capabilities, CompletionLevel, Counted, Datatype, EndpointType, Error,
    ErrorKind, Operation, Peek, Result,
};

/// The value that `typed` names.
fn choose<T: Copy>(typed: &str, what: &str, names: &[(&str, T)]) -> Result<T> {
    let is_word = typed.trim().chars().all(|each| each.is_ascii_alphanumeric() || "_-".contains(each));
    let found = names.iter().find(|(name, _)| is_word && letters(name) == letters(typed));
    found.map(|(_, value)| *value).ok_or_else(|| {
        let names: Vec<_> = names.iter().map(|(name, _)| *name).collect();
        Error::new(
            ErrorKind::InvalidArgument,
            format!("{typed:?} is no {what}; there are {}", names.join(", ")),
        )
    })
}

/// The `match` makes a variant without a word an error.
macro_rules! words {
    ($($name:ident, $what:literal: $($variant:ident $word:literal)*;)*) => {$(
        /// Its name, in snake case.
        impl FromStr for $name {
            type Err = Error;

            fn from_str(text: &str) -> Result<Self> {
                choose(text, $what, &[$(($word, Self::$variant)),*])
            }
        }

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.pad(match self { $(Self::$variant => $word),* })
            }
        }
    )*};
}

words! {
    EndpointType, "endpoint type": Msg "msg" Rdm "rdm" Dgram "dgram";
    CompletionLevel, "completion level": Reusable "reusable" Delivered "delivered" Matched "matched";
    Peek, "way to peek": Look "look" Claim "claim" Discard "discard";
    Operation, "operation":
        Send "send" Recv "recv" Release "release" Read "read" Write "write" Atomic "atomic" RemoteWrite "remote_write";
    Datatype, "datatype": I8 "i8" U8 "u8" I16 "i16" U16 "u16" I32 "i32" U32 "u32" I64 "i64" U64 "u64" F32 "f32" F64 "f64";
    AtomicOp, "atomic operation":
        Min "min" Max "max" Sum "sum" Product "product" Difference "difference" Read "read" Write "write"
        LogicalOr "logical_or" LogicalAnd "logical_and" LogicalXor "logical_xor"
        BitOr "bit_or" BitAnd "bit_and" BitXor "bit_xor" MaskedSwap "masked_swap"
        CompareSwap "compare_swap" CompareSwapNe "compare_swap_ne" CompareSwapLe "compare_swap_le"
        CompareSwapLt "compare_swap_lt" CompareSwapGe "compare_swap_ge" CompareSwapGt "compare_swap_gt";
}

fn parse_flags<F: Flags + Copy>(text: &str, what: &str) -> Result<F>
where
    F::Bits: bitflags::parser::ParseHex,
{
    let names: Vec<_> = F::FLAGS.iter().map(|flag| (flag.name(), *flag.value())).collect();
    let mut words = text.split(['|', ',']).map(str::trim).filter(|word| !word.is_empty());
    words.try_fold(F::empty(), |all, word| {
        // Bits without a name are shown in hex.
        let flag =
            bitflags::parser::from_str(&word.to_ascii_lowercase()).or_else(|_| choose(word, what, &names));
        Ok(all.union(flag?))
    })
}

macro_rules! flag_sets {
    ($($name:ident, $what:literal;)*) => {$(
        /// Names with `|` or `,` between them. None is the empty set.
        impl FromStr for $name {
            type Err = Error;

            fn from_str(text: &str) -> Result<Self> {
                parse_flags(text, $what)
            }
        }

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                let mut text = String::new();
                bitflags::parser::to_writer(self, &mut text)?;
                f.pad(&text)
            }
        }
    )*};
}

flag_sets! {
    Capabilities, "capability";
    Access, "right of access";
    Counted, "counted operation";
}

/// An IP address and a port. For a host's name, there is [`Address::resolve`].
impl FromStr for Address {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        text.trim().parse::<SocketAddr>().map(Self::from).map_err(|_| {
            Error::new(
                ErrorKind::InvalidArgument,
                format!("{text:?} is no address such as 10.0.0.1:7000 or [::1]:7000"),
            )
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn round_trip<T: fmt::Display + fmt::Debug + FromStr<Err = Error> + PartialEq>(values: &[T]) {
        for value in values {
            let text = value.to_string();
            for typed in [text.to_uppercase(), text.to_lowercase().replace('_', "-"), format!(" {text}\n")] {
                assert_eq!(&typed.parse::<T>().unwrap(), value, "{typed:?}");
            }
        }
    }

    #[test]
    fn what_is_shown_is_read_back_in_any_case() {
        round_trip(AtomicOp::ALL);
        round_trip(Datatype::ALL);
        round_trip(&[EndpointType::Msg, EndpointType::Rdm, EndpointType::Dgram]);
        round_trip(&[CompletionLevel::Reusable, CompletionLevel::Matched]);
        round_trip(&[Operation::Write, Operation::RemoteWrite]);
        round_trip(&[Peek::Look, Peek::Discard]);
        round_trip(&[Capabilities::empty(), Capabilities::RMA_EVENT, Capabilities::all()]);
        round_trip(&(0..64).map(Access::from_bits_retain).collect::<Vec<_>>());
        round_trip(&(0..128).map(Counted::from_bits_retain).collect::<Vec<_>>());
        round_trip(
            &["10.0.0.1:7", "[fe80::a%3]:7"].map(|text| Address::from(text.parse::<SocketAddr>().unwrap())),
        );
        assert!(AtomicOp::ALL.iter().all(|op| format!("{op:?}").parse::<AtomicOp>().unwrap() == *op));
        assert_eq!("read, Write".parse::<Access>().unwrap(), Access::READ | Access::WRITE);
    }

    #[test]
    fn a_wrong_word_is_named_beside_the_right_ones() {
        let error = "rdma".parse::<EndpointType>().unwrap_err();
        assert_eq!(error.message(), "\"rdma\" is no endpoint type; there are msg, rdm, dgram");
        assert!(
            "rma | tags"
                .parse::<Capabilities>()
                .unwrap_err()
                .message()
                .starts_with("\"tags\" is no capability")
        );
        assert!(["", "i8!", "ié8"].iter().all(|text| text.parse::<Datatype>().is_err()));
        assert!("node7:7000".parse::<Address>().is_err());
    }
}
