//! What real hosts do to a program: containers, odd interfaces, firewalls, workers, signals and typing mistakes.

mod interfaces;
mod ports;
mod signals;
mod warnings;

use crate::Role;

pub const SCENARIOS: &[Role] = &[
    ("network_bridge_made_first", interfaces::bridge_made_first),
    ("network_link_local_only", interfaces::link_local_only),
    ("port_range", ports::range),
    ("forked_worker_keeps_no_address", ports::closed_beside_a_worker),
    ("forked_worker_outlives_its_parent", ports::killed_beside_a_worker),
    ("signals_end_waits_on_request", signals::end_waits_on_request),
    ("signals_skip_our_threads", signals::skip_our_threads),
    ("auto_says_why_not_shm", warnings::why_not_shm),
    ("auto_says_why_not_verbs", warnings::why_not_verbs),
    ("tcp_warns_of_a_variable_once", warnings::unknown_variable),
];

pub const PEERS: &[Role] = &[
    ("forking_server", ports::forking_server),
    ("greeter", interfaces::greeter),
    ("caller", warnings::caller),
    ("opener", warnings::opener),
];

/// These would do the same on either endpoint type.
pub const WITHOUT_ENDPOINT_TYPE: [&str; 5] = [
    "network_bridge_made_first",
    "signals_end_waits_on_request",
    "signals_skip_our_threads",
    "auto_says_why_not_verbs",
    "tcp_warns_of_a_variable_once",
];
