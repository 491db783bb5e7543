//! The bodies of the fuzz targets: one for each decoder of what a peer sends.
//!
//! Each panics if the library does, or if an operation does not complete exactly once.

mod script;
mod side;
mod tap;

use std::time::Duration;

use ferrofab_core::{
    Access, Address, Atomic, AtomicOp, Buffer, CompletionLevel, Memory, RecvOptions, RmaOptions, SendOptions,
    WindowConfig, WindowDescriptor,
};
use script::Script;
use side::{EAGER_LIMIT, Side, name};
use tap::Wire;

/// Names for what an input led to.
pub type Reached = Vec<String>;

const GUARD: u8 = 0xa5;

/// Frames on an established link, with receives, windows and every kind of operation in flight.
pub fn frames(input: &[u8]) -> Reached {
    let mut script = Script(input);
    let mut victim = Side::established(script.byte());
    let mut after = Buffer::from(vec![GUARD; 256]);
    let (before, writable, readable) = (after.split_to(64), after.split_to(64), after.split_to(64));
    let open = |memory: Buffer, access, key| {
        victim.domain.window(memory.into(), &WindowConfig::new(access).key(key))
    };
    let windows = [open(writable, Access::all(), 0).unwrap(), open(readable, Access::READ, 1).unwrap()];
    (0..POSTS).for_each(|kind| post(&mut victim, kind));
    while !script.0.is_empty() {
        match script.byte() {
            0 => victim.feed(&script.answer(), script.byte()),
            1..208 => victim.feed(&script.frame(), script.byte()),
            208..213 => victim.wire().now += Duration::from_millis(1 << (script.byte() % 12)),
            213 => _ = victim.endpoint.abort(Some(victim.peer)),
            214..216 => victim.forget_peer(),
            216..224 => victim.feed(script.bytes(), script.byte()),
            224..240 => post(&mut victim, script.byte() % POSTS),
            240..243 => _ = victim.endpoint.cancel(script.byte().into()),
            243..246 => victim.peek(script.byte()),
            246..250 => victim.wire().room = usize::from(script.byte()) * 4,
            250..252 => victim.wire().finishes = Some(script.byte() < 200),
            252 => _ = victim.endpoint.shutdown(),
            253 => victim.wire().ends = true,
            254.. => _ = windows[0].close(),
        }
        victim.progress();
    }
    let readable = windows[1].close().unwrap();
    let kept = [&before[..], &after, readable.as_slice().unwrap()].concat();
    assert!(kept.iter().all(|byte| *byte == GUARD), "a peer wrote where it had no right to");
    victim.finish()
}

const POSTS: u8 = 12;

fn post(side: &mut Side, kind: u8) {
    let mut window = WindowDescriptor::from_key(9);
    window.set_device_access((kind == 11).then_some((4096, 9)));
    let room = |len| Memory::from(Vec::with_capacity(len));
    let peer = side.peer;
    if kind == 7 {
        side.expect_pieces();
    }
    side.post(|endpoint, context| {
        let (send, recv) = (SendOptions::to(peer).context(context), RecvOptions::new().context(context));
        let mut rma = RmaOptions::at(&window, 0).peer(peer).context(context);
        rma.timeout = context.is_multiple_of(2).then_some(Duration::from_millis(100));
        if context > POSTS.into() && context.is_multiple_of(3) {
            rma = rma.stride(2, 3);
        }
        match kind {
            0 => endpoint.read(room(4), 4, &rma),
            1 => endpoint.send(vec![1; 2 * EAGER_LIMIT].into(), &send),
            2 => endpoint.send(vec![2; 8].into(), &send.level(CompletionLevel::Matched)),
            3 => endpoint.fetch_atomic(&Atomic::new(AtomicOp::Sum, &[1_u8]), room(1), &rma),
            4 | 11 => endpoint.write(vec![3; 100].into(), &rma.data(1)),
            5 => endpoint.recv(room(4), &recv),
            6 => endpoint.recv([room(3), room(0), room(90)].into_iter().collect(), &recv.tag(0).peer(peer)),
            7 => endpoint.recv(room(64), &recv.tag(1).ignore(2).multi(8)),
            8 => endpoint.recv(room(0), &recv),
            9 => endpoint.send(
                [vec![4; 70], vec![5; 70]].into_iter().collect(),
                &send.level(CompletionLevel::Delivered),
            ),
            _ => endpoint.send(vec![6].into(), &send.fence()),
        }
    });
}

