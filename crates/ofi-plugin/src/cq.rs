//! `fid_cq`: completions in each of C's formats, and error entries.

use std::collections::VecDeque;
use std::ffi::{c_char, c_int, c_void};
use std::os::fd::AsRawFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering::SeqCst};
use std::time::Instant;

use ferrofab::{Completion, CompletionQueue, EndpointId, ErrorKind, Fault, Operation, Waitable};
use ferrofab_ofi_sys::*;
use ferrofab_os::internal::BiasedLock;

use crate::abi::*;
use crate::domain::Domain;
use crate::errors::{self, AGAIN, Errno, INVALID, Outcome, UNSUPPORTED};

/// A completion as C will see it.
#[derive(Clone, Copy)]
pub(crate) struct Entry {
    pub(crate) context: u64,
    pub(crate) flags: u64,
    pub(crate) len: usize,
    pub(crate) buffer: u64,
    pub(crate) data: u64,
    pub(crate) tag: u64,
    pub(crate) source: fi_addr_t,
}

#[derive(Clone, Copy)]
pub(crate) struct Failure {
    pub(crate) errno: Errno,
    pub(crate) lost: usize,
    pub(crate) cause: Option<Fault>,
}

impl Entry {
    /// A receive that has no message.
    pub(crate) fn receive(context: u64, tagged: bool) -> Self {
        let flags = FI_RECV | if tagged { FI_TAGGED } else { FI_MSG };
        Self { context, flags, len: 0, buffer: 0, data: 0, tag: 0, source: FI_ADDR_NOTAVAIL }
    }

    #[inline(always)]
    fn of(done: &Completion) -> Self {
        let kind = if done.tagged { FI_TAGGED } else { FI_MSG };
        let flags = match done.operation {
            Operation::Send => FI_SEND | kind,
            Operation::Recv => FI_RECV | kind,
            Operation::Release => FI_MULTI_RECV,
            Operation::Read => FI_RMA | FI_READ,
            Operation::Write => FI_RMA | FI_WRITE,
            Operation::Atomic if done.memory.capacity() > 0 => FI_ATOMIC | FI_READ,
            Operation::Atomic => FI_ATOMIC | FI_WRITE,
            _ => FI_RMA | FI_REMOTE_WRITE,
        };
        let in_place = done.operation == Operation::Recv && done.memory.is_contiguous();
        Self {
            context: done.context,
            flags: flags | if done.data.is_some() { FI_REMOTE_CQ_DATA } else { 0 },
            len: done.len,
            buffer: if in_place { number(done.memory.as_ptr().cast()) } else { 0 },
            data: done.data.unwrap_or(0),
            tag: done.tag,
            source: done.peer.map_or(FI_ADDR_NOTAVAIL, |peer| peer.index().into()),
        }
    }

    /// Each format is the start of the next, so an entry is its first `WORDS` words.
    ///
    /// # Safety
    ///
    /// `out` has room for entry `index`, and so has `sources` unless it is null.
    #[inline(always)]
    unsafe fn write<const WORDS: usize>(&self, (out, sources): (*mut c_void, *mut fi_addr_t), index: usize) {
        let words = [self.context, self.flags, self.len as u64, self.buffer, self.data, self.tag];
        for (place, word) in words.into_iter().enumerate().take(WORDS) {
            // SAFETY: the caller's promise.
            unsafe { out.cast::<u64>().add(index * WORDS + place).write_unaligned(word) };
        }
        if !sources.is_null() {
            // SAFETY: the caller's promise.
            unsafe { sources.add(index).write(self.source) };
        }
    }
}

const _: () =
    assert!(size_of::<fi_cq_tagged_entry>() == 6 * size_of::<u64>(), "the plug-in is for 64-bit hosts");

#[inline(always)]
fn owns_nothing(done: &Completion) -> bool {
    done.memory.is_contiguous() && done.memory.as_slice().is_none()
}

