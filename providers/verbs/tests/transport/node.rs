//! A transport with a sink that records, and ways to drive several of them.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use ferrofab_core::{Address, Fault, Hints, Statistics};
use ferrofab_engine::{LinkId, ListenerId, Sink, Transport};
use ferrofab_verbs::{Verbs, VerbsTransport};

/// Only a failing test waits this long.
pub const DEADLINE: Duration = Duration::from_secs(40);

/// Incoming links are numbered from here until they are accepted.
const STRANGERS: u32 = 1000;

pub const LINK: LinkId = LinkId(0);

/// Hints for the device under test.
pub fn hints() -> Hints {
    std::env::var("RDMA_ADDR").map_or_else(|_| Hints::new(), |address| Hints::new().source(address))
}

/// Makes two tests of each function that takes hints: one through `rdma_cm`, and one over TCP.
macro_rules! both_ways {
    ($($test:ident,)*) => {
        both_ways!(rdma_cm: $($test)*);
        both_ways!(tcp: $($test)*);
    };
    ($way:ident: $($test:ident)*) => {
        mod $way {$(
            #[test]
            fn $test() {
                super::$test(crate::node::hints().set("verbs_connect", stringify!($way)));
            }
        )*}
    };
}
pub(crate) use both_ways;

/// Bytes that differ from those at any nearby offset.
pub fn pattern(len: usize) -> Vec<u8> {
    let period: Vec<u8> = (0..251).collect();
    let mut bytes = period.repeat(len.div_ceil(period.len()));
    bytes.truncate(len);
    bytes
}

#[derive(Default)]
pub struct Record {
    pub incoming: Vec<LinkId>,
    pub bytes: HashMap<LinkId, Vec<u8>>,
    pub finished: Vec<(u32, Result<(), Fault>)>,
    pub closed: HashMap<LinkId, Fault>,
    strangers: u32,
}

// SAFETY: it gives no destination.
unsafe impl Sink for Record {
    fn incoming(&mut self, _: ListenerId, _: Address) -> LinkId {
        self.strangers += 1;
        self.incoming.push(LinkId(STRANGERS + self.strangers));
        LinkId(STRANGERS + self.strangers)
    }

    fn crowded(&mut self) {}

    unsafe fn received_shared(&mut self, link: LinkId, ptr: *const u8, len: usize) {
        assert!(!self.closed.contains_key(&link), "bytes after the end of {link:?}");
        // SAFETY: the transport vouches for the range.
        self.bytes
            .entry(link)
            .or_default()
            .extend_from_slice(unsafe { std::slice::from_raw_parts(ptr, len) });
    }

    fn destination(&mut self, _: LinkId) -> Option<(*mut u8, usize)> {
        None
    }

    unsafe fn placed(&mut self, _: LinkId, _: usize) {
        unreachable!("no destination was offered");
    }

    unsafe fn finished(&mut self, _: LinkId, token: u32, status: Result<(), Fault>) {
        self.finished.push((token, status));
    }

    fn closed(&mut self, link: LinkId, fault: Fault) {
        assert_eq!(self.closed.insert(link, fault), None, "{link:?} ended twice");
    }
}

pub struct Node {
    pub transport: VerbsTransport,
    pub record: Record,
    home: Address,
    address: Option<Address>,
}

impl Node {
    pub fn new(hints: &Hints) -> Self {
        let device = Verbs::devices(hints).expect("these tests need an RDMA device").remove(0);
        let home = device.interface().address.into();
        Self { transport: device.open().unwrap(), record: Record::default(), home, address: None }
    }

    /// Where it listens, which it starts to do now if need be.
    pub fn address(&mut self) -> Address {
        self.address.get_or_insert_with(|| self.transport.listen(ListenerId(0), &self.home).unwrap()).clone()
    }

    pub fn bytes(&self, link: LinkId) -> &[u8] {
        self.record.bytes.get(&link).map_or(&[], Vec::as_slice)
    }

    pub fn ended(&self, link: LinkId) -> Option<Fault> {
        self.record.closed.get(&link).copied()
    }

    pub fn drained(&mut self, link: LinkId) -> bool {
        self.transport.in_transit(link) == 0
    }

    pub fn count(&self, name: &str) -> u64 {
        let mut statistics = Statistics::default();
        self.transport.statistics(&mut statistics);
        statistics.get(name).unwrap()
    }

