//! RDMA reads, writes and atomics. The target never polls while they run.

use std::time::Duration;

use ferrofab_core::{Access, ErrorKind, Fault, Memory, Registration};
use ferrofab_engine::{Action, OneSided, Posted, Transport};

use crate::node::*;

/// Memory that a node has registered.
pub struct Window {
    pub registration: Registration,
    words: Vec<u64>,
}

impl Window {
    pub fn new(node: &mut Node, len: usize, remote: Access) -> Self {
        let mut words = vec![0_u64; len.div_ceil(8)];
        // SAFETY: the registration is dropped before the words.
        let registration = unsafe { node.transport.register(words.as_mut_ptr().cast(), len, true, remote) };
        Self { registration: registration.unwrap(), words }
    }

    pub fn bytes(&mut self) -> &mut [u8] {
        // SAFETY: the tests look only while no operation runs.
        unsafe { std::slice::from_raw_parts_mut(self.words.as_mut_ptr().cast(), self.words.len() * 8) }
    }

    pub fn at(&self, offset: usize) -> (u64, u64) {
        ((self.words.as_ptr().addr() + offset) as u64, self.registration.remote_key())
    }
}

/// Posts an operation. The caller keeps `local` until it has finished.
pub fn post(
    node: &mut Node,
    action: Action,
    local: &mut [u8],
    registration: Option<&Registration>,
    (address, key): (u64, u64),
    token: u32,
) -> Posted {
    // SAFETY: the caller keeps the range.
    unsafe {
        let memory = Memory::raw(local.as_mut_ptr(), local.len(), registration);
        node.transport.post(LINK, &OneSided::new(action, memory.source(0), address, key, token))
    }
}

pub fn run(
    node: &mut Node,
    action: Action,
    local: &mut [u8],
    registration: Option<&Registration>,
    remote: (u64, u64),
) -> Result<(), Fault> {
    assert_eq!(post(node, action, local, registration, remote, 7), Posted::Started);
    node.transport.flush(LINK);
    until([node], |[node]| !node.record.finished.is_empty());
    let [(7, status)] = std::mem::take(&mut node.record.finished)[..] else { panic!("not one token 7") };
    status
}

#[test]
fn reads_and_writes_of_any_length_work_with_any_registration() {
    let (mut a, mut b) = pair(&hints().set("verbs_max_transfer", "16k").set("verbs_cache_size", "10k"));
    let mut target = Window::new(&mut b, 60_000, Access::READ | Access::WRITE);
    let mut local = Window::new(&mut a, 60_000, Access::empty());
    let own = std::mem::take(&mut local.registration);
    let foreign = Window::new(&mut b, 8, Access::empty());
    for registration in [Some(&own), Some(&foreign.registration), None] {
        for len in [1, 192, 193, 8192, 8193, 16_384, 50_001] {
            let padded = |offset| [vec![0; offset], pattern(len), vec![0; 60_000 - offset - len]].concat();
            target.bytes().fill(0);
            local.bytes().copy_from_slice(&padded(3));
            run(&mut a, Action::Write, &mut local.bytes()[3..][..len], registration, target.at(5)).unwrap();
            assert!(target.bytes() == padded(5), "a write of {len}");
            local.bytes().fill(0);
            run(&mut a, Action::Read, &mut local.bytes()[1..][..len], registration, target.at(5)).unwrap();
            assert!(local.bytes() == padded(1), "a read of {len}");
        }
    }
    assert_eq!(["bounced_operations", "transient_registrations"].map(|name| a.count(name)), [12, 8]);
}

#[test]
fn atomics_fetch_the_old_word_to_any_address() {
    let (mut a, mut b) = pair(&hints());
    let target = Window::new(&mut b, 16, Access::WORD_ATOMIC);
    let mut local = Window::new(&mut a, 24, Access::empty());
    let own = std::mem::take(&mut local.registration);
    let steps = [
        (Action::FetchAdd(5), 0, 0, Some(&own)),
        (Action::CompareSwap { expected: 4, new: 9 }, 5, 3, Some(&own)),
        (Action::CompareSwap { expected: 5, new: 1 << 40 }, 5, 8, None),
        (Action::FetchAdd(u64::MAX), 1 << 40, 1, None),
    ];
    for (action, old, offset, registration) in steps {
        local.bytes().fill(0xee);
        run(&mut a, action, &mut local.bytes()[offset..][..8], registration, target.at(8)).unwrap();
        assert_eq!(local.bytes()[offset..][..8], u64::to_ne_bytes(old), "{action:?}");
    }
    assert_eq!(target.words, [0, (1 << 40) - 1]);
}