#[derive(Default)]
struct Held {
    /// Empty between calls, unless one panicked. It is kept for its capacity.
    batch: Vec<Completion>,
    /// Taken from the library or made here, and not yet read.
    ready: VecDeque<(Entry, Option<Failure>)>,
    /// Receives whose peer has closed in good order. In libfabric they stay posted, and can be cancelled.
    stranded: Vec<(EndpointId, Entry)>,
    /// Endpoints that are closing, whose operations vanish.
    closing: Vec<EndpointId>,
}

impl Held {
    fn keep(&mut self, done: &Completion) {
        let (entry, receives) =
            (Entry::of(done), matches!(done.operation, Operation::Recv | Operation::Release));
        match done.status {
            Ok(()) => self.ready.push_back((entry, None)),
            Err(_) if self.closing.contains(&done.endpoint) => {}
            Err(fault) if receives && fault.kind() == ErrorKind::PeerClosed && done.len == 0 => {
                self.stranded.push((done.endpoint, entry));
            }
            Err(fault) => {
                let failure = Failure { errno: fault.kind().into(), lost: done.lost, cause: Some(fault) };
                // MPI tells a cancelled multi-receive buffer by both flags.
                let flags =
                    entry.flags | if done.operation == Operation::Release { FI_RECV | FI_MSG } else { 0 };
                self.ready.push_back((Entry { flags, ..entry }, Some(failure)));
            }
        }
    }

    /// Takes the batch from `start` on.
    #[cold]
    fn keep_batch(&mut self, start: usize) {
        let mut batch = std::mem::take(&mut self.batch);
        batch.drain(..).skip(start).for_each(|done| self.keep(&done));
        self.batch = batch;
    }

    fn drain(&mut self, queue: &dyn CompletionQueue) {
        queue.read(&mut self.batch, usize::MAX);
        self.keep_batch(0);
    }
}

#[repr(C)]
pub(crate) struct Queue {
    head: Head<fid_cq>,
    pub(crate) inner: Arc<dyn CompletionQueue>,
    held: BiasedLock<Held>,
    domain: Arc<Domain>,
    /// Counts `fi_cq_signal`, for the waits under way, and remembers one for the next.
    signals: (AtomicU64, AtomicBool),
    /// The threads in `fi_cq_sread`.
    waiting: AtomicUsize,
}

/// `FI_GETWAIT` and `FI_GETWAITOBJ`.
///
/// # Safety
///
/// `argument` is what `fi_control` takes with `command`.
pub(crate) unsafe fn control_wait(queue: &dyn Waitable, command: c_int, argument: *mut c_void) -> Outcome {
    // SAFETY: both commands take a place for an integer.
    unsafe {
        match command {
            FI_GETWAIT => put(argument.cast(), queue.descriptor()?.as_raw_fd()),
            FI_GETWAITOBJ => put(argument.cast(), FI_WAIT_FD),
            _ => Err(UNSUPPORTED),
        }
    }
}

pub(crate) fn check_wait_object(wanted: fi_wait_obj) -> Outcome {
    [FI_WAIT_NONE, FI_WAIT_UNSPEC, FI_WAIT_FD, FI_WAIT_YIELD]
        .contains(&wanted)
        .then_some(())
        .ok_or(UNSUPPORTED)
}

// SAFETY: it starts with its head.
unsafe impl Object for Queue {
    const CLASS: usize = FI_CLASS_CQ;

    unsafe fn control(&self, command: c_int, argument: *mut c_void) -> Outcome {
        // SAFETY: the caller's promise.
        unsafe { control_wait(&*self.inner, command, argument) }
    }
}

impl Queue {
    /// Adds an entry that the library does not know of.
    pub(crate) fn push(&self, entry: Entry, failure: Option<Failure>) {
        self.held.lock().get().ready.push_back((entry, failure));
        self.inner.signal();
    }

    pub(crate) fn strand(&self, endpoint: EndpointId, entry: Entry) {
        self.held.lock().get().stranded.push((endpoint, entry));
    }

