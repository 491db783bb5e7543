//! A hello that is too long for one message of `rdma_cm`, in parts.
//!
//! Each part takes a request and its rejection. For a long greeting, the listener rejects every part but the last with
//! [`MORE`]. For a long parting, the dialler asks for each further part with one that is empty. The first release takes
//! either for another version's.

use std::collections::VecDeque;

use ferrofab_engine::LinkId;
use zerocopy::little_endian::U16;
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use super::hello::MAX_PAYLOAD;

const GREETING: u8 = 0xf2;
const PARTING: u8 = 0xf3;
/// The rejection that asks for the next part of a greeting.
pub(super) const MORE: u8 = 0xf4;

/// How many greetings, and how many partings, a transport keeps. The oldest goes.
const KEPT: usize = 1024;

/// Random, and so unknown to other diallers.
pub(super) type Ticket = [u8; 6];

#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub(super) struct Part {
    format: u8,
    ticket: Ticket,
    offset: U16,
    total: U16,
    /// As in a hello.
    pub(super) buffer_units: U16,
}

impl Part {
    pub(super) fn of_greeting(ticket: Ticket, total: usize, buffer_units: u16) -> Self {
        let (offset, total) = (0.into(), (total as u16).into());
        Self { format: GREETING, ticket, offset, total, buffer_units: buffer_units.into() }
    }

    /// The part at the start of a message that holds at most `limit` bytes, and its payload.
    pub(super) fn decode(message: &[u8], limit: usize) -> Option<(Self, &[u8])> {
        let (part, rest) = Self::read_from_prefix(message).ok()?;
        let sane = [GREETING, PARTING].contains(&part.format)
            && part.offset < part.total
            && usize::from(part.total.get()) <= MAX_PAYLOAD;
        sane.then(|| (part, &rest[..part.len(limit).min(rest.len())]))
    }

    pub(super) fn is_of_greeting(&self) -> bool {
        self.format == GREETING
    }

    fn len(&self, limit: usize) -> usize {
        usize::from(self.total.get() - self.offset.get()).min(limit - size_of::<Self>())
    }

    /// The message with this part of `whole`.
    pub(super) fn encode(&self, whole: &[u8], limit: usize) -> Vec<u8> {
        [self.as_bytes(), &whole[self.offset.get().into()..][..self.len(limit)]].concat()
    }

    pub(super) fn next(self, limit: usize) -> Option<Self> {
        let offset = self.offset + self.len(limit) as u16;
        (offset < self.total).then_some(Self { offset, ..self })
    }
}

/// What a listener keeps between requests.
#[derive(Default)]
pub(super) struct Unfinished {
    greetings: VecDeque<(Ticket, Vec<u8>)>,
    /// Each with its link, until that is closed.
    partings: VecDeque<(Ticket, Vec<u8>, Option<LinkId>)>,
}

impl Unfinished {
    /// Adds a part of a greeting. `None` if the earlier ones are missing, and otherwise the whole once it is.
    pub(super) fn add(&mut self, part: &Part, payload: &[u8]) -> Option<Option<Vec<u8>>> {
        let at = self.greetings.iter().position(|(ticket, _)| *ticket == part.ticket);
        let mut whole = at.and_then(|at| self.greetings.remove(at)).unwrap_or_default().1;
        (whole.len() == usize::from(part.offset.get())).then(|| {
            whole.extend_from_slice(payload);
            if whole.len() >= part.total.get().into() {
                return Some(whole);
            }
            self.greetings.truncate(KEPT - 1);
            self.greetings.push_front((part.ticket, whole));
            None
        })
    }

    /// Keeps a parting, and returns its first message.
    pub(super) fn start_parting(
        &mut self,
        link: LinkId,
        ticket: Ticket,
        whole: &[u8],
        limit: usize,
    ) -> Vec<u8> {
        self.partings.truncate(KEPT - 1);
        self.partings.push_front((ticket, whole.to_vec(), Some(link)));
        Part { format: PARTING, ..Part::of_greeting(ticket, whole.len(), 0) }.encode(whole, limit)
    }

    /// The message that a dialler asks for.
    pub(super) fn continue_parting(&mut self, part: &Part, limit: usize) -> Option<Vec<u8>> {
        let is_it = |(ticket, whole, _): &(_, Vec<u8>, _)| {
            (*ticket, whole.len()) == (part.ticket, part.total.get().into())
        };
        let at = self.partings.iter().position(is_it)?;
        let message = part.encode(&self.partings[at].1, limit);
        if part.next(limit).is_none() {
            self.partings.remove(at);
        }
        Some(message)
    }

    pub(super) fn has_parting(&self, link: LinkId) -> bool {
        self.partings.iter().any(|(.., owner)| *owner == Some(link))
    }

    pub(super) fn close(&mut self, link: LinkId) {
        self.partings.iter_mut().for_each(|(.., owner)| _ = owner.take_if(|owner| *owner == link));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_greeting_is_whole_only_with_every_part_in_order() {
        let whole = Vec::from_iter(0..100);
        let parts = std::iter::successors(Some(Part::of_greeting([7; 6], 100, 128)), |part| part.next(56));
        let messages = Vec::from_iter(parts.map(|part| [part.encode(&whole, 56), vec![0; 56]].concat()));
        assert_eq!(messages[1][..14], [0xf2, 7, 7, 7, 7, 7, 7, 43, 0, 100, 0, 128, 0, 43]);
        let mut unfinished = Unfinished::default();
        let outcomes = [0, 2, 0, 1, 2].map(|index| {
            let (part, payload) = Part::decode(&messages[index], 56).unwrap();
            unfinished.add(&part, payload)
        });
        assert_eq!(outcomes, [Some(None), None, Some(None), Some(None), Some(Some(whole))]);
    }

    #[test]
    fn no_part_lies_outside_its_whole() {
        for (offset, total) in [(5_u16, 5_u16), (6, 5), (0, 289)] {
            let part = Part { offset: offset.into(), ..Part::of_greeting([0; 6], total.into(), 0) };
            assert!(Part::decode(part.as_bytes(), 56).is_none());
        }
    }
}
