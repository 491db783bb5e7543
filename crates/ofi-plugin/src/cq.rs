//! `fid_cq`. C's entries are written straight from the library's queue.

use std::collections::HashSet;
use std::ffi::{c_char, c_int, c_void};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use ferrofab::{Completion, EndpointId, InPlaceQueue, interruptible};
use ferrofab_ofi_sys::*;

use crate::abi::*;
use crate::domain::Domain;
use crate::entry::{self, Out, UNKNOWN_SENDER};
use crate::errors::{self, AGAIN, Errno, ErrorData, INVALID, Outcome, UNSUPPORTED};
use crate::hidden::Hidden;
use crate::wait::{check_wait_object, control_wait};

/// How long a wait moves collective calls along itself. A short call ends sooner than two threads can wake.
const COLLECTIVE_SPIN: Duration = Duration::from_micros(200);

#[repr(C)]
pub(crate) struct Queue {
    head: Head<fid_cq>,
    pub(crate) inner: Arc<dyn InPlaceQueue>,
    /// Only a failure looks here, and it does so under the domain's lock.
    hidden: Mutex<Hidden>,
    /// The endpoints with `FI_SOURCE_ERR`. Only an entry from an unknown sender looks here.
    wanting_senders: Mutex<HashSet<EndpointId>>,
    error_data: Mutex<ErrorData>,
    domain: Arc<Domain>,
    /// Counts `fi_cq_signal`, for the waits under way, and remembers one for the next.
    signals: (AtomicU64, AtomicBool),
}

/// Where one direction's completions go.
#[derive(Clone, Default)]
pub(crate) struct Reports {
    pub(crate) queue: Option<Arc<Queue>>,
    /// Whether a success is reported without `FI_COMPLETION`.
    pub(crate) always: bool,
}

impl Reports {
    #[inline(always)]
    pub(crate) fn is_silent(&self, flags: u64) -> bool {
        !self.always && (flags & FI_COMPLETION == 0 || self.queue.is_none())
    }
}

// SAFETY: it starts with its head.
unsafe impl Object for Queue {
    const CLASS: usize = FI_CLASS_CQ;

    unsafe fn control(&self, command: c_int, argument: *mut c_void) -> Outcome {
        // SAFETY: the caller's promise.
        unsafe { control_wait(|| self.inner.descriptor(), command, argument) }
    }
}

impl Queue {
    pub(crate) fn arm(&self) -> Outcome<bool> {
        self.domain.left();
        Ok(self.inner.arm()?)
    }

    /// Keeps a receive that was posted after its peer had closed in good order.
    pub(crate) fn strand(&self, receive: Completion) {
        locked(&self.hidden).strand(receive);
    }

    pub(crate) fn report_unknown_senders(&self, endpoint: EndpointId) {
        locked(&self.wanting_senders).insert(endpoint);
    }

    /// Whether C sees it as a success.
    #[inline(always)]
    fn succeeded(&self, done: &mut Completion) -> bool {
        if done.sender.is_some() {
            self.fail_unknown_sender(done);
        }
        done.status.is_ok()
    }

    #[cold]
    fn fail_unknown_sender(&self, done: &mut Completion) {
        if done.status.is_ok() && locked(&self.wanting_senders).contains(&done.endpoint) {
            done.status = Err(UNKNOWN_SENDER);
        }
    }

    /// Takes out of the library's queue the failures that C is not to see.
    fn sweep(&self) {
        self.inner.consume(&mut |position, entries| {
            locked(&self.hidden).sweep(position, entries);
            0
        });
    }

    /// Cancels a stranded receive.
    pub(crate) fn cancel(&self, endpoint: EndpointId, context: u64) {
        self.sweep();
        // One that was posted through an endpoint of a shared context belongs to none.
        let cancelled = [endpoint, EndpointId::NONE]
            .into_iter()
            .find_map(|owner| locked(&self.hidden).cancel(owner, context));
        cancelled.into_iter().for_each(|receive| self.inner.write(receive));
    }

    /// Runs `close`, and drops the failures of `endpoint` that it causes on any of `queues`.
    pub(crate) fn discarding<T>(queues: &[&Self], endpoint: EndpointId, close: impl FnOnce() -> T) -> T {
        queues.iter().for_each(|queue| locked(&queue.hidden).start_closing(endpoint));
        let closed = close();
        for queue in queues {
            queue.sweep();
            locked(&queue.hidden).finish_closing(endpoint);
            locked(&queue.wanting_senders).remove(&endpoint);
        }
        closed
    }

    /// # Safety
    ///
    /// `out` has room for `count` entries.
    #[inline(always)]
    unsafe fn read<const WORDS: usize>(&self, out: Out, count: usize) -> Outcome<isize> {
        if out.0.is_null() && count > 0 {
            return Err(INVALID);
        }
        let mut status = isize::failure(AGAIN);
        self.inner.consume(&mut |_, entries| {
            let mut written = 0;
            let mut taken = 0;
            for done in entries {
                if self.succeeded(done) && written < count {
                    // SAFETY: there is room for `count`.
                    unsafe { entry::write::<WORDS>(done, out, written) };
                    written += 1;
                } else if done.status.is_ok() || !self.hides(done) {
                    status = if done.status.is_ok() { 0 } else { isize::failure(Errno(FI_EAVAIL)) };
                    break;
                }
                taken += 1;
            }
            if written > 0 {
                status = written as isize;
            }
            taken
        });
        Ok(status)
    }

    #[cold]
    fn hides(&self, failed: &mut Completion) -> bool {
        locked(&self.hidden).takes(failed)
    }