    pub fn close(&mut self, link: LinkId) {
        assert!(self.transport.close(link));
        self.record.bytes.remove(&link);
        self.record.closed.remove(&link);
    }

    /// Sends as much of `bytes` from `sent` on as there is room for. Returns whether that was the last.
    pub fn push(&mut self, link: LinkId, bytes: &[u8], sent: &mut usize) -> bool {
        if *sent < bytes.len() {
            *sent += self.transport.send(link, &[], &bytes[*sent..]).unwrap_or(0);
            self.transport.flush(link);
        }
        *sent == bytes.len()
    }

    /// The newest stranger, once its greeting is whole.
    pub fn stranger(&mut self) -> Option<LinkId> {
        self.record.incoming.pop_if(|link| self.record.bytes.contains_key(link))
    }
}

/// Polls and sleeps until `done`, or returns `false` after `time`. Only the descriptors end a sleep early.
fn drive<const N: usize>(
    mut nodes: [&mut Node; N],
    time: Duration,
    mut done: impl FnMut(&mut [&mut Node; N]) -> bool,
) -> bool {
    let deadline = Instant::now() + time;
    while let Some(left) = deadline.checked_duration_since(Instant::now()) {
        nodes.iter_mut().for_each(|node| node.transport.poll(&mut node.record));
        if done(&mut nodes) {
            return true;
        }
        if nodes.iter_mut().all(|node| node.transport.arm()) {
            ferrofab_os::sleep(nodes.each_ref().map(|node| node.transport.descriptor()), Some(left)).unwrap();
        }
    }
    false
}

#[track_caller]
pub fn until<const N: usize>(nodes: [&mut Node; N], done: impl FnMut(&mut [&mut Node; N]) -> bool) {
    assert!(drive(nodes, DEADLINE, done), "it never happened");
}

/// Keeps the nodes going for `time`, in which no link may end.
#[track_caller]
pub fn endure<const N: usize>(nodes: [&mut Node; N], time: Duration) {
    drive(nodes, time, |nodes| {
        nodes.iter().for_each(|node| assert_eq!(node.record.closed, HashMap::new()));
        false
    });
}

/// Dials `b`, and returns the link by which it knows the stranger.
pub fn knock(a: &mut Node, link: LinkId, b: &mut Node, greeting: &[u8]) -> LinkId {
    a.transport.connect(link, None, &b.address(), greeting).unwrap();
    let mut stranger = None;
    until([a, b], |[a, b]| {
        assert_eq!(a.ended(link), None);
        stranger = b.stranger();
        stranger.is_some()
    });
    stranger.unwrap()
}

/// Sends `bytes` from `a` to `b`, where both call the link `link`, and checks them.
#[track_caller]
pub fn cross(a: &mut Node, b: &mut Node, link: LinkId, bytes: &[u8]) {
    let mut sent = 0;
    until([a, b], |[a, b]| {
        assert_eq!((a.ended(link), b.ended(link)), (None, None));
        a.push(link, bytes, &mut sent) && b.bytes(link).len() >= bytes.len() && a.drained(link)
    });
    assert!(b.record.bytes.remove(&link).unwrap() == bytes, "the bytes differ");
}

/// Makes a link that both sides call `link`, and on which neither has admitted the other.
pub fn join(a: &mut Node, b: &mut Node, link: LinkId) {
    let stranger = knock(a, link, b, b"hello");
    let pending = b.transport.detach(stranger).unwrap();
    b.transport.accept(link, pending).unwrap();
    cross(b, a, link, b"welcome");
}

pub fn admit(a: &mut Node, b: &mut Node, link: LinkId) {
    a.transport.admit(link).unwrap();
    b.transport.admit(link).unwrap();
    cross(a, b, link, b"admitted");
    cross(b, a, link, b"admitted");
}

/// Two nodes with an admitted [`LINK`].
pub fn pair(hints: &Hints) -> (Node, Node) {
    let (mut a, mut b) = (Node::new(hints), Node::new(hints));
    join(&mut a, &mut b, LINK);
    admit(&mut a, &mut b, LINK);
    (a, b)
}

/// Waits for the end of `link`.
#[track_caller]
pub fn end(node: &mut Node, link: LinkId) -> Fault {
    until([node], |[node]| node.ended(link).is_some());
    node.ended(link).unwrap()
}
