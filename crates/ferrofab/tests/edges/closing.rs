//! Closing and dropping wait for nobody who may never come.

use std::sync::atomic::{AtomicBool, Ordering};

use ferrofab::{Access, EndpointConfig, RmaOptions, WindowConfig};

use crate::node::{Node, PATIENCE, PROVIDERS, hints, until};

#[test]
fn closing_after_an_injected_write_needs_no_poll_from_the_target() {
    for provider in PROVIDERS {
        let [writer, target] = [(); 2].map(|()| Node::open(&hints(provider)));
        let peer = writer.link(&target);
        let window = target.domain.window(vec![0; 2].into(), &WindowConfig::new(Access::WRITE)).unwrap();
        writer.endpoint.inject_write(b"hi", &RmaOptions::at(&window.descriptor(), 0).peer(peer)).unwrap();
        writer.endpoint.close().expect(provider);
        assert!(writer.poll().is_none(), "{provider}: the write was reported as failed");
        until(|| {
            let mut bytes = [0; 2];
            target.domain.progress();
            window.read(0, &mut bytes).unwrap();
            (&bytes == b"hi").then_some(())
        });
    }
}

#[test]
fn a_forked_child_drops_an_event_queue_while_another_thread_has_the_domain() {
    let fabric = ferrofab::open(&hints("tcp")).unwrap();
    let (domain, events) = (fabric.domain().unwrap(), fabric.event_queue().unwrap());
    let endpoint =
        domain.endpoint(&EndpointConfig::msg(&events, &domain.completion_queue().unwrap())).unwrap();
    events.descriptor().unwrap();
    events.arm().unwrap();
    let (polled, stop) = (AtomicBool::new(false), AtomicBool::new(false));
    let mut handles = Some((endpoint, events));
    let failure = std::thread::scope(|scope| {
        // This thread is nearly always inside the lock, so some of the forks copy it held.
        scope.spawn(|| {
            while !stop.load(Ordering::Relaxed) {
                domain.progress();
                polled.store(true, Ordering::Relaxed);
            }
        });
        until(|| polled.load(Ordering::Relaxed).then_some(()));
        // SAFETY: the child only drops handles, which the library allows, and leaves without unwinding.
        let fork_and_drop = |_| unsafe {
            let (child, mut status) = (libc::fork(), -1);
            if child == 0 {
                libc::alarm(PATIENCE.as_secs() as u32);
                drop(handles.take());
                libc::_exit(0);
            } else if child > 0 {
                libc::waitpid(child, &raw mut status, 0);
            }
            status
        };
        let failure = (0..16).map(fork_and_drop).find(|status| *status != 0);
        stop.store(true, Ordering::Relaxed);
        failure
    });
    assert_eq!(failure, None, "a child's wait status");
}
