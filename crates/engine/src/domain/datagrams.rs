//! Datagram endpoints. They have no channel: a send is copied to the socket, and an arrival goes straight to the matcher.

use ferrofab_core::{Address, CompletionLevel, ErrorKind, Fault, Memory, Operation, SendOptions, Statistics};

use super::Domain;
use crate::channel::Contents;
use crate::completions::Outcome;
use crate::datagram::{self, DatagramSocket, HEADER, Label, Received};
use crate::faults::invalid;
use crate::matcher::{Arrival, Message, Payload};
use crate::names::{EndpointKey, Origin};
use crate::slab::Weak;

/// The most packets that one poll takes from one socket.
const BATCH: usize = 64;

#[derive(Default)]
pub(super) struct Datagrams {
    pub(super) sockets: Vec<(EndpointKey, Box<dyn DatagramSocket>)>,
    packet: Vec<u8>,
    sent: u64,
    received: u64,
    dropped: u64,
    junk: u64,
}

impl Datagrams {
    pub(super) fn statistics(&self, into: &mut Statistics) {
        into.add("datagrams_sent", self.sent);
        into.add("datagrams_received", self.received);
        into.add("datagrams_dropped", self.dropped);
        into.add("junk_datagrams", self.junk);
    }
}

impl Domain {
    pub(super) fn send_datagram(
        &mut self,
        key: EndpointKey,
        contents: Contents<'_>,
        options: &SendOptions,
    ) -> Result<(), Fault> {
        let vector = self.endpoints[key].vector().expect("a datagram endpoint");
        let to = options.peer.map(|peer| self.lookup(vector, peer).cloned()).transpose()?;
        let Self { endpoints, datagrams, common, .. } = self;
        let (endpoint, len) = (&endpoints[key], contents.len());
        endpoint.ended().map_or(Ok(()), Err)?;
        if len > common.config.profile.max_packet.saturating_sub(HEADER) {
            return Err(Fault::new(ErrorKind::TooLarge, &"the length is more than max_datagram"));
        } else if options.level != CompletionLevel::Reusable {
            return Err(Fault::new(ErrorKind::Unsupported, &"nothing tells whether a datagram has arrived"));
        }
        let to = to.ok_or(invalid(&"a datagram must name its peer"))?;
        let packet = &mut datagrams.packet;
        packet.resize(HEADER, 0);
        match &contents {
            Contents::Injected(bytes) => packet.extend_from_slice(bytes),
            // SAFETY: the contents are ours for the call, or the caller of `Memory::raw` keeps them still.
            Contents::Lent(memory) => unsafe { memory.gather(0, len, packet) },
        }
        let SendOptions { tag, data, context, silent, .. } = *options;
        datagram::close(packet, Label { tag, data }, common.config.datagram_key.as_ref());
        let (_, socket) =
            datagrams.sockets.iter_mut().find(|(owner, _)| *owner == key).expect("an open socket");
        datagrams.dropped += u64::from(!socket.send(&to, packet).map_err(|fault| fault.with_peer(&to))?);
        datagrams.sent += 1;
        let outlet = endpoint.bindings().expect("an active endpoint").sends;
        let outcome = Outcome { len, tag, peer: options.peer, ..Outcome::of(Operation::Send, context) };
        match contents {
            Contents::Lent(memory) => {
                common.completions.complete(outlet, Outcome { silent, ..outcome }, memory)
            }
            Contents::Injected(_) => {
                common.completions.complete(
                    outlet,
                    Outcome { silent: true, ..outcome },
                    &mut Memory::empty(),
                );
            }
        }
        Ok(())
    }

    #[inline(never)]
    pub(super) fn poll_datagrams(&mut self) {
        let (mut packet, longest) =
            (std::mem::take(&mut self.datagrams.packet), self.common.config.profile.max_packet);
        // One more byte shows a packet that is too long.
        packet.resize(longest + 1, 0);
        for index in 0..self.datagrams.sockets.len() {
            for _ in 0..BATCH {
                let (key, socket) = &mut self.datagrams.sockets[index];
                let (key, seal) = (*key, self.common.config.datagram_key);
                match socket.receive(&mut packet) {
                    Received::Nothing => break,
                    Received::From(from, len) if len <= longest => {
                        match datagram::open(&packet[..len], seal.as_ref()) {
                            Some((label, payload)) => self.take_datagram(key, &from, label, payload),
                            None => self.datagrams.junk += 1,
                        }
                    }
                    _ => self.datagrams.junk += 1,
                }
            }
        }
        self.datagrams.packet = packet;
    }

    /// Delivers it, or keeps it while the budget has room.
    fn take_datagram(
        &mut self,
        key: EndpointKey,
        from: &Address,
        Label { tag, data }: Label,
        payload: &[u8],
    ) {
        self.endpoints[key].vector().into_iter().for_each(|vector| self.learn_of(vector, from));
        let Self { endpoints, datagrams, common, .. } = self;
        let id = common.remote_at(&endpoints[key], from);
        let origin = Origin { remote: id, channel: Weak::never() };
        let arrival = Arrival { origin, tag, data, len: payload.len(), token: 0, wants_reply: false };
        let remote = common.remotes.get(id);
        let matcher = &mut common.matchers[remote.bindings.matcher];
        // A multi-receive buffer has room for any number of empty messages, so this holds for those that match too.
        if matcher.budget().is_swamped() {
            datagrams.dropped += 1;
        } else {
            let mut bytes = common.staging.take(payload.len());
            bytes.extend_from_slice(payload);
            let message = Message { arrival, payload: Payload::Here(bytes) };
            datagrams.received += 1;
            match matcher.take_receive(&arrival, remote.source, &mut common.completions) {
                Some(receive) => common.deliver_locally(receive, message),
                None if matcher.budget().has_room() => matcher.keep(message, remote),
                None => datagrams.dropped += 1,
            }
        }
        common.remotes.forget_if_unused(id);
    }
}
