//! loom's checks of the ring and of sleeping, and proof that each check fails without its fence.

use std::ptr::NonNull;

use loom::sync::{Arc, Condvar, Mutex};
use loom::thread;

use super::sync::{AtomicU64, BARRIER, Fence, OMITTED, Ordering, RELEASE, UnsafeCell};
use super::{Apart, Arena, CELLS, Cell, INLINE, Place, Reader, Shared, Writer};

/// One more than the ring holds, so that the writer must wait and a cell is used again.
const RECORDS: u8 = CELLS as u8 + 1;

/// Both ends of a ring whose records all fit their cells, and the memory under them.
fn ring() -> (Box<Shared>, Writer, Reader) {
    let cells =
        std::array::from_fn(|_| Cell { stamp: AtomicU64::new(0), bytes: UnsafeCell::new([0; INLINE]) });
    let [consumed, writer_awake] = std::array::from_fn(|_| Apart::default());
    let shared = Box::new(Shared { consumed, reader: Apart::default(), writer_awake, cells });
    // SAFETY: the caller keeps the box, and no record goes to the arena.
    let place =
        Place { has_barrier: false, ..unsafe { Place::new(NonNull::from(&*shared), NonNull::dangling()) } };
    place.prepare();
    (shared, Writer::new(place, Arena::new(Box::new(false), &Default::default())), Reader::new(place))
}

fn read_into(reader: &mut Reader, seen: &mut Vec<u8>) -> bool {
    // SAFETY: each record is one byte.
    reader.read(false, |ptr, _| seen.push(unsafe { *ptr })).unwrap()
}

#[derive(Default)]
struct Doorbell(Mutex<bool>, Condvar);

impl Doorbell {
    fn ring(&self) {
        *self.0.lock().unwrap() = true;
        self.1.notify_one();
    }

    fn wait(&self) {
        let mut rung = self.0.lock().unwrap();
        while !std::mem::take(&mut *rung) {
            rung = self.1.wait(rung).unwrap();
        }
    }
}

#[test]
fn records_arrive_in_order_between_two_sides_that_sleep() {
    // The models below are exhaustive. This one has too many schedules for that.
    let mut model = loom::model::Builder::new();
    model.preemption_bound = Some(2);
    model.check(|| {
        let (_memory, mut writer, mut reader) = ring();
        let bells = Arc::new([Doorbell::default(), Doorbell::default()]);
        let theirs = Arc::clone(&bells);
        let writing = thread::spawn(move || {
            for record in 0..RECORDS {
                while writer.write(&[], &[record]).is_none() {
                    if writer.arm() {
                        theirs[0].wait();
                    }
                }
                if writer.flush() {
                    theirs[1].ring();
                }
            }
        });
        let mut seen = Vec::new();
        while seen.len() < RECORDS.into() {
            if read_into(&mut reader, &mut seen) {
                bells[0].ring();
            }
            if seen.len() < RECORDS.into() && reader.arm() {
                bells[1].wait();
            }
        }
        writing.join().unwrap();
        assert_eq!(seen, Vec::from_iter(0..RECORDS));
    });
}

fn a_reader_that_sleeps_is_woken(omitted: Option<Fence>) {
    OMITTED.set(omitted);
    loom::model(|| {
        let (_memory, mut writer, reader) = ring();
        let writing = thread::spawn(move || writer.write(&[], &[1]).is_some() && writer.flush());
        let sleeps = reader.arm();
        assert!(writing.join().unwrap() || !sleeps, "a wake-up was lost");
    });
}

fn a_reader_that_waived_the_fence_is_woken(barrier: bool) {
    BARRIER.set(barrier);
    loom::model(|| {
        let (_memory, mut writer, mut reader) = ring();
        writer.place.has_barrier = true;
        reader.place.has_barrier = true;
        assert!(writer.write(&[], &[1]).is_some() && !writer.flush());
        read_into(&mut reader, &mut Vec::new());
        let writing = thread::spawn(move || writer.write(&[], &[1]).is_some() && writer.flush());
        assert!(reader.end_waiver());
        let sleeps = reader.arm();
        assert!(writing.join().unwrap() || !sleeps, "a wake-up was lost");
    });
}

fn a_writer_that_sleeps_is_woken(omitted: Option<Fence>) {
    OMITTED.set(omitted);
    loom::model(|| {
        let (_memory, mut writer, mut reader) = ring();
        while writer.write(&[], &[1]).is_some() {
            writer.flush();
        }
        let reading = thread::spawn(move || read_into(&mut reader, &mut Vec::new()));
        let sleeps = writer.arm();
        assert!(reading.join().unwrap() || !sleeps, "a wake-up was lost");
    });
}

#[test]
fn no_wake_up_is_lost() {
    a_reader_that_sleeps_is_woken(None);
    a_writer_that_sleeps_is_woken(None);
    a_reader_that_waived_the_fence_is_woken(true);
}

#[test]
#[should_panic = "a wake-up was lost"]
fn the_barrier_after_a_waiver_is_needed() {
    a_reader_that_waived_the_fence_is_woken(false);
}

#[test]
#[should_panic = "a wake-up was lost"]
fn the_fence_after_writing_is_needed() {
    a_reader_that_sleeps_is_woken(Some(Fence::AfterWriting));
}

#[test]
#[should_panic = "a wake-up was lost"]
fn the_fence_before_the_reader_sleeps_is_needed() {
    a_reader_that_sleeps_is_woken(Some(Fence::BeforeReaderSleeps));
}

#[test]
#[should_panic = "a wake-up was lost"]
fn the_fence_after_reading_is_needed() {
    a_writer_that_sleeps_is_woken(Some(Fence::AfterReading));
}

#[test]
#[should_panic = "a wake-up was lost"]
fn the_fence_before_the_writer_sleeps_is_needed() {
    a_writer_that_sleeps_is_woken(Some(Fence::BeforeWriterSleeps));
}

#[test]
#[should_panic = "Causality violation"]
fn publishing_needs_its_release() {
    RELEASE.set(Ordering::Relaxed);
    loom::model(|| {
        let (_memory, mut writer, mut reader) = ring();
        let writing = thread::spawn(move || writer.write(&[], &[1]));
        thread::yield_now();
        read_into(&mut reader, &mut Vec::new());
        writing.join().unwrap();
    });
}
