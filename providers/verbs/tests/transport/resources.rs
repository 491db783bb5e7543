//! Locked memory, descriptors and allocations. Each test that counts has a process of its own.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;

use ferrofab_core::{Access, ErrorKind};
use ferrofab_engine::{Action, LinkId, Posted, Transport};

use crate::failure::{in_child, spawn_again};
use crate::node::*;
use crate::one_sided::{Window, post, run};

thread_local!(static ALLOCATIONS: Cell<usize> = const { Cell::new(0) });

struct Counting;

// SAFETY: it passes every call on.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        // SAFETY: the contract is the same.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, ptr: *mut u8, layout: Layout) {
        // SAFETY: the contract is the same.
        unsafe { System.dealloc(ptr, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

#[test]
fn the_steady_state_allocates_nothing() {
    let (mut a, mut b) = pair(&hints());
    let target = Window::new(&mut b, 1000, Access::READ);
    let (bytes, mut local) = (pattern(10_000), [0; 1000]);
    let mut round = || {
        assert!(a.push(LINK, &bytes[..8], &mut 0) && a.push(LINK, &bytes, &mut 0));
        assert_eq!(post(&mut a, Action::Read, &mut local, None, target.at(0), 0), Posted::Started);
        a.transport.flush(LINK);
        until([&mut a, &mut b], |[a, b]| a.record.finished.len() == 1 && b.bytes(LINK).len() == 10_008);
        a.record.finished.clear();
        b.record.bytes.get_mut(&LINK).unwrap().clear();
    };
    round();
    let before = ALLOCATIONS.get();
    (0..100).for_each(|_| round());
    assert_eq!(ALLOCATIONS.get(), before);
}

fn pinned_kib() -> usize {
    let status = std::fs::read_to_string("/proc/self/status").unwrap();
    status.split_once("VmPin:").unwrap().1.split_whitespace().next().unwrap().parse().unwrap()
}

/// Whether this process may lock 8 MiB at most. If not, the calling test has been run again in one that may.
pub fn is_ordinary_user() -> bool {
    if in_child().is_none() {
        assert!(spawn_again("user").wait().unwrap().success());
        return false;
    }
    // SAFETY: these calls touch no memory but the limit. Root becomes nobody, and others stay as they are.
    unsafe {
        let limit = libc::rlimit { rlim_cur: 8 << 20, rlim_max: 8 << 20 };
        assert_eq!(libc::setrlimit(libc::RLIMIT_MEMLOCK, &limit), 0);
        assert!(libc::geteuid() != 0 || libc::setuid(65534) == 0);
    }
    true
}

#[test]
fn an_ordinary_user_fits_two_domains_in_8_mib_and_is_told_when_it_runs_out() {
    if !is_ordinary_user() {
        return;
    }
    let mut listener = Node::new(&hints());
    listener.address();
    assert_eq!(pinned_kib(), 0);

    let (mut a, mut b) = pair(&hints());
    cross(&mut a, &mut b, LINK, &pattern(100_000));
    let target = Window::new(&mut b, 100_000, Access::READ);
    let mut large = vec![0; 8 << 20];
    run(&mut a, Action::Read, &mut large[..100_000], None, target.at(0)).unwrap();

    assert_eq!(post(&mut a, Action::Read, &mut large, None, target.at(0), 0), Posted::Emulate);
    // SAFETY: a registration would be dropped at once.
    let error =
        unsafe { a.transport.register(large.as_mut_ptr(), large.len(), true, Access::READ) }.unwrap_err();
    assert!(error.kind() == ErrorKind::Exhausted && error.message().contains("ulimit -l"), "{error}");
    let fault = listener.transport.connect(LINK, None, &b.address(), b"hello").unwrap_err();
    assert!(fault.kind() == ErrorKind::Exhausted && fault.to_string().contains("ulimit -l"), "{fault}");
    drop(a);
    join(&mut listener, &mut b, LinkId(1));
}

#[test]
fn links_and_transports_that_come_and_go_leave_nothing_behind() {
    if in_child().is_none() {
        return assert!(spawn_again("churn").wait().unwrap().success());
    }
    let mut server = Node::new(&hints());
    let mut visit = || {
        let mut client = Node::new(&crate::stream::scarce());
        join(&mut client, &mut server, LINK);
        drop(client);
        end(&mut server, LINK);
        server.close(LINK);
        (std::fs::read_dir("/proc/self/fd").unwrap().count(), pinned_kib())
    };
    let first = visit();
    (0..10).for_each(|_| assert_eq!(visit(), first));
}