    /// Calls `read` until it finds something, the time is up, or the queue or the thread is signalled.
    fn wait(&self, milliseconds: c_int, read: impl Fn() -> Outcome<isize>) -> Outcome<isize> {
        let start = Instant::now();
        let signals = self.signals.0.load(SeqCst);
        let mut interrupted = false;
        loop {
            let found = read()?;
            if found != isize::failure(AGAIN) {
                return Ok(found);
            }
            let left = timeout(milliseconds).map(|all| all.saturating_sub(start.elapsed()));
            let signalled = self.signals.1.swap(false, SeqCst) || self.signals.0.load(SeqCst) != signals;
            if signalled || interrupted || left.is_some_and(|left| left.is_zero()) {
                return Err(AGAIN);
            }
            if self.domain.polled() && start.elapsed() < COLLECTIVE_SPIN {
                continue;
            }
            self.domain.left();
            let (waited, by_signal) = interruptible(|| self.inner.wait_for_entry(left));
            waited?;
            interrupted = by_signal;
        }
    }
}

const fn ops<const WORDS: usize>(collective: bool) -> fi_ops_cq {
    fi_ops_cq {
        size: size_of::<fi_ops_cq>(),
        read: Some(if collective { polling_read::<WORDS> } else { read::<WORDS> }),
        readfrom: Some(if collective { polling_readfrom::<WORDS> } else { readfrom::<WORDS> }),
        readerr: Some(readerr),
        sread: Some(sread::<WORDS>),
        sreadfrom: Some(sreadfrom::<WORDS>),
        signal: Some(signal),
        strerror: Some(strerror),
    }
}

/// By format, from `FI_CQ_FORMAT_CONTEXT` on.
const fn formats(collective: bool) -> [fi_ops_cq; 4] {
    [ops::<1>(collective), ops::<3>(collective), ops::<5>(collective), ops::<6>(collective)]
}

/// A domain with collectives has reads of its own, so that the others need not ask.
static OPS: [[fi_ops_cq; 4]; 2] = [formats(false), formats(true)];

entry! {
    pub(crate) fn open(
        domain: *mut fid_domain, attr: *mut fi_cq_attr, out: *mut *mut fid_cq, context: *mut c_void,
    ) -> c_int {
        let (domain, attr) = (Domain::share(domain)?, attr.as_mut().ok_or(INVALID)?);
        check_wait_object(attr.wait_obj)?;
        if attr.flags & !FI_AFFINITY != 0 {
            return Err(UNSUPPORTED);
        }
        attr.format = attr.format.max(FI_CQ_FORMAT_CONTEXT);
        let formats = &OPS[usize::from(domain.collectives.is_some())];
        let ops = formats.get((attr.format - FI_CQ_FORMAT_CONTEXT) as usize).ok_or(UNSUPPORTED)?;
        let head = Head::new(fid_cq { fid: Queue::fid(context), ops: table(ops) });
        let inner = domain.inner.completion_queue()?.in_place().ok_or(UNSUPPORTED)?;
        let (hidden, wanting_senders, error_data, signals) = Default::default();
        Queue { head, inner, hidden, wanting_senders, error_data, domain, signals }.give(out)
    }

    fn read<const WORDS: usize>(cq: *mut fid_cq, out: *mut c_void, count: usize) -> isize {
        Queue::at(cq)?.read::<WORDS>((out, std::ptr::null_mut()), count)
    }

    fn readfrom<const WORDS: usize>(cq: *mut fid_cq, out: *mut c_void, count: usize, sources: *mut fi_addr_t) -> isize {
        Queue::at(cq)?.read::<WORDS>((out, sources), count)
    }

    fn polling_read<const WORDS: usize>(cq: *mut fid_cq, out: *mut c_void, count: usize) -> isize {
        Ok(polling_readfrom::<WORDS>(cq, out, count, std::ptr::null_mut()))
    }

    fn polling_readfrom<const WORDS: usize>(cq: *mut fid_cq, out: *mut c_void, count: usize, sources: *mut fi_addr_t) -> isize {
        Queue::at(cq)?.domain.polled();
        Ok(readfrom::<WORDS>(cq, out, count, sources))
    }

    fn sread<const WORDS: usize>(cq: *mut fid_cq, out: *mut c_void, count: usize, until: *const c_void, milliseconds: c_int) -> isize {
        Ok(sreadfrom::<WORDS>(cq, out, count, std::ptr::null_mut(), until, milliseconds))
    }

    fn sreadfrom<const WORDS: usize>(
        cq: *mut fid_cq, out: *mut c_void, count: usize, sources: *mut fi_addr_t, _: *const c_void, milliseconds: c_int,
    ) -> isize {
        let queue = Queue::at(cq)?;
        queue.wait(milliseconds, || queue.read::<WORDS>((out, sources), count))
    }

    fn readerr(cq: *mut fid_cq, out: *mut fi_cq_err_entry, _: u64) -> isize {
        let queue = Queue::at(cq)?;
        present(out)?;
        let mut found = Err(AGAIN);
        queue.inner.consume(&mut |_, entries| {
            let hidden = entries.iter_mut().map_while(|done| (!queue.succeeded(done) && queue.hides(done)).then_some(())).count();
            let Some(failed @ Completion { status: Err(fault), .. }) = entries.get(hidden) else { return hidden };
            entry::write_failure(failed, *fault, out, queue.domain.fabric.api_version, &mut locked(&queue.error_data));
            found = Ok(1);
            hidden + 1
        });
        found
    }

    fn signal(cq: *mut fid_cq) -> c_int {
        let queue = Queue::at(cq)?;
        queue.signals.1.store(true, SeqCst);
        queue.signals.0.fetch_add(1, SeqCst);
        queue.inner.signal();
        Ok(0)
    }

    fn strerror(_: *mut fid_cq, number: c_int, _: *const c_void, out: *mut c_char, len: usize) -> *const c_char {
        Ok(errors::explain(number, out, len))
    }
}