    /// Cancels a stranded receive.
    pub(crate) fn cancel(&self, endpoint: EndpointId, context: u64) {
        let mut guard = self.held.lock();
        let held = guard.get();
        held.drain(&*self.inner);
        if let Some(at) =
            held.stranded.iter().position(|each| each.0 == endpoint && each.1.context == context)
        {
            let failure = Failure { errno: Errno(libc::ECANCELED), lost: 0, cause: None };
            held.ready.push_back((held.stranded.remove(at).1, Some(failure)));
        }
        self.inner.signal();
    }

    /// Runs `close`, and drops the failures of `endpoint` that it causes on any of `queues`.
    pub(crate) fn discarding(queues: &[&Self], endpoint: EndpointId, close: impl FnOnce()) {
        queues.iter().for_each(|queue| queue.held.lock().get().closing.push(endpoint));
        close();
        for queue in queues {
            let mut guard = queue.held.lock();
            let held = guard.get();
            held.drain(&*queue.inner);
            held.closing.retain(|each| *each != endpoint);
            held.stranded.retain(|each| each.0 != endpoint);
            if !held.ready.is_empty() {
                queue.inner.signal();
            }
        }
    }

    pub(crate) fn arm(&self) -> Outcome<bool> {
        Ok(self.inner.arm()? && self.held.lock().get().ready.is_empty())
    }

    /// # Safety
    ///
    /// `out.0` has room for `count` entries, and so has `out.1` unless it is null.
    #[inline(always)]
    unsafe fn read<const WORDS: usize>(
        &self,
        out: (*mut c_void, *mut fi_addr_t),
        count: usize,
    ) -> Outcome<isize> {
        if out.0.is_null() && count > 0 {
            return Err(INVALID);
        }
        let mut guard = self.held.lock();
        let held = guard.get();
        if held.ready.is_empty() {
            if self.inner.read(&mut held.batch, count) == 0 {
                return Err(AGAIN);
            }
            let mut written = 0;
            // Memory that is not raw must be dropped, which is left to the slower path.
            for done in
                held.batch.iter().take(count).take_while(|done| done.status.is_ok() && owns_nothing(done))
            {
                // SAFETY: there is room for `count`.
                unsafe { Entry::of(done).write::<WORDS>(out, written) };
                written += 1;
            }
            if written == held.batch.len() {
                // SAFETY: nothing is left, and what is forgotten owned nothing.
                unsafe { held.batch.set_len(0) };
            } else {
                held.keep_batch(written);
                self.pass_on(held);
            }
            if written > 0 {
                return Ok(written as isize);
            }
        }
        // SAFETY: the caller's promise.
        Ok(unsafe { self.read_ready::<WORDS>(held, out, count) })
    }

    /// Returns C's status, which a register holds where an `Outcome` would go through memory.
    ///
    /// # Safety
    ///
    /// As [`read`](Self::read).
    #[inline(never)]
    unsafe fn read_ready<const WORDS: usize>(
        &self,
        held: &mut Held,
        out: (*mut c_void, *mut fi_addr_t),
        count: usize,
    ) -> isize {
        // A program that only ever peeks must still see its other operations end.
        held.drain(&*self.inner);
        let mut written = 0;
        while let Some((entry, None)) = held.ready.front().filter(|_| written < count) {
            // SAFETY: there is room for `count`.
            unsafe { entry.write::<WORDS>(out, written) };
            held.ready.pop_front();
            written += 1;
        }
        self.pass_on(held);
        match held.ready.front() {
            Some((_, Some(_))) if written == 0 => isize::failure(Errno(FI_EAVAIL)),
            None if written == 0 => isize::failure(AGAIN),
            _ => written as isize,
        }
    }

    /// Other threads sleep on the library's queue, where what is held here would not wake them.
    #[cold]
    fn pass_on(&self, held: &Held) {
        if !held.ready.is_empty() && self.waiting.load(SeqCst) > 0 {
            self.inner.signal();
        }
    }

