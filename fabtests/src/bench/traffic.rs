//! What a benchmark's messages and receives carry besides their payload.
//!
//! `benches/peers` posts the same on libfabric and on UCX, so a change here is a change there too.

use ferrofab_core::{Capabilities, Completion, Peer, RecvOptions, SendOptions};

use crate::harness::Traffic;
use crate::{Link, Outcome};

/// The tags that MPI's standard promises. Varying tags go round them.
const TAGS: u64 = 1 << 15;
/// The bits that MPI keeps for its protocol, and ignores in every receive.
const PROTOCOL: u64 = 0xf << 60;
/// Stands for the sender's rank, which MPI sends as remote data.
const RANK: u64 = 1;

/// The first tag in each direction.
#[derive(Clone, Copy)]
pub struct Tags {
    pub outgoing: u64,
    pub incoming: u64,
}

/// The options of one side's posts. Its nth send fits the other side's nth receive.
#[derive(Clone, Copy)]
pub struct Posts {
    send: SendOptions,
    recv: RecvOptions,
    /// From one message's tag to the next.
    step: u64,
}

impl Posts {
    /// Without `tags`, the messages are untagged.
    pub fn on(link: &Link<'_>, tags: Option<Tags>) -> Self {
        Self::new(link.side.options.traffic, link.side.info.capabilities, link.peer, tags)
    }

    /// MPI too does without what a provider lacks.
    fn new(traffic: Traffic, claimed: Capabilities, peer: Option<Peer>, tags: Option<Tags>) -> Self {
        let mut send = SendOptions::to(peer);
        let mut recv = RecvOptions::new();
        send.tag = tags.map(|tags| tags.outgoing);
        recv.tag = tags.map(|tags| tags.incoming);
        if traffic == Traffic::Rpc {
            return Self { send, recv, step: 0 };
        }
        send.data = claimed.contains(Capabilities::REMOTE_DATA).then_some(RANK);
        recv.peer = peer.filter(|_| claimed.contains(Capabilities::DIRECTED_RECV));
        recv.ignore = if tags.is_some() { PROTOCOL } else { 0 };
        Self { send, recv, step: 1 }
    }

    #[inline(always)]
    pub fn next_send(&mut self) -> &SendOptions {
        if let Some(tag) = &mut self.send.tag {
            *tag = (*tag + self.step) % TAGS;
        }
        &self.send
    }

    #[inline(always)]
    pub fn next_recv(&mut self, context: u64) -> &RecvOptions {
        if let Some(tag) = &mut self.recv.tag {
            *tag = (*tag + self.step) % TAGS;
        }
        self.recv.context = context;
        &self.recv
    }

    /// Checks the tags and remote data of the latest receives, which are given in the order posted.
    pub fn check(&self, latest: &[Completion]) -> Outcome {
        for (age, done) in (0..).zip(latest.iter().rev()) {
            let tag = self.recv.tag.map_or(0, |newest| newest.wrapping_sub(age * self.step) % TAGS);
            ensure_eq!((done.tag, done.data), (tag, self.send.data), "the tag and remote data of a message");
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const PEER: Option<Peer> = Some(Peer::from_index(3));

    fn posts(traffic: Traffic, claimed: Capabilities) -> Posts {
        Posts::new(traffic, claimed, PEER, Some(Tags { outgoing: TAGS - 2, incoming: TAGS - 2 }))
    }

    #[test]
    fn mpi_masks_and_directs_its_receives_and_varies_its_tags() {
        let mut posts = posts(Traffic::Mpi, Capabilities::all());
        for tag in [TAGS - 1, 0, 1] {
            let send = *posts.next_send();
            assert_eq!((send.peer, send.tag, send.data), (PEER, Some(tag), Some(RANK)));
            let recv = posts.next_recv(0);
            assert_eq!((recv.peer, recv.tag, recv.ignore), (PEER, Some(tag), PROTOCOL));
        }
    }

    #[test]
    fn rpc_has_one_tag_from_any_source() {
        let mut posts = posts(Traffic::Rpc, Capabilities::all());
        for _ in 0..3 {
            let send = *posts.next_send();
            assert_eq!((send.peer, send.tag, send.data), (PEER, Some(TAGS - 2), None));
            let recv = posts.next_recv(0);
            assert_eq!((recv.peer, recv.tag, recv.ignore), (None, Some(TAGS - 2), 0));
        }
    }

    #[test]
    fn mpi_asks_for_nothing_that_is_not_claimed() {
        let mut posts = posts(Traffic::Mpi, Capabilities::MSG | Capabilities::TAGGED);
        assert_eq!(posts.next_send().data, None);
        assert_eq!(posts.next_recv(0).peer, None);
    }
}
