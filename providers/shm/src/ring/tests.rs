use std::sync::Arc;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;
use crate::segment::Segment;

/// A ring as both processes see it. The segments keep it mapped.
fn ring() -> ([Arc<Segment>; 2], Writer, Reader) {
    let (listener, file) = Segment::create().unwrap();
    let dialler = Segment::open(&file).unwrap();
    // SAFETY: the segments are returned with the ends.
    let ((writer, _), (_, reader)) =
        unsafe { (listener.ends(&Arc::default()), dialler.ends(&Arc::default())) };
    ([listener, dialler], writer, reader)
}

fn drain(reader: &mut Reader, into: &mut Vec<u8>) -> Result<bool, Corrupt> {
    // SAFETY: the writer is this thread, so the record is still.
    reader.read(false, |ptr, len| into.extend_from_slice(unsafe { std::slice::from_raw_parts(ptr, len) }))
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 32, rng_seed: RngSeed::Fixed(2), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn the_stream_is_exact_and_a_blocked_writer_is_woken(
        writes in prop::collection::vec((0..=64_usize, prop_oneof![0..80_usize, 0..3000_usize, 0..200_000_usize], 0..40_u8), 1..200),
        largest in prop_oneof![Just(24_usize), Just(900), Just(usize::MAX)],
    ) {
        let (_mapped, mut writer, mut reader) = ring();
        let source: Vec<u8> = (0..300_000_u32).map(|at| (at.wrapping_mul(0x9e37_79b1) >> 24) as u8).collect();
        let (mut sent, mut seen) = (Vec::new(), Vec::new());
        for (index, (head, body, luck)) in writes.into_iter().enumerate() {
            let (head, body) = (&source[index..index + head], &source[index * 3..][..body.min(largest)]);
            match writer.write(head, body) {
                Some(taken) => sent.extend([head, &body[..taken]].concat()),
                None => prop_assert!(writer.blocked),
            }
            if writer.blocked || luck % 8 == 0 {
                writer.flush();
            }
            if writer.blocked {
                prop_assert!(writer.arm());
                prop_assert_eq!(drain(&mut reader, &mut seen), Ok(true));
            } else if luck == 0 {
                drain(&mut reader, &mut seen).unwrap();
            }
            if luck % 4 == 0 {
                writer.trim(true);
            }
        }
        writer.flush();
        drain(&mut reader, &mut seen).unwrap();
        prop_assert!(sent == seen);
    }
}

#[test]
fn the_counts_wrap_round() {
    let (_mapped, mut writer, mut reader) = ring();
    let near_end = 0_u32.wrapping_sub(CELLS);
    writer.produced = near_end;
    writer.consumed = near_end;
    reader.consumed = near_end;
    writer.place.shared().consumed.0.store(near_end, Ordering::Relaxed);
    for cell in &writer.place.shared().cells {
        cell.stamp.store(Stamp::new(near_end - 1, 0, None).0, Ordering::Relaxed);
    }
    for value in 0..3 * CELLS {
        let mut seen = Vec::new();
        assert_eq!(writer.write(&[], &value.to_le_bytes()), Some(4));
        writer.flush();
        drain(&mut reader, &mut seen).unwrap();
        assert_eq!(seen, value.to_le_bytes());
    }
}

#[test]
fn a_scribbled_stamp_is_found_and_nothing_is_read() {
    for stamp in [
        Stamp(0x7777),
        Stamp(0),
        Stamp::new(FIRST, INLINE + 1, None),
        Stamp::new(FIRST, 2, Some(ARENA - 1)),
        Stamp(u64::MAX << 16 | u64::from(Stamp::lap_of(FIRST))),
    ] {
        let (_mapped, writer, mut reader) = ring();
        writer.place.cell(0).stamp.store(stamp.0, Ordering::Relaxed);
        assert!(reader.is_ready());
        assert_eq!(reader.read(false, |_, _| panic!("a record was read")), Err(Corrupt));
    }
}

#[test]
fn a_scribbled_count_stops_the_writer() {
    let (_mapped, mut writer, _) = ring();
    writer.place.shared().consumed.0.store(0, Ordering::Relaxed);
    assert_eq!(
        std::iter::from_fn(|| writer.write(&[], &[1]).map(|_| writer.flush())).count(),
        CELLS as usize
    );
    assert!(writer.corrupt);
}

#[test]
fn an_arena_that_cannot_grow_still_carries_everything() {
    let (_mapped, mut writer, mut reader) = ring();
    writer.arena = Arena::new(Box::new(false), &Arc::default());
    let (body, mut seen) = (Vec::from_iter((0..100_000_u32).map(|at| (at % 251) as u8)), Vec::new());
    while seen.len() < body.len() {
        assert!(writer.write(&[], &body[seen.len()..]).unwrap() <= Arena::INITIAL);
        drain(&mut reader, &mut seen).unwrap();
    }
    assert!(seen == body);
}

