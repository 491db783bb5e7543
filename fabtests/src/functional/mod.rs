//! Cases in which the two sides exchange data.

mod atomic;
mod atomic_model;
mod basic;
mod burst;
mod completion;
mod connection;
mod datagrams;
mod deep_queues;
mod flow;
mod matching;
mod multi_recv;
mod peers;
mod protection;
mod rma;
mod scalable;
mod shared_vector;
mod shared_windows;
mod strided;
pub(crate) mod support;
mod triggers;

use ferrofab_core::Capabilities as Can;
use support::lowered;

use crate::{Case, Outcome, Side};

fn plain(body: fn(&Side) -> Outcome) -> Case {
    Case::new(body).needs(Can::MSG)
}

/// Also for a case that peeks to learn that its messages have arrived.
fn tagged(body: fn(&Side) -> Outcome) -> Case {
    plain(body).needs(Can::TAGGED)
}

fn remote(body: fn(&Side) -> Outcome) -> Case {
    plain(body).needs(Can::RMA)
}

fn atomics(body: fn(&Side) -> Outcome) -> Case {
    remote(body).needs(Can::ATOMIC)
}

cases! { __functional;
    /// A message of each size crosses a connection, each way.
    msg: plain(basic::each_way).msg();
    /// A message of each size crosses between two RDM endpoints, each way.
    rdm: plain(basic::each_way).rdm();
    /// Under lowered limits, a message of each size crosses in many chunks.
    chunked_msg: lowered(plain(basic::each_way));
    /// Messages of several megabytes cross each way at once.
    large_msg: plain(basic::large_message);
    /// Pool, shared, raw and `Vec` memory carry messages, and each finds its way home.
    buffer_kinds: plain(basic::buffer_kinds);
    /// An inject is copied at once, has no completion, and arrives without further polling.
    inject_test: plain(basic::inject);
    /// All 64 bits of remote completion data arrive, and their absence does too.
    cq_data: tagged(basic::remote_data).needs(Can::REMOTE_DATA);
    /// Lists of any shape send to lists of any other.
    scatter_gather: tagged(basic::scatter_gather);
    /// Under lowered limits, the parts of lists straddle chunks.
    chunked_scatter_gather: lowered(tagged(basic::scatter_gather));
    /// A column or pages, of thousands of blocks, send to a view of any other shape.
    strided_msg: tagged(strided::messages).needs(Can::STRIDED);
    /// A view is written to a column of a window, and read back into another.
    strided_rma: remote(strided::read_write).needs(Can::STRIDED);
    /// Under lowered limits, the blocks on both sides straddle chunks.
    chunked_strided_rma: lowered(remote(strided::read_write)).needs(Can::STRIDED);
    /// A short receive fails with the received and the lost length, and the endpoint carries on.
    truncation: tagged(basic::truncation).needs(Can::REMOTE_DATA);
    /// Under lowered limits, a message is truncated in the middle of a chunk.
    chunked_truncation: lowered(tagged(basic::truncation)).needs(Can::REMOTE_DATA);

    /// An epoll loop over two completion queues drives a connection.
    msg_epoll: plain(connection::event_loop).msg().needs(Can::WAIT_DESCRIPTOR);
    /// An epoll loop over two completion queues drives RDM endpoints, first contact included.
    rdm_epoll: plain(connection::event_loop).rdm().needs(Can::WAIT_DESCRIPTOR);
    /// The two ends of a connection agree on its addresses, and it outlives its listener.
    msg_sockets: plain(connection::sockets).msg();
    /// Private data crosses in connect, accept and reject.
    cm_data: Case::new(connection::private_data).msg();
    /// A shutdown delivers completed sends, fails posted receives, and tells each side once.
    msg_shutdown: tagged(connection::shutdown).msg();

    /// Transfers go on after a peer is removed from the address vector and inserted again.
    av_xfer: plain(peers::address_vector).rdm().needs(Can::DIRECTED_RECV | Can::SOURCE);
    /// A completion names its endpoint, and its peer if the address vector has it.
    recv_source: plain(peers::source).needs(Can::SOURCE);
    /// Several endpoints, with shared and own queues, keep their messages apart.
    multi_ep: plain(peers::many_endpoints);
    /// Both sides send before either has heard from the other.
    both_send_first: plain(peers::both_send_first);
    /// One endpoint serves clients that it did not know, as they come and go.
    rdm_multi_client: plain(peers::many_clients).rdm().needs(Can::DIRECTED_RECV);
    /// A side sends to itself.
    send_to_self: plain(peers::to_oneself).needs(Can::LOCAL_COMM | Can::DIRECTED_RECV | Can::SOURCE);
    /// Closing delivers every completed send and inject, even to a peer that sleeps.
    close_delivers: plain(peers::close_delivers);

    /// Exact and masked receives match in the order posted, and messages in the order sent.
    tagged_ignore: tagged(matching::ignore_masks);
    /// Directed and any-source receives share out two senders' messages in order.
    rdm_directed_recv: tagged(matching::directed).rdm().needs(Can::DIRECTED_RECV | Can::SOURCE);
    /// A directed receive on a shared receive context takes only its source's messages.
    directed_on_shared_context: tagged(matching::directed_on_shared_context).rdm()
        .needs(Can::DIRECTED_RECV | Can::SOURCE | Can::SHARED_RECEIVE);
    /// A connection ignores the peer that a post names.
    msg_directed_recv: tagged(matching::peer_is_ignored).msg();
    /// Peek, claim and discard work on eager and rendezvous messages.
    rdm_tagged_peek: tagged(matching::peek_claim_discard).rdm().needs(Can::REMOTE_DATA | Can::SOURCE);
    /// Peek, claim and discard work on a connection.
    msg_tagged_peek: tagged(matching::peek_claim_discard).msg().needs(Can::REMOTE_DATA);
    /// Messages that came before their receives can be taken in any order.
    unexpected_msg: tagged(matching::unexpected);
    /// Among thousands of receives with mixed masks and sources, each message takes the oldest that fits.
    masked_posted: tagged(deep_queues::masked_posted).rdm().needs(Can::DIRECTED_RECV | Can::SOURCE);
    /// Among thousands of unexpected messages, receives with mixed masks and sources take the oldest that fits.
    masked_unexpected: tagged(deep_queues::masked_unexpected).rdm().needs(Can::DIRECTED_RECV | Can::SOURCE);
    /// A cancelled receive gives its buffer back, and the next one takes the message.
    recv_cancel: tagged(matching::cancel_receive);
    /// Cancels anywhere in a deep queue each take the oldest receive of their context, and the rest still match.
    cancel_many: tagged(deep_queues::cancel_many);
    /// A send that has not started can be cancelled, and never arrives.
    send_cancel: plain(matching::cancel_send).needs(Can::FENCE | Can::MATCH_COMPLETE);
    /// A multi-receive buffer packs eager and rendezvous messages, and is released once, after the last.
    multi_recv: tagged(multi_recv::packing).needs(Can::MULTI_RECV | Can::REMOTE_DATA);
    /// Under lowered limits, a multi-receive buffer takes chunked messages.
    chunked_multi_recv: lowered(tagged(multi_recv::packing)).needs(Can::MULTI_RECV | Can::REMOTE_DATA);
    /// A multi-receive buffer that truncates or is cancelled is released once too.
    multi_recv_endings: plain(multi_recv::endings).needs(Can::MULTI_RECV);

    /// Both sides send far ahead of the other's receives, and everything arrives in order.
    flood: plain(flow::flood);
    /// Under lowered limits, a flood runs out of credit again and again.
    flood_low_credit: lowered(plain(flow::flood));
    /// A sender whose messages are not taken would block, holds up no other, and recovers.
    credit_exhaustion: lowered(tagged(flow::credit_exhaustion)).needs(Can::SHARED_RECEIVE | Can::FLOW_CONTROL);

    /// Silent sends and receives report only failures.
    silent_completion: tagged(completion::silent).needs(Can::FENCE | Can::MATCH_COMPLETE);
    /// A buffer can be overwritten as soon as its send completes.
    level_reusable: plain(completion::reusable);
    /// A delivered send completes once the peer's library holds the payload, and no sooner.
    level_delivered: tagged(completion::delivered);
    /// A matched send completes once it is received or discarded, and no sooner.
    level_matched: tagged(completion::matched).needs(Can::MATCH_COMPLETE);
    /// Posts flagged "more" leave on a flush, the next inject or progress.
    more_flag: plain(completion::more);
    /// A burst of sends arrives while its sender makes no further call.
    burst_then_compute: tagged(burst::sends).polling();
    /// A burst of injects arrives while its sender makes no further call.
    inject_burst_then_compute: tagged(burst::injects).polling();
    /// A fenced send waits for every earlier one, and later ones wait behind it.
    fence: tagged(completion::fence).needs(Can::FENCE | Can::MATCH_COMPLETE);
    /// Counters count each kind of local operation, silent and injected ones too, and failures apart.
    local_counters: atomics(completion::local_counters).needs(Can::COUNTERS);
    /// Counters of an RDM endpoint and of a window count the peer's operations.
    rdm_rma_event: atomics(completion::remote_counters).rdm().needs(Can::RMA_EVENT);
    /// Counters of a connection and of a window count the peer's operations.
    msg_rma_event: atomics(completion::remote_counters).msg().needs(Can::RMA_EVENT);
    /// A progress thread serves messages, RMA and atomics while the program computes.
    auto_progress: atomics(completion::automatic_progress).needs(Can::AUTO_PROGRESS);

    /// Writes and reads of vectors, pools, lists and injects touch exactly their range.
    rma_read_write: remote(rma::read_write);
    /// Under lowered limits, writes and reads go in many chunks.
    chunked_rma: lowered(remote(rma::read_write));
    /// Many windows, with the provider's keys and the caller's, are kept apart.
    multi_mr: remote(rma::many_windows).needs(Can::WINDOW_KEYS);
    /// Whatever follows a write or an atomic operation sees its effect, on any mix of windows.
    rma_order: atomics(rma::order).needs(Can::FENCE | Can::RMA_ORDER);
    /// A write with data completes at the target once its bytes are there, and uses no receive.
    rma_write_data: remote(rma::write_with_data).needs(Can::REMOTE_DATA | Can::SOURCE);
    /// RMA to a one-sided window completes while the target sleeps, and to any other once it wakes.
    rma_sleeping_target: atomics(rma::sleeping_target);
    /// A peer on the same host reads, writes and does word atomics while the window's owner is stopped.
    rma_stopped_owner: atomics(shared_windows::stopped_owner).needs(Can::LOCAL_ONE_SIDED | Can::REMOTE_DATA | Can::FENCE);
    /// A window that closes under a stream of writes has each that succeeded, and no later one reaches anything.
    rma_close_during_writes: atomics(shared_windows::closed_during_writes).needs(Can::ACCESS_CHECKS);
    /// Unordered writes all land, before a fence lets anything pass.
    rma_unordered: remote(shared_windows::unordered_writes).needs(Can::FENCE);
    /// A wrong key, a closed window, a missing right or a bad range touches no memory and spares the link.
    rma_refused: atomics(protection::refused).needs(Can::REMOTE_DATA | Can::ACCESS_CHECKS);
    /// An edited descriptor gets past no check, the device's included.
    rma_edited_descriptor: atomics(protection::refused_by_device).needs(Can::REMOTE_DATA | Can::ACCESS_CHECKS);
    /// Closing a window stops the transfers that are under way.
    rma_window_close: remote(protection::closed_in_mid_transfer).needs(Can::ACCESS_CHECKS);

    /// Every atomic operation on every datatype, plain and fetching, agrees with a model.
    rdm_atomic: atomics(atomic::every_operation).rdm();
    /// Every atomic operation agrees with a model on a connection.
    msg_atomic: atomics(atomic::every_operation).msg();
    /// The longest array that the query allows works, and a longer one is refused.
    atomic_limit: atomics(atomic::longest_array);
    /// A window for word atomics takes 64-bit sum and compare-swap, and nothing else.
    atomic_words: atomics(atomic::words);
    /// Atomics from a peer on the same host, from one that the engine serves and from the owner's slice agree.
    atomic_mixed: atomics(shared_windows::mixed_atomics).needs(Can::LOCAL_ONE_SIDED | Can::RMA_EVENT);
    /// No update is lost when several endpoints and the owner add to one word.
    atomic_contention: atomics(atomic::contention);

    /// Datagrams of every size up to the limit carry their tag, data and source, whether or not their receive came first.
    dgram: tagged(datagrams::each_way).dgram().needs(Can::REMOTE_DATA | Can::SOURCE | Can::DIRECTED_RECV);
    /// A datagram endpoint refuses what it cannot do, and drops what it has no room for.
    dgram_limits: plain(datagrams::limits).dgram().set("unexpected_messages", "4");
    /// Datagrams with another job key are dropped and counted.
    dgram_junk: plain(datagrams::foreign).dgram().needs(Can::JOB_KEY);
    /// Triggered operations of each kind wait for their counter, and start in the order of their thresholds.
    trigger_chain: atomics(triggers::chain).needs(Can::TRIGGERS | Can::COUNTERS);
    /// A triggered operation can be cancelled, ends with its counter or endpoint, and fails if it is refused.
    trigger_cancel: plain(triggers::ends).needs(Can::TRIGGERS | Can::COUNTERS);
    /// A sleeper on a counter's descriptor is woken until the count is reached.
    cntr_descriptor: plain(triggers::counter_descriptor).needs(Can::COUNTERS | Can::COUNTER_DESCRIPTOR);
    /// Each context of a scalable endpoint reaches each of the peer's, and is told apart.
    scalable_ep: plain(scalable::every_pair).rdm().needs(Can::SCALABLE | Can::SOURCE);
    /// What one domain inserts into a named address vector, another can send to and hear from.
    shared_av: plain(shared_vector::two_domains).rdm().needs(Can::SHARED_VECTORS | Can::SOURCE);
}