/// What a dialler sends.
pub fn handshake_as_listener(input: &[u8]) -> Reached {
    handshake(input, false)
}

/// What a listener answers.
pub fn handshake_as_dialler(input: &[u8]) -> Reached {
    handshake(input, true)
}

/// A real engine plays the other side, so that proofs can hold, and the input tampers with what it sends.
fn handshake(input: &[u8], dials: bool) -> Reached {
    let mut script = Script(input);
    let (mode, shares_key) = (script.byte(), script.byte() & 1 == 0);
    let mut victim = Side::open(mode, dials, "key");
    let mut other = Side::open(mode, !dials, if shares_key { "key" } else { "another" });
    [POSTS - 1, 1, 6].into_iter().for_each(|kind| post(&mut victim, kind));
    let mut genuine = Vec::new();
    while !script.0.is_empty() {
        other.feed(&victim.output(), 0);
        genuine.extend(other.output());
        match script.byte() {
            0..128 => victim.feed(&std::mem::take(&mut genuine), script.byte()),
            128..160 => {
                let len = genuine.len().min(script.byte().into());
                victim.feed(genuine.drain(..len).as_slice(), 0);
            }
            160..192 => _ = genuine.get_mut(usize::from(script.byte())).map(|byte| *byte ^= script.byte()),
            192..216 => victim.feed(&script.frame(), script.byte()),
            216..232 => victim.feed(script.bytes(), script.byte()),
            232..240 => victim.feed(&genuine, 0),
            240..248 => victim.wire().now += Duration::from_millis(1 << (script.byte() % 17)),
            248.. => victim.wire().ends = true,
        }
        victim.progress();
    }
    let established = victim.domain.statistics().get("links_established") != Some(0);
    assert!(shares_key || !(established || victim.wire().admitted), "a peer got in without the job key");
    let verdict = if established { "established" } else { "not established" };
    [victim.finish(), other.finish(), vec![verdict.into()]].concat()
}

/// The segments of a bond, and the handshakes on its rail. A real engine plays the other side, and the input tampers.
pub fn segments(input: &[u8]) -> Reached {
    let mut script = Script(input);
    let mut sides = Side::pair(script.byte() | 8);
    sides.iter_mut().for_each(|side| (0..POSTS - 1).for_each(|kind| post(side, kind)));
    while !script.0.is_empty() {
        let [victim, other] = &mut sides;
        let (step, on_rail) = (script.byte(), script.byte() & 1 == 0);
        let wire = |side: &Side, change: &mut dyn FnMut(&mut Wire)| {
            let mut wire = if on_rail { side.rail() } else { side.wire() };
            change(&mut wire)
        };
        let mut pass = |from: &Side, to: &Side, tampers: bool| {
            let mut bytes = Vec::new();
            wire(from, &mut |from| bytes = std::mem::take(&mut from.output));
            if let Some(byte) = bytes.get_mut(usize::from(script.byte())).filter(|_| tampers) {
                *byte ^= script.byte();
            }
            wire(to, &mut |to| to.input.extend(bytes.chunks(usize::from(step) + 1).map(Vec::from)));
        };
        match step {
            0..160 => {
                pass(victim, other, false);
                pass(other, victim, step >= 128);
            }
            160..192 => {
                // A head with a small length, offset and acknowledgement, any flags, and then its payload.
                let [len, flags, offset, acknowledged] = [(); 4].map(|()| u64::from(script.byte()));
                let head = [len | flags << 24, 4 * offset, acknowledged].map(u64::to_le_bytes).concat();
                wire(victim, &mut |wire| wire.input.push([&head[..], &vec![0; len as usize]].concat()));
            }
            192..200 => wire(victim, &mut |wire| wire.input.push(script.bytes().to_vec())),
            200..224 => wire(victim, &mut |wire| wire.ends = true),
            224..232 => wire(other, &mut |wire| wire.ends = true),
            232..240 => wire(victim, &mut |wire| wire.room = usize::from(script.byte())),
            240..248 => victim.wire().now += Duration::from_millis(1 << (script.byte() % 12)),
            248.. => post(victim, script.byte() % POSTS),
        }
        sides.iter_mut().for_each(Side::progress);
    }
    let resumed = sides[0].domain.statistics().get("links_resumed") != Some(0);
    sides.into_iter().flat_map(Side::finish).chain(resumed.then(|| "resumed".into())).collect()
}