#[test]
fn an_exchange_uses_the_same_lines_but_never_those_that_are_unread() {
    let ((_one, mut asker, mut asked), (_other, mut answerer, mut answered)) = (ring(), ring());
    let mut places = Vec::new();
    for lap in 0..6 {
        asker.write(&[], &[lap; 1000]).unwrap();
        asker.flush();
        asked.read(false, |ptr, _| places.push(ptr)).unwrap();
        answerer.hear(&mut asked);
        answerer.write(&[], &[lap; 1000]).unwrap();
        answerer.flush();
        if lap < 5 {
            drain(&mut answered, &mut Vec::new()).unwrap();
            asker.hear(&mut answered);
        }
    }
    assert_eq!(places, [places[0]; 6]);

    // The last answer's receipt does not cover a record that was written after it.
    asker.write(&[], &[6; 1000]).unwrap();
    asker.flush();
    drain(&mut answered, &mut Vec::new()).unwrap();
    asker.hear(&mut answered);
    let mut seen = Vec::new();
    for value in 7..10 {
        asker.write(&[], &[value; 1000]).unwrap();
    }
    asker.flush();
    drain(&mut asked, &mut seen).unwrap();
    assert_eq!(seen, [6, 7, 8, 9].map(|value| [value; 1000]).concat());
}

#[test]
fn a_receipt_counts_the_short_records_too() {
    let ((_one, mut asker, mut asked), (_other, mut answerer, mut answered)) = (ring(), ring());
    for count in 1..=3 {
        asker.write(&[], &[0; 8]).unwrap();
        asker.flush();
        drain(&mut asked, &mut Vec::new()).unwrap();
        answerer.hear(&mut asked);
        answerer.write(&[], &[0; 1000]).unwrap();
        answerer.flush();
        drain(&mut answered, &mut Vec::new()).unwrap();
        assert_eq!(answered.receipt, Some(FIRST + count));
    }
}

/// Two releases meet on one host. A change that fails this needs a new number for `packet::MEMORY`.
#[test]
fn layout_2_is_unchanged() {
    use std::mem::offset_of;

    use crate::socket::packet;

    assert_eq!(
        [packet::BYTES, packet::MEMORY, packet::DOORBELL, packet::NO_MEMORY, packet::WINDOWS],
        [1, 5, 3, 4, 6]
    );
    assert_eq!([offset_of!(Shared, reader.0.awake), offset_of!(Shared, writer_awake)], [128, 256]);

    let (segment, file) = Segment::create().unwrap();
    // SAFETY: the segment outlives its ends.
    let (mut writer, _) = unsafe { segment.ends(&Arc::default()) };
    writer.receipt = 7;
    for body in [&b"short"[..], &[0xab; 200]] {
        writer.write(b"head", body).unwrap();
        writer.flush();
    }
    let file = std::fs::File::from(file);
    let at = |offset: u64, len: usize| {
        let mut bytes = vec![0; len];
        std::os::unix::fs::FileExt::read_exact_at(&file, &mut bytes, offset).unwrap();
        bytes
    };
    let (cells, arena) = (0xc000, 0x1_0000);
    assert_eq!(file.metadata().unwrap().len(), 0x42_0000);
    assert_eq!(size_of::<Shared>(), 384 + 0x4000);
    assert_eq!(at(cells, 17), b"\xb4\xb4\x09\0\0\0\0\0headshort");
    assert_eq!(at(cells + 128, 12), [0xb4, 0xb4, 204, 0, 0, 61, 0, 0, 7, 0, 0, 0]);
    // The listener's notices: its loan key, and that it can fetch, has invited nobody and visits nothing.
    assert_eq!(at(cells - 384 - 256 + 16, 24), [1_u64, 0, 0].map(u64::to_le_bytes).concat());
    assert_eq!(at(arena + 60, 5), b"head\xab");
}

/// How far into its arena a steady stream of records goes.
fn furthest(arena: &mut Arena, len: usize) -> usize {
    let mut reserve = |count| arena.reserve(count, 0, len).inspect(|_| arena.reclaim(count, 1)).unwrap().0;
    (0..20_000).map(&mut reserve).max().unwrap()
}

#[test]
fn arenas_share_their_pool_fairly_and_give_it_back() {
    let pool = Arc::default();
    let fresh = || Arena::new(Box::new(true), &pool);
    assert!(furthest(&mut fresh(), 400) < Arena::INITIAL);
    let mut first = fresh();
    assert!(furthest(&mut first, PIECE) > ARENA - 2 * PIECE);

    // With a record unread it keeps the most that an arena can have, and another still gets a usual one.
    first.reserve(0, 0, PIECE).unwrap();
    let mut second = fresh();
    assert!(furthest(&mut second, PIECE) > USUAL - 2 * PIECE && pool.take_refusal());
    first.trim(false);
    assert!(furthest(&mut second, PIECE) < USUAL);
    first.reclaim(0, 1);
    first.trim(false);
    for arena in [&mut second, &mut first] {
        assert!((USUAL..ARENA / 2).contains(&furthest(arena, PIECE)));
    }

    for busy in [true, false] {
        assert!(pool.has_claimants(), "{busy}");
        [&mut first, &mut second].into_iter().for_each(|arena| arena.trim(true));
    }
    assert!(!pool.has_claimants() && furthest(&mut first, 400) < Arena::INITIAL);
}

#[test]
fn an_arena_that_has_wrapped_round_still_grows_for_a_reader_that_is_away() {
    let (_mapped, mut writer, mut reader) = ring();
    let (mut sent, mut seen) = (Vec::new(), Vec::new());
    for value in 0..100 {
        assert_eq!(writer.write(&[], &[value; 1000]), Some(1000));
        writer.flush();
        sent.extend([value; 1000]);
        if value < 3 {
            drain(&mut reader, &mut seen).unwrap();
        }
    }
    drain(&mut reader, &mut seen).unwrap();
    assert!(sent == seen);
}
