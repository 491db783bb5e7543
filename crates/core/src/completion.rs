//! What an operation reports when it ends.

use std::sync::Arc;

use crate::{Address, Buffer, Element, Error, Fault, Memory, Peer};

/// Tells endpoints apart in completions and events. No two endpoints of a fabric share one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct EndpointId(u32);

impl EndpointId {
    /// In the completion of a shared context's receive that no message matched.
    pub const NONE: Self = Self(0);

    /// For providers: the id with this number. Zero is [`NONE`](Self::NONE).
    #[inline]
    pub const fn from_raw(number: u32) -> Self {
        Self(number)
    }
}

/// The kind of operation that ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Operation {
    /// A send, or an inject that was lost.
    Send,
    /// A receive, or one message in a multi-receive buffer.
    Recv,
    /// The end of a multi-receive buffer, after its last message. It brings back what is left of it.
    Release,
    /// An RMA read.
    Read,
    /// An RMA write.
    Write,
    /// An atomic operation.
    Atomic,
    /// A peer's write with data has landed here. It used no receive.
    RemoteWrite,
}

/// The end of an operation. Every accepted operation ends exactly once.
#[derive(Debug)]
#[non_exhaustive]
pub struct Completion {
    /// The context that was posted with it.
    pub context: u64,
    /// What it was.
    pub operation: Operation,
    /// How it ended.
    pub status: Result<(), Fault>,
    /// The bytes that were moved.
    pub len: usize,
    /// The bytes of a truncated message that did not fit.
    pub lost: usize,
    /// Whether the message was tagged.
    pub tagged: bool,
    /// The tag of the message, or zero.
    pub tag: u64,
    /// The remote completion data that the sender attached.
    pub data: Option<u64>,
    /// The other side, if it is in the endpoint's address vector.
    pub peer: Option<Peer>,
    /// The endpoint that carried it.
    pub endpoint: EndpointId,
    /// The memory that was posted, whatever the status.
    pub memory: Memory,
    /// The address of the peer that sent an RDM message, a write or a datagram, if it is not in the address vector. Insert it to
    /// answer.
    pub sender: Option<Arc<Address>>,
}

impl Completion {
    /// For providers: a success that moved nothing.
    #[inline]
    pub fn new(operation: Operation, context: u64, endpoint: EndpointId, memory: Memory) -> Self {
        Self {
            context,
            operation,
            status: Ok(()),
            len: 0,
            lost: 0,
            tagged: false,
            tag: 0,
            data: None,
            peer: None,
            endpoint,
            memory,
            sender: None,
        }
    }

    /// Itself if the operation succeeded. Otherwise the memory is dropped, and the error says which operation
    /// failed and why.
    #[inline]
    pub fn success(self) -> Result<Self, Error> {
        match self.status {
            Ok(()) => Ok(self),
            Err(fault) => Err(self.explain(fault.into())),
        }
    }

    #[cold]
    fn explain(&self, error: Error) -> Error {
        let mut what = format!("{:?} with context {}", self.operation, self.context);
        what.extend(self.peer.map(|peer| format!(" and peer {}", peer.index())));
        what.extend((self.lost > 0).then(|| format!(" took {} bytes and lost {}", self.len, self.lost)));
        Error::new(error.kind(), format!("{what}: {}", error.message()))
    }

    /// The contents of the buffer as numbers, such as those that an atomic operation fetched.
    pub fn values<T: Element>(&self) -> impl ExactSizeIterator<Item = T> {
        self.bytes().chunks_exact(size_of::<T>()).map(T::read)
    }

    /// The contents of the buffer. They are empty for raw memory, lists and views.
    #[inline]
    pub fn bytes(&self) -> &[u8] {
        self.memory.as_slice().unwrap_or_default()
    }

    /// The buffer, if one was posted.
    #[inline]
    pub fn into_buffer(self) -> Option<Buffer> {
        self.memory.into_buffer()
    }
}

/// A message that has arrived and matched no receive yet. See [`Endpoint::peek`](crate::Endpoint::peek).
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Envelope {
    /// The length of the message.
    pub len: usize,
    /// Its tag, or zero.
    pub tag: u64,
    /// Its remote completion data.
    pub data: Option<u64>,
    /// Its sender, if that is in the address vector.
    pub peer: Option<Peer>,
    /// After [`Peek::Claim`](crate::Peek::Claim), the only way to receive or discard it.
    pub claim: Option<Claim>,
}

/// Names a claimed message, until it is received or discarded. The number is the provider's.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Claim(u64);

impl Claim {
    /// For providers: the claim with this number.
    #[inline]
    pub const fn from_raw(number: u64) -> Self {
        Self(number)
    }

    /// Its number, to keep where a `Claim` cannot be, such as in a C structure.
    #[inline]
    pub const fn to_raw(self) -> u64 {
        self.0
    }
}

#[cfg(target_pointer_width = "64")]
const _: () = assert!(size_of::<Completion>() <= 136, "a completion is copied on every message");

#[cfg(test)]
mod tests {
    use super::*;
    use crate::ErrorKind;

    #[test]
    fn numbers_travel_as_bytes_at_any_alignment() {
        let mut buffer = Buffer::from([&[0], f64::bytes_of(&[1.5, -2.0]), &[7]].concat());
        drop(buffer.split_to(1));
        let done = Completion::new(Operation::Recv, 0, EndpointId::NONE, buffer.into());
        assert!(done.values::<f64>().eq([1.5, -2.0]));
        let mut words = [0_u16; 2];
        u16::bytes_of_mut(&mut words).copy_from_slice(&[1, 0, 0, 1]);
        assert_eq!(words, [1, 256]);
    }

    #[test]
    fn a_failure_names_its_operation_its_peer_and_what_was_lost() {
        let mut done = Completion::new(Operation::Recv, 7, EndpointId::NONE, Memory::empty());
        done.peer = Some(Peer::from_index(3));
        done.len = 4;
        done.lost = 46;
        done.status = Err(Fault::new(ErrorKind::Truncated, &"why"));
        assert_eq!(
            done.success().unwrap_err().to_string(),
            "message truncated: Recv with context 7 and peer 3 took 4 bytes and lost 46: why"
        );
    }
}
