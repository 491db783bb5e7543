//! Receives, peeks and cancels go to their matcher, and the messages that they take go to their channel.

use ferrofab_core::{Claim, Envelope, Fault, Memory, Peek, RecvOptions};

use super::Domain;
use crate::Transport;
use crate::deadlines::Subject;
use crate::faults::{CANCELLED, check_destination, invalid};
use crate::matcher::{Pattern, Receive};
use crate::names::{EndpointKey, MatcherKey, RemoteKey};
use crate::remotes::Remote;

/// Who a receive is posted through.
#[derive(Clone, Copy)]
pub(crate) struct Poster {
    pub(crate) matcher: MatcherKey,
    pub(crate) endpoint: Option<EndpointKey>,
}

impl Domain {
    /// The fast path of a receive. Takes `memory` if it posts it.
    #[inline(always)]
    pub(crate) fn recv_fast(&mut self, poster: Poster, memory: &mut Memory, options: &RecvOptions) -> bool {
        let source = match (poster.endpoint.and_then(|key| self.endpoints.get(key)), options.peer) {
            (Some(endpoint), _) if endpoint.has_ended() => return false,
            (_, None) => None,
            (endpoint, Some(peer)) => {
                match endpoint.and_then(|endpoint| self.channels.routed_source(endpoint, peer)) {
                    None => return false,
                    source => source,
                }
            }
        };
        let plain = options.is_plain()
            && memory.is_contiguous()
            && memory.is_writable()
            && self.common.config.fast_path;
        let Some(matcher) = self.common.matchers.get_mut(poster.matcher).filter(|_| plain) else {
            return false;
        };
        matcher.post_if_first(Pattern::new(options, source), memory, options)
    }

    /// What a receive matches, and the sender that it names, if any.
    fn pattern(
        &mut self,
        poster: Poster,
        options: &RecvOptions,
    ) -> Result<(Pattern, Option<RemoteKey>), Fault> {
        let closed = poster.endpoint.map(|key| &self.endpoints[key]).filter(|endpoint| endpoint.is_closed());
        closed.and_then(|endpoint| endpoint.ended()).map_or(Ok(()), Err)?;
        let remote = match (poster.endpoint, options.peer) {
            (_, None) => None,
            (Some(key), Some(peer)) => self.remote_of(key, peer)?,
            (None, _) => {
                return Err(invalid(
                    &"a shared context has no peers; post a directed receive through an endpoint",
                ));
            }
        };
        Ok((Pattern::new(options, remote.map(|remote| self.common.remotes.get(remote).source)), remote))
    }

    /// Takes `memory` if it accepts the receive. Returns whether it took the fast path.
    pub(crate) fn recv(
        &mut self,
        transport: &mut impl Transport,
        poster: Poster,
        memory: &mut Memory,
        options: &RecvOptions,
    ) -> Result<bool, Fault> {
        if self.recv_fast(poster, memory, options) {
            return Ok(true);
        }
        check_destination(memory, 0, options.silent)?;
        let single = options.claim.is_some() || options.timeout.is_some();
        if options.multi.is_some() && (!memory.is_contiguous() || memory.capacity() == 0 || single) {
            return Err(invalid(
                &"a multi-receive takes one buffer that is not empty, and no claim or timeout",
            ));
        }
        let (pattern, remote) = self.pattern(poster, options)?;
        let Self { channels, endpoints, common, .. } = self;
        let matcher = &mut common.matchers[poster.matcher];
        let mut accept = || {
            let mut receive = Receive::new(memory, options);
            let subject =
                Subject::Posted { matcher: poster.matcher, tagged: options.tag.is_some(), place: 0 };
            let deadlines = &mut common.completions.deadlines;
            receive.deadline =
                options.timeout.map(|timeout| deadlines.add(transport.now(), timeout, subject));
            receive
        };
        if let Some(claim) = options.claim {
            let message = matcher.take_claimed(claim)?;
            channels.deliver_kept(Some(accept()), message, common);
            return Ok(false);
        }
        let ended = poster.endpoint.filter(|_| !matcher.is_shared()).and_then(|key| endpoints[key].ended());
        matcher.admit(&pattern, ended)?;
        let mut left = matcher.open(accept(), options);
        while let Some((receive, message)) =
            common.matchers[poster.matcher].post(pattern, &mut left, ended, &mut common.completions)
        {
            channels.deliver_kept(Some(receive), message, common);
        }
        // Only a link can tell that the peer has died.
        if let Some(remote) = remote {
            let Remote { channel, endpoint, peer, .. } = *common.remotes.get(remote);
            if channel.is_some() {
                peer.into_iter().for_each(|peer| endpoints[endpoint].set_route(peer, channel));
            } else if common.matchers[poster.matcher].waits_for(remote) && !endpoints[endpoint].is_dgram() {
                channels.channel_to(remote, endpoints, common);
                self.serve(transport);
            }
        }
        Ok(false)
    }

    pub(crate) fn peek(
        &mut self,
        poster: Poster,
        options: &RecvOptions,
        action: Peek,
    ) -> Result<Option<Envelope>, Fault> {
        let (pattern, _) = self.pattern(poster, options)?;
        let matcher = &mut self.common.matchers[poster.matcher];
        let Some(arrival) = matcher.peek(&pattern) else { return Ok(None) };
        let mut envelope = Envelope::default();
        envelope.len = arrival.len;
        envelope.tag = arrival.tag.unwrap_or(0);
        envelope.data = arrival.data;
        envelope.peer = self.common.remotes.get(arrival.origin.remote).peer;
        if action != Peek::Look {
            self.claims += 1;
            let claim = Claim::from_raw(self.claims);
            matcher.claim(&pattern, claim);
            match action {
                Peek::Claim => envelope.claim = Some(claim),
                _ => self.discard(poster.matcher, claim)?,
            }
        }
        Ok(Some(envelope))
    }

    pub(crate) fn discard(&mut self, matcher: MatcherKey, claim: Claim) -> Result<(), Fault> {
        let message = self.common.matchers[matcher].take_claimed(claim)?;
        self.channels.deliver_kept(None, message, &mut self.common);
        Ok(())
    }

    pub(crate) fn cancel(&mut self, transport: &mut impl Transport, poster: Poster, context: u64) -> bool {
        let Self { channels, common, .. } = self;
        let matcher = &mut common.matchers[poster.matcher];
        if !matcher.cancel(context, &mut common.remotes, &mut common.completions) {
            if poster.endpoint.is_some_and(|key| self.cancel_triggered(key, Some(context), CANCELLED)) {
                return true;
            }
            let Self { channels, common, .. } = self;
            let undone = channels.cancel(transport, (poster.matcher, poster.endpoint), context, common);
            self.serve(transport);
            return undone;
        } else if matcher.awaits_pieces() {
            channels.cancel_pieces(poster.matcher, context, transport.now(), common);
        }
        true
    }
}
