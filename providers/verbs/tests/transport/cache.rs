//! Registrations of the program's own memory: how few, and that none is stale.

use std::os::fd::AsRawFd;
use std::ptr::null_mut;

use ferrofab_core::{
    Access, ErrorKind, Memory, RecvOptions, RmaOptions, SendOptions, WindowConfig, WindowDescriptor,
};
use seccompiler::{BpfProgram, SeccompAction, SeccompFilter};

use crate::engine::Side;
use crate::node::{hints, pattern};
use crate::quirks::{counter, imitating};

const SIZE: usize = 256 << 10;

/// Sends `memory`, and returns it with that which it was received into.
fn pass(from: &Side, to: &Side, memory: Memory, room: Memory) -> (Memory, Memory) {
    to.endpoint.recv(room, &RecvOptions::new()).unwrap();
    from.endpoint.send(memory, &SendOptions::to(from.meet(to))).unwrap();
    let [received, sent] = [to.next(&[from]), from.next(&[to])];
    assert_eq!((sent.status, received.status), (Ok(()), Ok(())));
    (sent.memory, received.memory)
}

fn map(at: *mut u8, len: usize, flags: i32, file: i32) -> *mut u8 {
    // SAFETY: a fixed mapping only ever replaces one of the test's own.
    let mapped = unsafe { libc::mmap(at.cast(), len, libc::PROT_READ | libc::PROT_WRITE, flags, file, 0) };
    assert_ne!(mapped, libc::MAP_FAILED);
    mapped.cast()
}

const PRIVATE: i32 = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS;

fn raw(ptr: *mut u8, len: usize) -> Memory {
    // SAFETY: the tests leave a mapping alone while an operation has it.
    unsafe { Memory::raw(ptr, len, None) }
}

/// The registrations that the kernel makes for both sides in `rounds` round trips of each kind of memory.
fn registrations(len: usize, rounds: usize) -> [i64; 3] {
    let sides = [(); 2].map(|()| Side::new(&hints()));
    pass(&sides[0], &sides[1], Memory::empty(), Memory::empty());
    let kinds: [&dyn Fn(&Side) -> Memory; 3] =
        [&|_| raw(map(null_mut(), len, PRIVATE, -1), len), &|_| pattern(len).into(), &|side| {
            let mut buffer = side.domain.pool(len, 1).unwrap().take().unwrap();
            buffer.extend_from_slice(&pattern(len));
            buffer.into()
        }];
    kinds.map(|make| {
        let before = counter(c"quirks_registrations");
        let [mut one, mut other] = sides.each_ref().map(make);
        for _ in 0..rounds {
            (one, other) = pass(&sides[0], &sides[1], one, other);
            (other, one) = pass(&sides[1], &sides[0], other, one);
        }
        assert!(one.as_slice().is_none_or(|bytes| bytes == pattern(len)));
        counter(c"quirks_registrations") - before
    })
}

#[test]
fn round_trips_from_the_same_memory_register_it_once_for_each_use() {
    if imitating("") {
        assert_eq!(registrations(8, 50), [0, 0, 2]);
        assert_eq!(registrations((16 << 10) + 1, 50), [3, 3, 2]);
        assert_eq!(registrations(2 << 20, 3), [3, 3, 2]);
    }
}

#[test]
fn where_memory_cannot_be_watched_it_is_copied() {
    if imitating("") {
        let (rules, refuse) = ([(libc::SYS_userfaultfd, vec![])], SeccompAction::Errno(libc::EPERM as u32));
        let machine = std::env::consts::ARCH.try_into().unwrap();
        let filter = SeccompFilter::new(rules.into(), SeccompAction::Allow, refuse, machine).unwrap();
        seccompiler::apply_filter(&BpfProgram::try_from(filter).unwrap()).unwrap();
        assert_eq!(registrations(100_000, 5), [0, 0, 2]);
    }
}

