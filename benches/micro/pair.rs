//! Two RDM endpoints with an established link.

use std::sync::Arc;

use ferrofab::{
    Completion, CompletionQueue, Domain, Endpoint, EndpointConfig, Memory, Peer, RecvOptions, Result,
    SendOptions,
};

use crate::loopback;

/// The bits that MPI keeps for its protocol, and ignores in every receive.
pub const PROTOCOL: u64 = 0xf << 60;
/// Stands for the sender's rank, which MPI sends as remote data.
const RANK: u64 = 1;

pub struct Pair {
    sender: Arc<dyn Endpoint>,
    pub receiver: Arc<dyn Endpoint>,
    sent: Arc<dyn CompletionQueue>,
    pub received: Arc<dyn CompletionQueue>,
    to: SendOptions,
    /// The sender, as the receiver knows it.
    pub source: Peer,
    done: Vec<Completion>,
}

impl Pair {
    /// Over a transport that hands over `piece` bytes at a time.
    pub fn loopback(piece: usize) -> Result<Self> {
        let domain = loopback::offer(piece)?.open()?.domain()?;
        Self::open(&*domain, &*domain)
    }

    pub fn open(sending: &dyn Domain, receiving: &dyn Domain) -> Result<Self> {
        let (sent, received) = (sending.completion_queue()?, receiving.completion_queue()?);
        let (receivers, senders) = (sending.address_vector()?, receiving.address_vector()?);
        let sender = sending.endpoint(&EndpointConfig::rdm(&receivers, &sent))?;
        let receiver = receiving.endpoint(&EndpointConfig::rdm(&senders, &received))?;
        let to = SendOptions::to(receivers.insert(&receiver.address()?)?).data(RANK);
        let source = senders.insert(&sender.address()?)?;
        let mut pair = Self { sender, receiver, sent, received, to, source, done: Vec::new() };
        pair.receiver.recv(Memory::empty(), &RecvOptions::new())?;
        pair.inject(&[], None);
        pair.receive(1, drop);
        Ok(pair)
    }

    #[inline]
    pub fn inject(&self, bytes: &[u8], tag: Option<u64>) {
        let mut options = self.to;
        options.tag = tag;
        while let Err(fault) = self.sender.inject(bytes, &options) {
            assert!(fault.would_block(), "{fault}");
            self.sent.read(&mut Vec::new(), 0);
            self.received.read(&mut Vec::new(), 0);
        }
    }

    /// Hands the next `count` completions of receives to `each`.
    #[inline]
    pub fn receive(&mut self, count: usize, mut each: impl FnMut(Completion)) {
        while self.done.len() < count {
            let missing = count - self.done.len();
            if self.received.read(&mut self.done, missing) == 0 {
                self.sent.read(&mut self.done, 0);
            }
        }
        for completion in self.done.drain(..) {
            completion.status.unwrap();
            each(completion);
        }
    }
}