    /// Calls `read` until it finds something, the time is up or a signal comes.
    fn wait(&self, milliseconds: c_int, read: impl Fn() -> Outcome<isize>) -> Outcome<isize> {
        let (start, signals, mut arrived) = (Instant::now(), self.signals.0.load(SeqCst), Vec::new());
        loop {
            let found = read().unwrap_or_else(isize::failure);
            if found != isize::failure(AGAIN) {
                return Ok(found);
            }
            let left = timeout(milliseconds).map(|all| all.saturating_sub(start.elapsed()));
            let signalled = self.signals.1.swap(false, SeqCst) || self.signals.0.load(SeqCst) != signals;
            if signalled || left.is_some_and(|left| left.is_zero()) {
                return Err(AGAIN);
            }
            if self.inner.wait(&mut arrived, 1, left)? > 0 {
                arrived.drain(..).for_each(|done| self.held.lock().get().keep(&done));
            }
        }
    }
}

const fn ops<const WORDS: usize>() -> fi_ops_cq {
    fi_ops_cq {
        size: size_of::<fi_ops_cq>(),
        read: Some(read::<WORDS>),
        readfrom: Some(readfrom::<WORDS>),
        readerr: Some(readerr),
        sread: Some(sread::<WORDS>),
        sreadfrom: Some(sreadfrom::<WORDS>),
        signal: Some(signal),
        strerror: Some(strerror),
    }
}

/// By format, from `FI_CQ_FORMAT_CONTEXT` on.
static OPS: [fi_ops_cq; 4] = [ops::<1>(), ops::<3>(), ops::<5>(), ops::<6>()];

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
        let ops = OPS.get((attr.format - FI_CQ_FORMAT_CONTEXT) as usize).ok_or(UNSUPPORTED)?;
        let head = Head::new(fid_cq { fid: Queue::fid(context), ops: table(ops) });
        let (inner, held) = (domain.inner.completion_queue()?, BiasedLock::new(Held::default()));
        Queue { head, inner, held, domain, signals: Default::default(), waiting: 0.into() }.give(out)
    }

    fn read<const WORDS: usize>(cq: *mut fid_cq, out: *mut c_void, count: usize) -> isize {
        Queue::at(cq)?.read::<WORDS>((out, std::ptr::null_mut()), count)
    }

    fn readfrom<const WORDS: usize>(cq: *mut fid_cq, out: *mut c_void, count: usize, sources: *mut fi_addr_t) -> isize {
        Queue::at(cq)?.read::<WORDS>((out, sources), count)
    }

    fn sread<const WORDS: usize>(cq: *mut fid_cq, out: *mut c_void, count: usize, until: *const c_void, milliseconds: c_int) -> isize {
        Ok(sreadfrom::<WORDS>(cq, out, count, std::ptr::null_mut(), until, milliseconds))
    }

    fn sreadfrom<const WORDS: usize>(
        cq: *mut fid_cq, out: *mut c_void, count: usize, sources: *mut fi_addr_t, _: *const c_void, milliseconds: c_int,
    ) -> isize {
        let queue = Queue::at(cq)?;
        queue.waiting.fetch_add(1, SeqCst);
        let found = queue.wait(milliseconds, || queue.read::<WORDS>((out, sources), count));
        queue.waiting.fetch_sub(1, SeqCst);
        found
    }

    fn readerr(cq: *mut fid_cq, out: *mut fi_cq_err_entry, _: u64) -> isize {
        let queue = Queue::at(cq)?;
        present(out)?;
        let mut guard = queue.held.lock();
        let held = guard.get();
        if held.ready.is_empty() {
            held.drain(&*queue.inner);
            queue.pass_on(held);
        }
        let Some(&(entry, Some(failure))) = held.ready.front() else { return Err(AGAIN) };
        held.ready.pop_front();
        // Field by field, because the entry of a program built before 1.20 ends sooner.
        entry.write::<6>((out.cast(), std::ptr::null_mut()), 0);
        ((*out).olen, (*out).err) = (failure.lost, failure.errno.0);
        (*out).prov_errno = failure.cause.map_or(0, errors::record);
        if std::ptr::replace(&raw mut (*out).err_data_size, 0) == 0 {
            (*out).err_data = std::ptr::null_mut();
        }
        if queue.domain.fabric.api_version >= version(1, 20) {
            (*out).src_addr = entry.source;
        }
        Ok(1)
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
