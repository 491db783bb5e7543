//! An endpoint's state: libfabric's objects for it, and turning what they report into completions.

use std::ptr::null_mut;
use std::sync::{Arc, Weak};
use std::time::Duration;

use ferrofab_core::{
    Completion, Counted, EndpointId, Envelope, Error, ErrorKind, Fault, Memory, Operation, Result,
};
use ferrofab_ofi_sys::*;
use ferrofab_os::Interest;

use crate::connection::Connection;
use crate::description::Description;
use crate::domain::Shared;
use crate::fabric::NAP;
use crate::object::{Errno, Object, locked};
use crate::operations::{Fate, Operations, Pending};
use crate::queues::{Completions, Count, Watched};
use crate::vector::Vector;
use crate::window::{Exposure, Mapping};

/// libfabric's objects, in the order in which they close. No other endpoint shares the queues, so nothing that
/// libfabric reports can outlive the operation or the endpoint that it names.
pub(crate) struct Link {
    pub(crate) endpoint: Object<fid_ep>,
    queue: Object<fid_cq>,
    pub(crate) events: Option<Object<fid_eq>>,
    description: Arc<Description>,
}

impl Link {
    fn descriptors(&self) -> impl Iterator<Item = std::os::fd::BorrowedFd<'_>> {
        self.queue.descriptor().into_iter().chain(self.events.as_ref().and_then(Object::descriptor))
    }
}

pub(crate) struct Port {
    pub(crate) id: EndpointId,
    /// A MSG endpoint has none until it connects or accepts. It is dropped before all that libfabric was lent.
    pub(crate) link: Option<Link>,
    pub(crate) operations: Operations,
    pub(crate) vector: Option<Arc<Vector>>,
    pub(crate) connection: Option<Connection>,
    pub(crate) transmit_queue: Arc<Watched<Completions>>,
    pub(crate) receive_queue: Arc<Watched<Completions>>,
    pub(crate) counters: Vec<(Counted, Arc<Watched<Count>>)>,
    /// The regions that are bound to it.
    pub(crate) windows: Vec<Weak<Exposure>>,
    /// The memory of closed windows, which it may still be using.
    pub(crate) retired: Vec<Arc<Mapping>>,
    /// A post was refused, and no descriptor tells when to try again.
    pub(crate) refused: bool,
    /// The number of the last operation that was cancelled.
    pub(crate) cancelled: u64,
}

pub(crate) const CANCELLED: Fault = Fault::new(ErrorKind::Cancelled, &"the receive was cancelled");

impl Port {
    pub(crate) fn open_link(&mut self, shared: &Shared, description: Description) -> Result<()> {
        let (network, domain) = (&shared.network, &shared.registrar.domain);
        let queue = network.open_queue(domain)?;
        let events = self.connection.as_ref().map(|_| network.open_events()).transpose()?;
        let description = Arc::new(description);
        // SAFETY: the description is of this domain. The endpoint keeps it, since some providers point into it.
        let endpoint = unsafe {
            let open =
                |out| call!(domain.ptr() => ops.endpoint(domain.ptr(), description.ptr(), out, null_mut()));
            Object::open(Arc::new((domain.clone(), description.clone())), open)
        };
        let link = Link {
            endpoint: endpoint.map_err(|code| code.error("opening an endpoint"))?,
            queue,
            events,
            description,
        };
        // SAFETY: a link closes its endpoint before its queues, and a port drops its link before its vector.
        let bind = || unsafe {
            link.events.iter().try_for_each(|events| link.endpoint.bind(events, 0))?;
            self.vector.iter().try_for_each(|vector| link.endpoint.bind(&vector.object, 0))?;
            link.endpoint.bind(&link.queue, FI_TRANSMIT | FI_RECV)
        };
        bind().and_then(|()| link.endpoint.enable()).map_err(|code| code.error("enabling an endpoint"))?;
        if network.habits.has_descriptors {
            let watched = link.descriptors().try_for_each(|fd| shared.poller.add(fd, 0, Interest::Read));
            watched.map_err(|error| Error::os("watching libfabric's queues", error))?;
        }
        self.link = Some(link);
        Ok(())
    }

