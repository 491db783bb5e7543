//! A connection that comes in on a rail, until it has proved which bond it belongs to.
//!
//! ```text
//! leader                           follower
//!   Greeting (bond, lane, nonce)  -->
//!                                 <--  Challenge (nonce, proof)
//!   Response (proof, position)    -->
//!                                 <--  a segment (position)
//! ```

use std::time::Duration;

use ferrofab_core::Fault;
use zerocopy::{FromBytes, IntoBytes};

use super::rails::{Place, Rails};
use super::wire::{BondId, Challenge, Greeting, MAGIC, Response, Secret, answer};
use crate::faults::violation;

/// More than any step of the handshake has.
const MAX_HEARD: usize = 64;

/// What has come on a connection that is no member yet.
#[derive(Default)]
pub(super) struct Heard {
    pub(super) bytes: Vec<u8>,
    pub(super) fault: Option<Fault>,
}

impl Heard {
    /// # Safety
    ///
    /// `ptr` is readable for `len` bytes.
    pub(super) unsafe fn take(&mut self, ptr: *const u8, len: usize) {
        if self.bytes.len() + len > MAX_HEARD {
            self.fault.get_or_insert(violation(&"too many bytes in the handshake of a rail"));
        } else {
            // SAFETY: these are the caller's bytes.
            self.bytes.extend((0..len).map(|at| unsafe { ptr.add(at).read_volatile() }));
        }
    }
}

#[derive(Default)]
pub(super) struct Stranger {
    pub(super) heard: Heard,
    /// When it was first looked at.
    pub(super) since: Option<Duration>,
    /// Its greeting, and the proof that it owes.
    challenged: Option<(Greeting, blake3::Hash)>,
    unsent: Option<Challenge>,
}

/// What this side knows of the bond that a greeting names.
pub(super) enum Known {
    No,
    /// This side leads it.
    Leading,
    Following(Secret),
}

pub(super) enum Step {
    Waits,
    Ends,
    /// The transport has no such connection any more.
    Lost,
    /// It is a member of this bond in this lane, and has had so much of the stream.
    Joins(BondId, u16, u64),
}

impl Stranger {
    pub(super) fn go_on(
        &mut self,
        rails: &mut Rails,
        place: Place,
        find: impl FnOnce(&BondId, bool) -> Known,
    ) -> Step {
        let way = &mut rails.ways[place.way];
        let expected = if self.challenged.is_some() { size_of::<Response>() } else { size_of::<Greeting>() };
        if self.heard.fault.is_some() || self.heard.bytes.len() > expected {
            return Step::Ends;
        } else if let Some((greeting, proof)) = self.challenged {
            return match Response::read_from_bytes(&self.heard.bytes) {
                Err(_) => Step::Waits,
                Ok(response) if proof == response.proof && way.admit(place.link).is_ok() => {
                    Step::Joins(greeting.bond, u16::from_le_bytes(greeting.lane), response.acknowledged)
                }
                Ok(_) => Step::Ends,
            };
        }
        let Ok(greeting) = Greeting::read_from_bytes(&self.heard.bytes) else { return Step::Waits };
        if greeting.magic != MAGIC {
            return Step::Ends;
        }
        let secret = match find(&greeting.bond, greeting.joins == 1) {
            Known::Following(secret) => secret,
            known => {
                way.reject(
                    place.link,
                    &[if let Known::Leading = known { answer::KNOWN } else { answer::UNKNOWN }],
                );
                return Step::Ends;
            }
        };
        let nonce = rails.secrets.draw();
        let challenge = Challenge {
            answer: answer::CHALLENGE,
            nonce,
            proof: secret.proof(false, &greeting, &nonce).into(),
        };
        let accepted = way.detach(place.link).is_some_and(|pending| way.accept(place.link, pending).is_ok());
        self.challenged = Some((greeting, secret.proof(true, &greeting, &nonce)));
        self.heard.bytes.clear();
        if !accepted {
            return Step::Lost;
        }
        self.unsent = Some(challenge);
        Step::Waits
    }

    /// Writes the challenge, for which a connection that is still being set up has no room. Returns whether it has yet
    /// to leave.
    pub(super) fn speak(&mut self, rails: &mut Rails, place: Place) -> bool {
        if self.challenged.is_none() {
            return false;
        }
        let way = &mut rails.ways[place.way];
        self.unsent.take_if(|challenge| way.send(place.link, challenge.as_bytes(), &[]).is_some());
        way.flush(place.link);
        self.unsent.is_some() || way.held(place.link) > 0
    }
}
