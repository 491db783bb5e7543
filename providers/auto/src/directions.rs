//! Finding the way to a peer's RDMA port.
//!
//! An endpoint has one address, at which it listens by tcp, so that every peer can reach it. A dialler that has an RDMA port
//! first *enquires* there. A listener that has one too answers with *directions* to it, and any other refuses. If the
//! directions lead nowhere, the dialler comes back by tcp. The engine sees one dial.

use std::collections::VecDeque;
use std::net::IpAddr;
use std::time::Duration;

use ferrofab_core::{Address, ErrorKind, Fault};
use ferrofab_engine::is_shortage;
use ferrofab_os::clock;

/// Directions are this, which ends with their version, a byte that is 1 if links are set up over TCP, and an address.
const MAGIC: &[u8] = b"FFRD\x01";
/// The answer of a listener that verbs does not lead to.
pub(crate) const NONE: &[u8] = &[0];
const LONGEST: usize = 128;

/// A host that took this long to fail by verbs is not tried again for a while.
const SLOW: Duration = Duration::from_millis(250);
const SHUNNED_FOR: Duration = Duration::from_secs(300);
const MOST_SHUNNED: usize = 4096;
/// How often directions are followed to a listener that drops the request, as a crowded one does.
const TRIES: u32 = 3;

pub(crate) fn encode(over_tcp: bool, address: &Address) -> Vec<u8> {
    [MAGIC, &[over_tcp.into()], &address.to_bytes()].concat()
}

fn decode(answer: &[u8]) -> Option<(bool, Address)> {
    let (over_tcp, address) = answer.strip_prefix(MAGIC)?.split_first()?;
    Some((*over_tcp == 1, Address::from_bytes(address).ok()?))
}

enum Step {
    /// With what has come of the answer.
    Enquiry(Vec<u8>),
    /// To this address, with so many tries left.
    Directed(Address, u32),
    /// tcp ended like this without a word, so the peer may listen on verbs alone.
    Blind(Fault),
}

/// What a dial does next.
#[derive(Debug, PartialEq)]
pub(crate) enum Next {
    Verbs(Address),
    /// With the reason, if the peer has an RDMA port.
    Tcp(Option<Fault>),
    Fail(Fault),
}

pub(crate) struct Detour {
    pub(crate) from: Option<Address>,
    pub(crate) to: Address,
    pub(crate) greeting: Vec<u8>,
    /// Whether the peer might listen on verbs alone.
    pub(crate) may_go_blind: bool,
    step: Step,
    since: Duration,
    /// How the step ended.
    fault: Option<Fault>,
}

impl Detour {
    pub(crate) fn new(from: Option<&Address>, to: &Address, greeting: &[u8]) -> Self {
        let step = Step::Enquiry(Vec::new());
        Self {
            from: from.cloned(),
            to: to.clone(),
            greeting: greeting.to_vec(),
            may_go_blind: true,
            step,
            since: clock::now(),
            fault: None,
        }
    }

    pub(crate) fn hear(&mut self, bytes: &[u8]) {
        if let Step::Enquiry(answer) = &mut self.step {
            answer.extend(bytes.iter().take(LONGEST - answer.len()));
        }
    }

    /// Returns whether that is news.
    pub(crate) fn end(&mut self, fault: Fault) -> bool {
        let first = self.fault.is_none();
        self.fault.get_or_insert(fault);
        first
    }