#[test]
fn memory_that_has_other_pages_sends_and_receives_by_those() {
    let (a, b) = (Side::new(&hints()), Side::new(&hints()));
    let file = tempfile::tempfile_in("/dev/shm").unwrap();
    file.set_len(SIZE as u64).unwrap();
    let (place, fixed) = (map(null_mut(), 2 * SIZE, PRIVATE, -1), PRIVATE | libc::MAP_FIXED);
    // SAFETY: each changes only the test's own mapping, and leaves its first half mapped.
    let changes: [&dyn Fn(); 8] = unsafe {
        let remap = move |from: *mut u8, len, to: *mut u8| {
            assert_eq!(
                libc::mremap(from.cast(), len, len, libc::MREMAP_MAYMOVE | libc::MREMAP_FIXED, to),
                to.cast()
            );
        };
        [
            &|| (),
            // The whole of a mapping can still be moved, though only its half was sent.
            &move || {
                remap(place, 2 * SIZE, map(null_mut(), 2 * SIZE, PRIVATE, -1));
                map(place, SIZE, fixed, -1);
            },
            &|| assert_eq!(libc::madvise(place.add(SIZE / 2).cast(), 4096, libc::MADV_DONTNEED), 0),
            &|| _ = (libc::munmap(place.cast(), SIZE), map(place, SIZE, fixed, -1)),
            &|| _ = map(place.add(4096), 4096, fixed, -1),
            &move || remap(map(null_mut(), SIZE, PRIVATE, -1), SIZE, place),
            &|| _ = map(place, SIZE, libc::MAP_SHARED | libc::MAP_FIXED, file.as_raw_fd()),
            // No event tells of this.
            &|| file.set_len(0).and_then(|()| file.set_len(SIZE as u64)).unwrap(),
        ]
    };
    for (round, change) in (1..).zip(changes) {
        change();
        pass(&b, &a, vec![round; SIZE].into(), raw(place, SIZE));
        // SAFETY: no operation has the memory.
        let bytes = unsafe { std::slice::from_raw_parts_mut(place, SIZE) };
        assert!(*bytes == *vec![round; SIZE], "the receive of round {round}");
        bytes.fill(round + 100);
        let (_, received) = pass(&a, &b, raw(place, SIZE), Vec::with_capacity(SIZE).into());
        assert!(received.as_slice() == Some(&vec![round + 100; SIZE]), "the send of round {round}");
    }
    assert_eq!(a.count("cache_registrations"), 2 * 6);
}

#[test]
fn the_cache_keeps_to_its_bound_and_lets_go_of_what_is_unmapped() {
    let (a, b) = (Side::new(&hints().set("verbs_cache_size", 3 * SIZE)), Side::new(&hints()));
    let place = map(null_mut(), 8 * SIZE, PRIVATE, -1);
    for (part, registered) in [(0, 1), (1, 2), (2, 3), (0, 3), (3, 4), (0, 4), (1, 5)] {
        pass(&a, &b, raw(place.wrapping_add(part * SIZE), SIZE), Vec::with_capacity(SIZE).into());
        assert_eq!(a.count("cache_registrations"), registered);
    }
    pass(&a, &b, raw(place, 4 * SIZE), Vec::with_capacity(4 * SIZE).into());
    assert_eq!((a.count("cache_registrations"), a.count("cached_bytes")), (5, 3 * SIZE as u64));
    // SAFETY: the mapping is the test's own.
    unsafe { libc::munmap(place.cast(), 8 * SIZE) };
    assert!(a.queue.next(Some(std::time::Duration::from_millis(50))).unwrap().is_none());
    assert_eq!(a.count("cached_bytes"), 0);
}

#[test]
fn the_caches_yield_when_locked_memory_runs_out() {
    if !crate::resources::is_ordinary_user() {
        return;
    }
    let (a, b) = (Side::new(&hints()), Side::new(&hints()));
    let kept = pass(&a, &b, pattern(3 * SIZE).into(), Vec::with_capacity(3 * SIZE).into());
    assert_eq!([&a, &b].map(|side| side.count("cached_bytes")), [3 * SIZE as u64; 2]);
    let window = a.domain.window(vec![0; 6 * SIZE].into(), &WindowConfig::new(Access::READ)).unwrap();
    assert!(window.descriptor().is_one_sided());
    assert_eq!([&a, &b].map(|side| side.count("cached_bytes")), [0; 2]);
    assert!(pass(&a, &b, kept.0, kept.1).1.as_slice() == Some(&pattern(3 * SIZE)));
}

#[test]
fn memory_for_local_use_is_not_readable() {
    let (a, b) = (Side::new(&hints()), Side::new(&hints()));
    let place = map(null_mut(), 2 * SIZE, PRIVATE, -1);
    // SAFETY: the mapping outlives the registration, which covers the memory.
    let (registration, memory) = unsafe {
        let registration = Box::new(a.domain.register_locally(place, 2 * SIZE).unwrap());
        let memory = Memory::raw(place, SIZE, Some(&registration));
        (registration, memory)
    };
    pass(&a, &b, memory, Vec::with_capacity(SIZE).into());
    assert_eq!(b.count("one_sided_operations"), 1);
    // On Soft-RoCE a region's two keys are the same.
    let mut window = WindowDescriptor::from_key(1);
    window.set_device_access(Some((place.addr() as u64, registration.local_key())));
    b.endpoint.read(Vec::with_capacity(8).into(), 8, &RmaOptions::at(&window, 0).peer(b.meet(&a))).unwrap();
    assert_eq!(b.next(&[]).status.unwrap_err().kind(), ErrorKind::BadKey);
}