    /// Closes libfabric's endpoint, and fails all that it held.
    pub(crate) fn close_link(&mut self, shared: &Shared, fault: Fault) {
        self.drain(shared);
        // A provider that was lent memory by regions of this endpoint's needs those closed first.
        if shared.network.has_mode(FI_MR_ENDPOINT) {
            self.windows
                .drain(..)
                .filter_map(|each| each.upgrade())
                .for_each(|each| drop(locked(&each).take()));
            self.operations.pending.iter_mut().for_each(|(_, pending)| pending.regions.clear());
        }
        if let Some(link) = self.link.take() {
            if shared.network.habits.has_descriptors {
                link.descriptors().for_each(|fd| shared.poller.remove(fd));
            }
            if !link.endpoint.close() {
                std::mem::forget((link.queue, link.events, self.vector.clone()));
                std::mem::forget((std::mem::take(&mut self.operations), std::mem::take(&mut self.retired)));
            } else if link.description.reads_outlive_endpoints() {
                let unfinished =
                    self.operations.pending.iter_mut().map(|(_, pending)| &mut pending.completion);
                for read in unfinished.filter(|each| each.operation == Operation::Read) {
                    std::mem::forget(std::mem::take(&mut read.memory));
                }
            }
            self.retired.clear();
        }
        let mut left: Vec<Pending> = self.operations.pending.drain().collect();
        left.sort_by_key(|pending| pending.number);
        left.into_iter().for_each(|pending| self.report(pending, Err(fault)));
    }

    /// Reads until libfabric has no work left, or a peer has kept it busy for too long.
    ///
    /// An empty read does not show that, since an unexpected message completes nothing. Up to 2.6, rxm answers a
    /// message that is left at a close by posting a receive to the connection that it has just freed.
    fn drain(&mut self, shared: &Shared) {
        for _ in 0..4096 {
            self.read_queue();
            if self.link.as_ref().and_then(|link| shared.network.try_wait(&link.queue))
                != Some(Duration::ZERO)
            {
                return;
            }
        }
    }

    pub(crate) fn has_injects(&self) -> bool {
        self.operations.pending.iter().any(|(_, pending)| matches!(pending.fate, Fate::Injected))
    }

    pub(crate) fn progress(&mut self, shared: &Shared, fully: bool) {
        self.read_queue();
        self.tend_connection(shared, fully);
    }

    /// The longest that a waiter may sleep.
    pub(crate) fn prepare_to_sleep(&mut self, shared: &Shared) -> Option<Duration> {
        self.tend_connection(shared, true);
        let (link, network) = (self.link.as_ref()?, &shared.network);
        let events = link.events.as_ref().and_then(|events| network.try_wait(events));
        let retry = std::mem::take(&mut self.refused).then_some(NAP);
        [network.try_wait(&link.queue), events, retry].into_iter().flatten().min()
    }

    /// Takes what libfabric has ready. A peer that keeps sending cannot hold the caller here.
    pub(crate) fn read_queue(&mut self) {
        const BATCH: usize = 16;
        let Some(Link { queue, description, .. }) = &self.link else { return };
        // Entries of the shorter format are spaced differently, so those are read one at a time.
        let (queue, batch) = (queue.ptr(), if description.has_tags() { BATCH } else { 1 });
        for _ in 0..256 {
            let (mut entries, mut sources) =
                ([fi_cq_tagged_entry::default(); BATCH], [FI_ADDR_NOTAVAIL; BATCH]);
            let (into, from) = (entries.as_mut_ptr().cast(), sources.as_mut_ptr());
            // SAFETY: the queue is open, its format is the start of this one, and both arrays have room for a batch.
            let read = unsafe {
                match self.vector {
                    Some(_) => call!(queue => ops.readfrom(queue, into, batch, from)),
                    None => call!(queue => ops.read(queue, into, batch)),
                }
            };
            match read {
                Ok(count @ 1..) => {
                    entries
                        .iter()
                        .zip(sources)
                        .take(count)
                        .for_each(|(entry, from)| self.end(entry, from, None));
                    if count < batch {
                        return;
                    }
                }
                Err(Errno(FI_EAVAIL)) => {
                    let mut it = fi_cq_err_entry::default();
                    // SAFETY: the queue is open, and the entry is as long as any version's.
                    if unsafe { call!(queue => ops.readerr(queue, &raw mut it, 0)) } != Ok(1) {
                        return;
                    }
                    let fi_cq_err_entry { op_context, flags, len, buf, data, tag, .. } = it;
                    // rxm gives the length that the sender stated, where others give what they wrote.
                    let stated = self
                        .link
                        .as_ref()
                        .is_some_and(|link| link.description.names()[0].ends_with("ofi_rxm"));
                    let len = if stated { len.saturating_sub(it.olen) } else { len };
                    let entry = fi_cq_tagged_entry { op_context, flags, len, buf, data, tag };
                    self.end(&entry, FI_ADDR_NOTAVAIL, Some((Errno(it.err.abs()), it.olen)));
                }
                _ => return,
            }
        }
    }