    /// Follows a step that has ended. `over_tcp` is how this side sets its RDMA links up.
    pub(crate) fn next(&mut self, over_tcp: bool, shunned: &mut Shunned) -> Option<Next> {
        let fault = self.fault.take()?;
        let slow = clock::now() >= self.since + SLOW;
        self.since = clock::now();
        match self.step {
            Step::Directed(..) if slow => shunned.directed.add(&self.to),
            Step::Blind(_) if slow => shunned.blind.add(&self.to),
            _ => {}
        }
        let is_shunned = self.to.socket().is_some_and(|to| shunned.blind.has(to.ip()));
        let goes_blind = self.may_go_blind && !slow && !is_shortage(fault) && !is_shunned;
        Some(match &mut self.step {
            Step::Enquiry(answer) if answer.is_empty() && !goes_blind => Next::Fail(fault),
            Step::Enquiry(answer) if answer.is_empty() => {
                self.step = Step::Blind(fault);
                Next::Verbs(self.to.clone())
            }
            Step::Enquiry(answer) => match decode(answer) {
                Some((theirs, address)) if theirs == over_tcp => {
                    self.step = Step::Directed(address.clone(), TRIES - 1);
                    Next::Verbs(address)
                }
                Some(_) => {
                    let reason =
                        &"only one of the two RDMA ports has an IP address; set verbs_connect=tcp on both";
                    Next::Tcp(Some(Fault::new(ErrorKind::Unreachable, reason)))
                }
                None => Next::Tcp(None),
            },
            Step::Directed(address, tries @ 1..) if fault.kind() == ErrorKind::PeerLost && !slow => {
                *tries -= 1;
                Next::Verbs(address.clone())
            }
            Step::Directed(..) if is_shortage(fault) => Next::Fail(fault),
            Step::Directed(..) => Next::Tcp(Some(fault)),
            Step::Blind(first) => Next::Fail(*first),
        })
    }
}

/// The hosts that verbs did not reach lately, by each kind of dial.
#[derive(Default)]
pub(crate) struct Shunned {
    pub(crate) directed: Hosts,
    blind: Hosts,
}

/// Newest first, each with the time to try again.
#[derive(Default)]
pub(crate) struct Hosts(VecDeque<(IpAddr, Duration)>);

impl Hosts {
    fn add(&mut self, peer: &Address) {
        self.0.truncate(MOST_SHUNNED - 1);
        peer.socket()
            .into_iter()
            .for_each(|socket| self.0.push_front((socket.ip(), clock::now() + SHUNNED_FOR)));
    }

    pub(crate) fn has(&self, host: IpAddr) -> bool {
        self.0.iter().find(|(each, _)| *each == host).is_some_and(|(_, until)| clock::now() < *until)
    }
}

#[cfg(test)]
mod tests {
    use std::net::SocketAddr;

    use super::*;

    const GONE: Fault = Fault::new(ErrorKind::PeerLost, &"gone");
    const NOBODY: Fault = Fault::new(ErrorKind::Unreachable, &"nobody");

    fn address(last: u8) -> Address {
        SocketAddr::from(([192, 0, 2, last], 7)).into()
    }

    /// What follows each of `ends`, of which the first comes after `answer`.
    fn steps(answer: &[u8], ends: &[Fault]) -> Vec<Next> {
        let mut detour = Detour::new(None, &address(1), b"hello");
        answer.chunks(3).for_each(|piece| detour.hear(piece));
        let next = |fault: &Fault| {
            assert!(detour.end(*fault) && !detour.end(NOBODY));
            detour.since = clock::now() + SHUNNED_FOR;
            detour.next(false, &mut Shunned::default()).unwrap()
        };
        ends.iter().map(next).collect()
    }

    #[test]
    fn a_slow_blind_dial_is_not_repeated_and_does_not_stop_enquiries() {
        let mut shunned = Shunned::default();
        let mut fail = |step, since| {
            let mut detour =
                Detour { step, since, fault: Some(NOBODY), ..Detour::new(None, &address(1), &[]) };
            detour.next(false, &mut shunned).unwrap()
        };
        fail(Step::Blind(NOBODY), Duration::ZERO);
        assert_eq!(fail(Step::Enquiry(Vec::new()), clock::now() + SHUNNED_FOR), Next::Fail(NOBODY));
        assert!(!shunned.directed.has([192, 0, 2, 1].into()));
    }

    #[test]
    fn directions_are_followed_and_tcp_is_the_last_resort() {
        let (directions, there) = (encode(false, &address(2)), || Next::Verbs(address(2)));
        assert_eq!(directions[..6], *b"FFRD\x01\0");
        assert_eq!(steps(&directions, &[GONE, NOBODY]), [there(), Next::Tcp(Some(NOBODY))]);
        assert_eq!(steps(&directions, &[GONE; 4]), [there(), there(), there(), Next::Tcp(Some(GONE))]);
        assert!(matches!(steps(&encode(true, &address(2)), &[GONE])[..], [Next::Tcp(Some(_))]));
        assert_eq!(steps(&[1; 1000], &[GONE]), [Next::Tcp(None)]);
        assert_eq!(steps(&[], &[NOBODY, GONE]), [Next::Verbs(address(1)), Next::Fail(NOBODY)]);
    }
}