/// Packets from a peer and from strangers. With a job key, only one that this side sealed itself may be taken.
pub fn datagrams(input: &[u8]) -> Reached {
    let mut script = Script(input);
    let keyed = script.byte() & 1 != 0;
    let mut victim = Side::of_datagrams(if keyed { "key" } else { "" });
    let mut sealed = 0;
    while !script.0.is_empty() {
        let (step, sender) = (script.byte(), script.byte());
        let from = if sender < 128 { name(true) } else { Address::opaque(&[sender]).unwrap() };
        let arrive = |victim: &Side, packet| victim.wire().packets.push_back((from, packet));
        match step {
            0..128 => arrive(&victim, script.packet()),
            128..144 => arrive(&victim, script.bytes().to_vec()),
            144..176 => {
                let options = SendOptions::to(victim.peer).tag(sender.into());
                victim.endpoint.inject(&[1, 2, 3], &options).unwrap();
                let mut packet = victim.output();
                match packet.get_mut(usize::from(script.byte())) {
                    Some(byte) => *byte ^= script.byte().max(1),
                    None => sealed += 1,
                }
                arrive(&victim, packet);
            }
            176..232 => post(&mut victim, sender % POSTS),
            232..240 => _ = victim.endpoint.cancel(sender.into()),
            240..248 => victim.peek(sender),
            248.. => victim.forget_peer(),
        }
        victim.progress();
    }
    let statistics = victim.domain.statistics();
    let count = |name| statistics.get(name).unwrap();
    assert!(!keyed || count("datagrams_received") <= sealed, "a packet got in without the job key");
    let counts = ["datagrams_dropped", "junk_datagrams"].into_iter().filter(|name| count(name) > 0);
    victim.finish().into_iter().chain(counts.map(String::from)).collect()
}

/// An address that a peer sent.
pub fn address(input: &[u8]) -> Reached {
    let Ok(address) = Address::from_bytes(input) else { return vec!["refused".into()] };
    let bytes = address.to_bytes();
    assert!(bytes.len() <= Address::MAX_BYTES);
    assert_eq!(Address::from_bytes(&bytes).unwrap(), address);
    assert!(!address.to_string().contains(char::is_control));
    vec!["read".into()]
}

/// A window descriptor that a peer sent, and then operations on it at an offset.
pub fn window_descriptor(input: &[u8]) -> Reached {
    let (bytes, rest) = input.split_at(input.len().min(40));
    assert!(rest.is_empty() || WindowDescriptor::from_bytes(input).is_err());
    let Ok(window) = WindowDescriptor::from_bytes(bytes) else { return vec!["refused".into()] };
    assert_eq!(WindowDescriptor::from_bytes(&window.to_bytes()).unwrap(), window);
    let mut script = Script(rest);
    let mut side = Side::established(script.byte());
    let options = RmaOptions::at(&window, script.word()).peer(side.peer);
    let add = Atomic::new(AtomicOp::Sum, &[1_u64]);
    side.post(|endpoint, id| endpoint.fetch_atomic(&add, vec![0; 8].into(), &options.context(id)));
    side.post(|endpoint, id| endpoint.read(vec![0; 9].into(), 9, &options.context(id)));
    side.post(|endpoint, id| {
        endpoint.write([[1; 70], [2; 70]].map(Vec::from).into_iter().collect(), &options.context(id))
    });
    side.wire().finishes = Some(script.byte() < 200);
    side.progress();
    [side.finish(), vec!["read".into()]].concat()
}