#[test]
fn operations_and_bytes_keep_their_order_when_the_queue_is_full() {
    let (mut a, mut b) = pair(&crate::stream::scarce());
    let mut target = Window::new(&mut b, 300, Access::WRITE);
    let mut sources: Vec<Vec<u8>> = (1..=40).map(|round| vec![round; 300]).collect();
    let (mut posted, mut announced, mut refusals) = (0, 0, 0);
    until([&mut a, &mut b], |[a, b]| {
        // SAFETY: the byte is inside the window.
        let landed = unsafe { target.words.as_ptr().cast::<u8>().add(299).read_volatile() };
        assert!(usize::from(landed) >= b.bytes(LINK).len(), "bytes overtook their write");
        while announced < 40 {
            if posted > announced && a.transport.send(LINK, &[0], &[]).is_some() {
                announced += 1;
            } else if posted == announced
                && post(a, Action::Write, &mut sources[posted], None, target.at(0), posted as u32)
                    == Posted::Started
            {
                posted += 1;
            } else {
                refusals += 1;
                return false;
            }
        }
        a.transport.flush(LINK);
        b.bytes(LINK).len() == 40 && a.record.finished.len() == 40
    });
    assert_eq!(a.record.finished, (0..40).map(|token| (token, Ok(()))).collect::<Vec<_>>());
    assert!(refusals > 0 && target.bytes()[..300] == [40; 300]);
}

#[test]
fn a_peer_reaches_nothing_until_it_is_admitted() {
    let (mut a, mut b) = (Node::new(&hints()), Node::new(&hints()));
    let mut target = Window::new(&mut b, 8, Access::READ | Access::WRITE | Access::WORD_ATOMIC);
    for action in [Action::Read, Action::Write, Action::FetchAdd(1)] {
        for admitted in [false, true] {
            target.bytes().fill(1);
            join(&mut a, &mut b, LINK);
            if admitted {
                b.transport.admit(LINK).unwrap();
            }
            let mut local = [2; 8];
            let status = run(&mut a, action, &mut local, None, target.at(0));
            let untouched = local == [2; 8] && target.bytes() == [1; 8];
            assert_eq!((status.is_ok(), untouched), (admitted, !admitted), "{action:?}: {status:?}");
            a.close(LINK);
            b.close(LINK);
        }
    }
}

#[test]
fn a_bad_access_fails_its_operation_touches_nothing_and_breaks_the_link() {
    let (mut a, mut b) = (Node::new(&hints()), Node::new(&hints()));
    let mut windows =
        [Access::READ, Access::WRITE, Access::WRITE].map(|access| Window::new(&mut b, 8, access));
    let released = windows[2].at(0);
    assert!(std::mem::take(&mut windows[2].registration).release());
    for remote in [windows[0].at(0), windows[1].at(1), released] {
        join(&mut a, &mut b, LINK);
        admit(&mut a, &mut b, LINK);
        let fault = run(&mut a, Action::Write, &mut [9; 8], None, remote).unwrap_err();
        assert_eq!(fault.kind(), ErrorKind::BadKey, "{fault}");
        assert_eq!(end(&mut a, LINK).kind(), ErrorKind::PeerLost);
        assert_eq!(end(&mut b, LINK).kind(), ErrorKind::PeerLost);
        a.close(LINK);
        b.close(LINK);
    }
    assert!(windows.iter().all(|window| window.words == [0]));
}

#[test]
fn keepalives_never_use_up_the_buffers_of_a_target_that_sleeps() {
    let (mut a, mut b) =
        pair(&crate::stream::scarce().set("peer_timeout", "400ms").set("verbs_ack_timeout", "1s"));
    let mut target = Window::new(&mut b, 8, Access::READ);
    target.bytes().fill(4);
    until([&mut a], |[a]| a.count("keepalives") > 10);
    let mut local = [0; 8];
    run(&mut a, Action::Read, &mut local, None, target.at(0)).unwrap();
    assert_eq!(local, [4; 8]);
}

#[test]
fn a_closed_link_leaves_the_memory_of_its_reads_alone() {
    let (mut a, mut b) = pair(&hints());
    let mut target = Window::new(&mut b, 1 << 20, Access::READ);
    target.bytes().fill(1);
    let mut local = Window::new(&mut a, 1 << 20, Access::empty());
    let own = std::mem::take(&mut local.registration);
    for token in 0..8 {
        assert_eq!(
            post(&mut a, Action::Read, local.bytes(), Some(&own), target.at(0), token),
            Posted::Started
        );
    }
    a.transport.flush(LINK);
    a.close(LINK);
    local.bytes().fill(2);
    endure([&mut a], Duration::from_millis(300));
    assert!(local.bytes() == vec![2; 1 << 20] && a.record.finished.is_empty());
}
