//! Warnings about how a host is set up, which its user must see even if the program keeps no log.

use std::collections::BTreeSet;
use std::fmt::Display;
use std::io::Write;
use std::sync::{Mutex, PoisonError};

use tracing::subscriber::NoSubscriber;

/// Gives the process's first warning on each `topic` to the `tracing` subscriber, or without one to standard error.
/// There must be few topics, and no domain's lock may be held.
pub fn warn_once(topic: &str, warning: impl Display) {
    static WARNED: Mutex<BTreeSet<String>> = Mutex::new(BTreeSet::new());
    if !WARNED.lock().unwrap_or_else(PoisonError::into_inner).insert(topic.into()) {
        return;
    }
    if tracing::dispatcher::get_default(|subscriber| subscriber.is::<NoSubscriber>()) {
        // One write keeps the lines of many ranks apart. There is nowhere to say that it failed.
        let _ = std::io::stderr().write_all(format!("ferrofab: warning: {warning}\n").as_bytes());
    } else {
        tracing::warn!("{warning}");
    }
}
