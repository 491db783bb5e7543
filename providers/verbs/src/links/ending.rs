//! How links fail and close, and what becomes of the receive buffers that they held.

use std::time::{Duration, Instant};

use ferrofab_core::{ErrorKind, Fault};
use ferrofab_engine::{LinkId, Sink};
use ferrofab_os::Table;

use super::{Link, Links, State};
use crate::faults;
use crate::sys::device::{DeviceEvent, SOFT_ROCE};
use crate::sys::queues::Completion;

/// How long a queue pair that has been stopped may take to let go of the shared queue. It takes microseconds.
const DRAIN_TIME: Duration = Duration::from_millis(200);

impl Links {
    #[cold]
    pub(crate) fn fail(&mut self, id: LinkId, fault: Fault) {
        if let Some(link) = self.table.get_mut(id.0).filter(|link| !matches!(link.state, State::Failed(_))) {
            link.state = State::Failed(fault);
            link.pair.stop();
            self.failed.push(id);
        }
    }

    pub(crate) fn fail_all(&mut self, fault: Fault) {
        self.ids().into_iter().for_each(|id| self.fail(id, fault));
    }

    /// Acts on the device's events. Returns whether one said that the queue pair `awaited` has drained.
    pub(crate) fn read_events(&mut self, awaited: Option<u32>) -> bool {
        let mut drained = false;
        while !self.device_gone
            && let Some(event) = self.queues.domain.context().next_event()
        {
            let (number, fault) = match event {
                DeviceEvent::Refused(number) => (number, faults::REFUSED_REQUEST),
                DeviceEvent::Stopped(number) | DeviceEvent::Drained(number) => (number, faults::STOPPED),
                other => {
                    self.device_gone = matches!(other, DeviceEvent::Fatal);
                    continue;
                }
            };
            let last = matches!(event, DeviceEvent::Drained(_));
            drained |= last && awaited == Some(number);
            if let Some(&id) = self.by_number.get(&number) {
                self.fail(id, fault);
                self.table.get_mut(id.0).into_iter().for_each(|link| link.drained |= last);
            }
        }
        drained
    }

    pub(crate) fn is_device_gone(&self) -> bool {
        self.device_gone
    }

    pub(crate) fn port_is_down(&self) -> bool {
        self.queues.domain.context().port(self.device.port).is_ok_and(|port| !port.is_active())
    }

    /// In a forked child: ends every link without a word to the device.
    #[cold]
    pub(crate) fn disown(&mut self, sink: &mut impl Sink) {
        self.table = Table::default();
        self.by_number.drain().for_each(|(_, id)| sink.closed(id, faults::FORKED));
    }

    /// A status says more than an event that was read before it, unless it only says "flushed".
    #[cold]
    pub(super) fn fail_with_status(&mut self, id: LinkId, completion: &Completion) {
        let fault = faults::status(completion.status);
        self.fail(id, fault);
        let vague = [faults::STOPPED, faults::DISCONNECTED].map(State::Failed);
        if let Some(link) = self.table.get_mut(id.0).filter(|link| vague.contains(&link.state))
            && fault != faults::STOPPED
        {
            link.state = State::Failed(fault);
        }
    }

    /// Ends the links that have failed, after all that they had received. `ended` hears of each.
    #[cold]
    pub(crate) fn report_failures(&mut self, sink: &mut impl Sink, mut ended: impl FnMut(LinkId)) {
        let port_down = !self.failed.is_empty() && self.port_is_down();
        while !self.failed.is_empty() {
            let failed = std::mem::take(&mut self.failed);
            self.collect();
            self.handle_backlog(sink);
            for id in failed {
                let Some(&Link { state: State::Failed(fault), culprit, .. }) = self.get(id) else { continue };
                let fault = if port_down && fault != faults::DEVICE_GONE { faults::PORT_DOWN } else { fault };
                if !self.destroy(id) {
                    self.stuck.push(id);
                } else if let Some(Some(token)) = culprit {
                    // SAFETY: the queue pair is gone.
                    unsafe { sink.finished(id, token, Err(fault)) };
                }
                ended(id);
                // Only the operation at fault has a bad key or right. To all else, the link has broken.
                let blamed = matches!(fault.kind(), ErrorKind::BadKey | ErrorKind::AccessDenied);
                sink.closed(id, if blamed { fault.with_kind(ErrorKind::PeerLost) } else { fault });
            }
        }
    }

    /// Forgets a link, and returns whether the device has let go of all that was posted on it.
    pub(crate) fn close(&mut self, id: LinkId) -> bool {
        self.failed.retain(|each| *each != id);
        let stuck = self.stuck.iter().position(|each| *each == id).map(|at| self.stuck.swap_remove(at));
        self.destroy(id) && stuck.is_none()
    }

    /// Waits until a stopped queue pair has reported every buffer that it took from the shared queue.
    fn drain(&mut self, number: u32) {
        let deadline = Instant::now() + DRAIN_TIME;
        while !self.read_events(Some(number)) && !self.device_gone {
            let Some(left) = deadline.checked_duration_since(Instant::now()) else {
                // A device that has never told will not do so next time either.
                self.drains.get_or_insert(false);
                return;
            };
            _ = ferrofab_os::sleep([self.queues.domain.context().events()], Some(left));
        }
        self.drains = Some(true);
    }

    fn destroy(&mut self, id: LinkId) -> bool {
        let Some(Link { pair, outbox, own_inbox, drained, floor, admitted, .. }) = self.table.remove(id.0)
        else {
            return true;
        };
        let number = pair.number;
        self.by_number.remove(&number);
        self.admitted -= usize::from(admitted);
        pair.stop();
        if self.inbox.is_some() && pair.has_listened() && !drained && self.drains != Some(false) {
            self.drain(number);
        }
        // Some drivers drop a queue pair's completions when it is destroyed, and receive buffers with them.
        self.collect();
        let released = pair.release();
        // After this, none is left for a later link with the same id or number to inherit.
        self.collect();
        self.backlog.retain(|completion| {
            let stale = completion.queue_pair == number;
            if stale && let (Some(inbox), Some(ticket)) = (&mut self.inbox, completion.ticket()) {
                inbox.take(ticket);
            }
            !stale
        });
        if released {
            outbox.dissolve(&mut self.supplies);
        } else {
            self.room_for_links -= 1;
            self.stuck_floors.push(floor);
            std::mem::forget((outbox, own_inbox));
        }
        self.mend_inbox();
        released
    }

    /// Posts again the buffers that went with a queue pair, once no other can hold them. Until then they are replaced.
    pub(super) fn mend_inbox(&mut self) {
        let Some(inbox) = &mut self.inbox else { return };
        if self.device.limits.vendor == SOFT_ROCE {
            // A queue pair reports in order, so none of these waits among the completions.
            let floors =
                self.table.iter_mut().map(|(_, link)| link.floor).chain(self.stuck_floors.iter().copied());
            let lost = Vec::from_iter(inbox.ledger.overtaken(floors));
            self.supplies.counts.recovered_buffers += lost.len() as u64;
            lost.into_iter().for_each(|ticket| inbox.recover(ticket));
        }
        inbox.replenish(&self.queues);
        inbox.fit(&self.queues, &self.device.config, self.admitted);
    }
}
