//! What a program's `tracing` subscriber may do.

use std::sync::{Arc, Mutex};

use crate::node::{Node, PROVIDERS, hints};

/// Under the domain's lock, this would never return.
#[test]
fn a_subscriber_may_call_the_domain_that_it_hears_from() {
    for provider in PROVIDERS {
        let [node, other] = [(); 2].map(|()| Node::open(&hints(provider)));
        let (domain, seen) = (Arc::clone(&node.domain), Arc::new(Mutex::new(None)));
        let noted = Arc::clone(&seen);
        let writer = move || {
            *noted.lock().unwrap() = domain.statistics().get("links_established");
            std::io::sink()
        };
        let subscriber =
            tracing_subscriber::fmt().with_max_level(tracing::Level::DEBUG).with_writer(writer).finish();
        // With only one, `tracing` would let another test's thread decide for all that nobody listens.
        let _second = tracing::Dispatch::new(tracing::subscriber::NoSubscriber::new());
        tracing::subscriber::with_default(subscriber, || node.link(&other));
        assert_eq!(*seen.lock().unwrap(), Some(1), "{provider}");
    }
}
