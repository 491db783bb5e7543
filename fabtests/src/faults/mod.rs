//! Cases in which a peer is absent, busy, flooded or not to be trusted, or the program makes a mistake.

mod absent;
mod busy;
mod clients;
mod flood;
mod giving_up;
mod handles;
mod keys;
mod misuse;
mod restart;
mod station;

use ferrofab_core::Capabilities as Can;

use crate::Case;

/// What the cases about restarts and busy peers need.
const DIRECTED: Can = Can::TAGGED.union(Can::DIRECTED_RECV);
const DETECTS: Can = Can::FAILURE_DETECTION;

/// A case whose deadlines are all [`busy::DEADLINE`].
fn hasty(body: fn(&crate::Side) -> crate::Outcome) -> Case {
    Case::new(body).set("connect_timeout", "1s").set("peer_timeout", "1s")
}

fn impatient(body: fn(&crate::Side) -> crate::Outcome) -> Case {
    let needs = Can::TAGGED | Can::RMA | Can::MATCH_COMPLETE | Can::GIVING_UP;
    Case::new(body).needs(needs).set("cancel_timeout", "50ms")
}

fn serving(body: fn(&crate::Side) -> crate::Outcome) -> Case {
    Case::new(body).rdm().needs(Can::MSG | Can::TAGGED | Can::SOURCE | Can::PEER_EVENTS)
}

cases! { __faults;
    /// Every kind of operation towards nobody fails and names the address, which works once the peer is up.
    nobody_listens: hasty(absent::nobody_listens).rdm().needs(DETECTS)
        .needs(DIRECTED.union(Can::RMA).union(Can::ATOMIC));
    /// A connection to nobody fails and names the address, which works once the listener is up.
    nobody_accepts: Case::new(absent::nobody_accepts).msg().needs(Can::MSG | DETECTS);
    /// A name that cannot be resolved is an error that quotes it.
    bad_names: Case::new(absent::bad_names).rdm();
    /// A peer restarts at its address: old operations fail, and new messages arrive once and in order.
    restart: Case::new(restart::one_side).rdm().needs(DIRECTED | DETECTS);
    /// A peer restarts, and then both sides send first at once.
    restart_crossing: Case::new(restart::crossing).rdm().needs(DIRECTED | DETECTS);
    /// Both sides restart, and both send first at once.
    restart_both: Case::new(restart::both_sides).rdm().needs(DIRECTED | DETECTS);
    /// Nothing fails while a peer computes past every deadline, and the transfers resume.
    busy_peer: hasty(busy::with_a_link).needs(DIRECTED);
    /// First contact waits for a listener that computes past every deadline.
    busy_listener: hasty(busy::listener).needs(Can::MSG);
    /// First contact survives a dialler that computes past every deadline.
    busy_dialler: hasty(busy::dialler).needs(Can::MSG);
    /// A send, read or write that a stuck peer holds up can be cancelled, and other peers go on.
    stuck_cancel: impatient(giving_up::cancel);
    /// A send, read or write that a stuck peer holds up ends at its timeout, and other peers go on.
    stuck_timeout: impatient(giving_up::timeout);
    /// Aborting a stuck peer ends what was posted to it, and other peers go on.
    stuck_abort: impatient(giving_up::abort);
    /// A receive whose sender is stuck after the match can be cancelled.
    stuck_sender: impatient(giving_up::matched_receive);
    /// A receive that nothing matches ends at its timeout, and takes no later message.
    recv_timeout: impatient(giving_up::unmatched_receive);
    /// A close whose injects a stuck peer never takes returns an error, also if that peer ends the link first.
    stuck_close: impatient(giving_up::lossy_close).needs(Can::FLOW_CONTROL).set("close_timeout", "1s");
    /// An accepted request whose peer is stuck fails at `accept_timeout`.
    stuck_handshake: impatient(giving_up::unfinished_handshake).msg().set("accept_timeout", "50ms");
    /// A server answers clients that it never inserted, however many unmatched messages earlier ones left.
    departed_clients: serving(clients::departed)
        .set("unexpected_messages", "16").set("unexpected_bytes", "2000").set("credit_messages", "4");
    /// Removing a peer closes its link, and the peer can come again.
    removed_client: serving(clients::removed);
    /// Idle links close past `max_links`, and their peers can come again.
    idle_clients: serving(clients::idle).set("max_links", "2");
    /// A receive that was directed at a peer whose idle link has closed fails once that peer restarts.
    idle_restart: serving(clients::restarted_while_idle).needs(Can::DIRECTED_RECV).set("max_links", "1");
    /// An endpoint that asks for it hears once of each idle peer that is lost or closes.
    peer_gone: serving(clients::gone).needs(Can::GIVING_UP);
    /// A flood is slowed towards its receiver only, and then all of it arrives.
    flood_slowed: Case::new(flood::slows_one_peer)
        .needs(Can::TAGGED | Can::SHARED_TRANSMIT | Can::SHARED_RECEIVE | Can::FLOW_CONTROL)
        .set("unexpected_messages", "512").set("unexpected_bytes", "64k").set("transmit_depth", "64");
    /// A message is received from behind 20,000 unmatched ones, and then they all arrive.
    flood_overtaken: Case::new(flood::overtaken).needs(Can::TAGGED | Can::FLOW_CONTROL).set("unexpected_bytes", "512k");
    /// An unknown or removed peer is refused by every kind of post.
    unknown_peer: Case::new(misuse::unknown_peer).rdm().needs(DIRECTED.union(Can::RMA).union(Can::ATOMIC));
    /// A call that comes too early or too late is refused.
    call_order: Case::new(misuse::call_order).needs(Can::MSG);
    /// A size past its limit is refused at once, and one at the limit works.
    size_limits: Case::new(misuse::size_limits).needs(Can::MSG.union(Can::RMA).union(Can::ATOMIC));
    /// A post past a context's depth would block, until an operation ends.
    depth_limits: Case::new(misuse::depth_limits).rdm().needs(Can::MSG | Can::SHARED_TRANSMIT)
        .set("transmit_depth", "8").set("receive_depth", "8");
    /// A bad setting is an error that names it.
    bad_settings: Case::new(misuse::bad_settings).rdm();
    /// An endpoint is dropped with work in flight, and every operation on both sides ends once.
    dropped_endpoint: Case::new(handles::dropped_endpoint).needs(DIRECTED | Can::RMA | Can::MATCH_COMPLETE | DETECTS);
    /// Every handle is dropped with work in flight, in any order, and the peer's operations all end.
    dropped_handles: Case::new(handles::dropped_in_any_order).needs(DIRECTED | Can::RMA | Can::MATCH_COMPLETE | DETECTS);
    /// A handle that is never dropped keeps alive all that its work needs.
    forgotten_endpoint: Case::new(handles::forgotten_endpoint).needs(Can::MSG);
    /// A job key in code admits a peer whose key is in a file, whatever its line end.
    job_key: Case::new(keys::right_key).needs(Can::MSG | Can::JOB_KEY);
    /// A peer with another job key, or none, is refused before any message or RMA.
    job_key_wrong: Case::new(keys::wrong_key).needs(Can::MSG | Can::RMA | Can::JOB_KEY);
    /// The keys of engine-served windows follow no pattern.
    window_keys: Case::new(keys::window_keys).rdm().needs(Can::RMA | Can::WINDOW_KEYS);
}