    /// `failure` is the error, and the bytes that did not fit.
    fn end(&mut self, entry: &fi_cq_tagged_entry, source: fi_addr_t, failure: Option<(Errno, usize)>) {
        let data = (entry.flags & FI_REMOTE_CQ_DATA != 0).then_some(entry.data);
        let sender = || self.vector.as_ref()?.peer(source);
        if entry.flags & FI_REMOTE_WRITE != 0 && failure.is_none() {
            let mut done = Completion::new(Operation::RemoteWrite, 0, self.id, Memory::empty());
            done.len = entry.len;
            done.data = data;
            done.peer = sender();
            return self.receive_queue.change(|entries| entries.push_back(done));
        }
        let Some(place) = self.operations.find(entry.op_context) else {
            return tracing::warn!(
                ?failure,
                entry.flags,
                "libfabric reported an operation that nobody posted"
            );
        };
        if let Fate::Peeked(answer) = &mut self.operations.pending[place].fate {
            let mut found = Envelope::default();
            found.len = entry.len;
            found.tag = entry.tag;
            found.data = data;
            found.peer = sender();
            *answer = Some(match failure {
                None => Ok(Some(found)),
                // To shm, a peek is a receive that has no room.
                Some((Errno(FI_ETRUNC), lost)) => {
                    found.len = found.len.max(lost);
                    Ok(Some(found))
                }
                Some((Errno(libc::ENOMSG), _)) => Ok(None),
                Some((code, _)) => Err(code.into()),
            });
            return;
        }

        let mut pending = self.operations.pending.remove(place);
        let (fills, done) = (pending.fills(), &mut pending.completion);
        let status = match failure {
            None => Ok(()),
            Some((Errno(libc::ECANCELED), _)) if pending.cancelled => {
                self.cancelled = pending.number;
                Err(CANCELLED)
            }
            Some((code, _)) => Err(Fault::from(code)),
        };
        let truncated = failure.filter(|(code, _)| *code == Errno(FI_ETRUNC));
        if done.operation == Operation::Recv && (status.is_ok() || truncated.is_some()) {
            done.len = entry.len.min(done.memory.capacity());
            done.lost = truncated.map_or(0, |(_, lost)| lost);
            done.tag = if done.tagged { entry.tag } else { 0 };
            done.data = data;
            done.peer = sender().or(done.peer);
        } else if status.is_err() {
            done.len = 0;
        }
        if (status.is_ok() || done.len > 0) && fills {
            // SAFETY: libfabric says that it wrote these bytes, which are within the capacity. It takes the peer's
            // word for that, so peers are trusted here as far as libfabric trusts them.
            unsafe { done.memory.set_filled(done.len) };
        }
        self.report(pending, status);
    }

    pub(crate) fn report(&self, pending: Pending, status: Result<(), Fault>) {
        let Pending { regions, completion: mut done, counted, fate, .. } = pending;
        drop(regions);
        let address = || self.vector.as_ref()?.address(done.peer?).ok();
        done.status = status.map_err(|fault| address().map_or(fault, |address| fault.with_peer(&address)));
        if status.is_err_and(|fault| fault.kind() != ErrorKind::Truncated) {
            done.len = 0;
        }
        let shown = match fate {
            Fate::Reported => true,
            Fate::Silent | Fate::Injected => status.is_err(),
            Fate::Peeked(_) | Fate::Claimed | Fate::Forgotten => return,
        };
        if shown {
            let queue =
                if done.operation == Operation::Recv { &self.receive_queue } else { &self.transmit_queue };
            queue.change(|entries| entries.push_back(done));
        }
        if let Some((_, counter)) = self.counters.iter().find(|(kinds, _)| kinds.contains(counted)) {
            counter.change(|count| {
                let total = if status.is_ok() { &mut count.successes } else { &mut count.errors };
                *total = total.wrapping_add(1);
            });
        }
    }
}
