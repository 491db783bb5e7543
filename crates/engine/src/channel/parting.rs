//! What a channel does for its completed sends when its endpoint closes, or its process exits.

use super::operation::Report;
use super::{Channels, Common, Step, Turn};
use crate::Transport;
use crate::faults::CLOSED;
use crate::names::EndpointKey;

impl Channels {
    /// Starts to close an endpoint's links in good order.
    pub(crate) fn close_links(
        &mut self,
        transport: &impl Transport,
        endpoint: EndpointKey,
        common: &mut Common,
    ) {
        for key in self.links.select(|link| link.endpoint() == endpoint) {
            if let Some(channel) = self.links[key].channel() {
                let mut turn = self.turn(channel, common);
                turn.withdraw_backlog(CLOSED);
                turn.channel.allowance.parting = true;
            }
            self.links[key].start_closing(transport.now(), &mut common.agenda);
        }
    }

    /// The process is ending. The program's memory may be gone, so this reads no input and writes only copies.
    pub(crate) fn exit(&mut self, transport: &mut impl Transport, common: &mut Common) {
        for key in self.table.select(|channel| self.links[channel.link].is_open()) {
            self.turn(key, common).exit(transport);
        }
    }
}

impl Turn<'_> {
    fn exit(&mut self, transport: &mut impl Transport) {
        self.channel.allowance.parting = true;
        transport.local().into_iter().for_each(|local| _ = local.recall(self.link.id()));
        // Any write may go on with a payload that the transport has borrowed.
        if !self.channel.borrowed.iter().any(|(_, loan)| loan.is_out()) {
            while self.link.is_writable()
                && self.channel.backlog.is_some_and(|id| self.op(id).report == Report::Inject)
                && self.advance_backlog(transport) == Step::Advanced
            {}
            transport.flush(self.link.id());
        }
        // A transport closes a link with more care for the bytes in transit than the end of a process does.
        if self.link.path().lingers && transport.in_transit(self.link.id()) > 0 {
            self.link.end(CLOSED, &mut self.common.agenda);
            self.link.close(transport, false, &mut self.common.agenda);
        }
    }
}
