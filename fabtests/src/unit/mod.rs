//! Cases that each try one kind of object.

mod av;
mod cntr;
mod cq;
mod dom;
mod eq;
mod getinfo;
mod mr;
mod setopt;
mod threads;
mod waiting;

use ferrofab_core::Capabilities as Can;
use rustix::event::epoll::EventFlags;
use waiting::{counter, events, queue};

use crate::Case;

const LEVEL: EventFlags = EventFlags::empty();
const EDGE: EventFlags = EventFlags::ET;

cases! { __unit;
    /// Offers are complete and steady, and a fabric and its domains repeat theirs.
    getinfo: Case::new(getinfo::offers).rdm();
    /// Each hint keeps the offers that fit it, or is refused by name.
    getinfo_hints: Case::new(getinfo::hints).rdm();
    /// A source or a destination chooses the local address, and a taken address is refused.
    getinfo_source: Case::new(getinfo::source).rdm();

    /// Addresses are inserted once, looked up and removed, and a stale peer names nobody.
    av: Case::new(av::insert_and_remove).rdm();
    /// Many entries stay right through removals, whose indices are used again.
    av_many: Case::new(av::many).rdm();
    /// A typed address resolves, and one that no endpoint can have is refused.
    av_resolve: Case::new(av::resolve).rdm();
    /// Removing a peer cancels the receives directed at it, and posts that name it are refused.
    av_remove: Case::new(av::removal).rdm().needs(Can::MSG | Can::DIRECTED_RECV);

    /// The domains of one fabric carry their own traffic.
    dom: Case::new(dom::several).needs(Can::MSG);
    /// A handle from another domain or fabric is refused.
    dom_foreign_handles: Case::new(dom::foreign_handles).rdm();
    /// Busy handles are dropped in seeded orders, and every buffer comes home.
    dom_drop_order: Case::new(dom::drop_order).rdm().needs(Can::TAGGED);
    /// An endpoint outlives its fabric and domain, and a queue outlives its endpoint.
    dom_outlive: Case::new(dom::outliving).rdm().needs(Can::MSG);
    /// An endpoint closes with a peer's messages unread, and each operation still completes once.
    dom_close_unread: Case::new(dom::closing_unread).rdm().needs(Can::TAGGED);
    /// A progress thread serves peers while the program computes, and uses no processor when idle.
    dom_auto_progress: Case::new(dom::auto_progress).needs(Can::MSG | Can::AUTO_PROGRESS | Can::MATCH_COMPLETE);

    /// The program's own events come back whole and in order, however many wait.
    eq: Case::new(eq::user_events).msg();
    /// A waiter serves listeners that were opened while it slept.
    eq_listeners: Case::new(eq::listeners).msg();
    /// A wait for an event never times out early.
    eq_timeout: Case::new(|side| events(side)?.timeout()).msg().needs(Can::MSG);
    /// A signal ends every wait for an event that is under way, or else the next one.
    eq_signal: Case::new(|side| events(side)?.signal()).msg();
    /// An event wakes a sleeper, whichever thread makes it.
    eq_wake: Case::new(|side| events(side)?.wake()).msg();
    /// Threads that wait for an event use no processor.
    eq_idle: Case::new(|side| events(side)?.idle()).msg().needs(Can::WAIT_DESCRIPTOR);
    /// An event queue's descriptor works with level-triggered epoll.
    eq_epoll: Case::new(|side| events(side)?.epoll(LEVEL)).msg().needs(Can::WAIT_DESCRIPTOR);
    /// An event queue's descriptor works with edge-triggered epoll.
    eq_epoll_edge: Case::new(|side| events(side)?.epoll(EDGE)).msg().needs(Can::WAIT_DESCRIPTOR);

    /// Reads append no more than was asked for, and a failure brings its memory back.
    cq: Case::new(cq::batches).needs(Can::MSG);
    /// Thousands of completions pile up unread, and none is lost.
    cq_no_overflow: Case::new(cq::no_overflow).needs(Can::MSG);
    /// Completions go to the queue that they are bound to, and a wait on any queue moves the domain.
    cq_routing: Case::new(cq::routing).needs(Can::MSG);
    /// A wait for a completion never times out early.
    cq_timeout: Case::new(|side| queue(side)?.timeout()).needs(Can::MSG);
    /// A signal ends every wait for a completion that is under way, or else the next one.
    cq_signal: Case::new(|side| queue(side)?.signal()).rdm().needs(Can::MSG);
    /// A completion wakes a sleeper, whichever thread's progress makes it.
    cq_wake: Case::new(|side| queue(side)?.wake()).needs(Can::MSG);
    /// A receive for a message that has arrived wakes another thread's wait.
    cq_wake_on_match: Case::new(cq::late_receive).needs(Can::TAGGED);
    /// A burst of sends is not held back while another thread sleeps on the answer.
    cq_wake_after_burst: Case::new(cq::burst_beside_sleeper).needs(Can::MSG);
    /// Threads that wait for a completion use no processor.
    cq_idle: Case::new(|side| queue(side)?.idle()).needs(Can::MSG | Can::WAIT_DESCRIPTOR);
    /// A completion queue's descriptor works with level-triggered epoll.
    cq_epoll: Case::new(|side| queue(side)?.epoll(LEVEL)).needs(Can::MSG | Can::WAIT_DESCRIPTOR);
    /// A completion queue's descriptor works with edge-triggered epoll.
    cq_epoll_edge: Case::new(|side| queue(side)?.epoll(EDGE)).needs(Can::MSG | Can::WAIT_DESCRIPTOR);

    /// Windows of each size describe themselves, keep their bounds, and give their memory back.
    mr: Case::new(mr::windows).rdm().needs(Can::RMA);
    /// A caller's key names one window of a domain at a time.
    mr_keys: Case::new(mr::keys).rdm().needs(Can::RMA | Can::WINDOW_KEYS);
    /// Shared memory cannot be made writable, and a list cannot be a window.
    mr_unfit_memory: Case::new(mr::unfit_memory).rdm().needs(Can::RMA);
    /// The owner's operations on a window's words are atomic, aligned and in bounds.
    mr_words: Case::new(mr::words).rdm().needs(Can::RMA);
    /// A pool's buffers carry messages and come home, also those of another domain's pool.
    mr_pools: Case::new(mr::pools).needs(Can::MSG);
    /// The caller's own memory carries messages, registered or not, and its neighbours stay untouched.
    mr_raw: Case::new(mr::raw).needs(Can::MSG);

    /// Successes and failures are set, added to and waited for.
    cntr: Case::new(cntr::arithmetic).rdm().needs(Can::COUNTERS);
    /// Each waiter wakes at its own threshold, or at a failure.
    cntr_thresholds: Case::new(cntr::thresholds).rdm().needs(Can::COUNTERS);
    /// Sends, injects, receives and a cancellation are each counted once.
    cntr_messages: Case::new(cntr::messages).needs(Can::MSG | Can::COUNTERS);
    /// RMA and atomics are counted as reads or writes, at both ends.
    cntr_remote_access: Case::new(cntr::remote_access)
        .needs(Can::RMA | Can::ATOMIC | Can::COUNTERS | Can::RMA_EVENT);
    /// A wait on a counter never times out early.
    cntr_timeout: Case::new(|side| counter(side)?.timeout()).rdm().needs(Can::MSG | Can::COUNTERS);
    /// A count wakes a sleeper, whichever thread's progress makes it.
    cntr_wake: Case::new(|side| counter(side)?.wake()).needs(Can::MSG | Can::COUNTERS);
    /// Threads that wait on a counter use no processor.
    cntr_idle: Case::new(|side| counter(side)?.idle()).rdm()
        .needs(Can::MSG | Can::COUNTERS | Can::WAIT_DESCRIPTOR);

    /// Every setting takes its default, refuses nonsense by name, and keeps its secret.
    setopt: Case::new(setopt::declarations).rdm();
    /// Sizes and times are read as people type them, and the wrong unit is refused.
    setopt_units: Case::new(setopt::units).rdm();
    /// The eager limit is where sends change their way.
    setopt_eager_limit: Case::new(setopt::eager_limit).needs(Can::MSG).set("eager_limit", "1KiB");
    /// A post past a context's depth would block, until an earlier one completes.
    setopt_depths: Case::new(setopt::depths).rdm()
        .needs(Can::MSG).set("transmit_depth", "4").set("receive_depth", "5");
    /// A wait that polls still ends at its timeout, and at a signal.
    setopt_spin_time: Case::new(setopt::spin_time).rdm().set("spin_time", "1h");
    /// Equal job keys admit a peer, and unequal ones do not.
    setopt_job_key: Case::new(setopt::job_key).rdm().needs(Can::MSG | Can::AUTO_PROGRESS | Can::JOB_KEY);
}
