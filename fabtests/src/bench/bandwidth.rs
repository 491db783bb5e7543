//! Windows of sends that each owe a completion, with one acknowledgement a window.

use std::{mem, thread};

use ferrofab_core::{Completion, Domain, DomainConfig, Endpoint, Operation, RecvOptions, SendOptions};

use super::buffers::{self, Slots};
use super::driver::{self, Exercise, Plan};
use super::poller::Poller;
use crate::{Link, Outcome, Side};

const DATA: u64 = 1;
const ACKNOWLEDGEMENT: u64 = 2;

pub fn run(side: &Side, tagged: bool) -> Outcome {
    let link = side.link()?;
    link.establish()?;
    driver::each_size(side, |size| {
        let plan = Plan::windows(side, size, buffers::own_buffers(side, size));
        let mut stream = Stream::new(side, &*side.domain, &link, &plan, tagged)?;
        plan.run(side, &mut stream)?;
        stream.slots.release();
        Ok(())
    })
}

pub fn run_threads(side: &Side) -> Outcome {
    let mut lanes = Vec::new();
    for _ in 0..side.options.endpoints.unwrap_or(2) {
        let domain = side.open_domain(&DomainConfig::new())?;
        let link = side.links_in(&domain, 1, |_, config| config)?.remove(0);
        link.establish()?;
        lanes.push((domain, link));
    }
    driver::each_size(side, |size| {
        let plan = Plan::windows(side, size, buffers::own_buffers(side, size));
        let streams = lanes.iter().map(|(domain, link)| Stream::new(side, &**domain, link, &plan, false));
        let streams = streams.collect::<Outcome<Vec<_>>>()?;
        side.barrier()?;
        let lane = |mut stream: Stream<'_>| {
            let span = plan.time(side, &mut stream)?;
            stream.slots.release();
            Ok(span)
        };
        let spans = thread::scope(|scope| {
            let threads: Vec<_> = streams.into_iter().map(|stream| scope.spawn(|| lane(stream))).collect();
            let joined = threads.into_iter().map(|thread| thread.join());
            joined
                .map(|it| it.unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
                .collect::<Outcome<Vec<_>>>()
        })?;
        let whole = spans.into_iter().reduce(|one, other| one.start.min(other.start)..one.end.max(other.end));
        whole.map_or(Ok(()), |whole| driver::report(side, plan.measurement(whole, lanes.len())))
    })
}

/// The client sends and the server receives. Each round posts the memory of the last round's completions.
struct Stream<'a> {
    side: &'a Side,
    endpoint: &'a dyn Endpoint,
    poller: Poller<'a>,
    slots: Slots,
    /// Empty between rounds. It changes places with the poller's list, so that neither is allocated again.
    spent: Vec<Completion>,
    send: SendOptions,
    recv: RecvOptions,
}

impl<'a> Stream<'a> {
    fn new(
        side: &'a Side,
        domain: &dyn Domain,
        link: &'a Link<'_>,
        plan: &Plan,
        tagged: bool,
    ) -> Outcome<Self> {
        let mut poller = Poller::new(side, link, plan.window + 1);
        let (slots, outgoing, incoming) = if side.is_client() {
            poller.done.push(buffers::slot(Operation::Recv, buffers::one(domain, 1)?));
            (Slots::outgoing(side, domain, plan.size, plan.window, &mut poller.done)?, DATA, ACKNOWLEDGEMENT)
        } else {
            (Slots::incoming(side, domain, plan.size, plan.window, &mut poller.done)?, ACKNOWLEDGEMENT, DATA)
        };
        let (mut send, mut recv) = (link.to(), link.any());
        (send.tag, recv.tag) = (tagged.then_some(outgoing), tagged.then_some(incoming));
        let spent = Vec::with_capacity(plan.window + 1);
        Ok(Self { side, endpoint: &*link.endpoint, poller, slots, spent, send, recv })
    }

    #[inline(never)]
    fn send_windows(&mut self, count: u64) -> Outcome {
        let Self { endpoint, send, recv, .. } = *self;
        let owed = self.poller.done.len();
        for _ in 0..count {
            mem::swap(&mut self.spent, &mut self.poller.done);
            for last in &mut self.spent {
                last.status?;
                if last.operation == Operation::Send {
                    self.poller.post(mem::take(&mut last.memory), |memory| endpoint.send(memory, &send))?;
                } else {
                    self.poller.post(mem::take(&mut last.memory), |memory| endpoint.recv(memory, &recv))?;
                }
            }
            self.spent.clear();
            self.poller.fill(owed)?;
        }
        Ok(())
    }

    #[inline(never)]
    fn receive_windows(&mut self, count: u64) -> Outcome {
        let Self { endpoint, send, mut recv, .. } = *self;
        let owed = self.poller.done.len();
        for _ in 0..count {
            mem::swap(&mut self.spent, &mut self.poller.done);
            recv.context = 0;
            for last in &mut self.spent {
                last.status?;
                self.poller.post(mem::take(&mut last.memory), |memory| endpoint.recv(memory, &recv))?;
                recv.context += 1;
            }
            self.spent.clear();
            self.poller.fill(owed)?;
            self.poller.inject(|| endpoint.inject(&[0], &send))?;
        }
        Ok(())
    }
}

impl Exercise for Stream<'_> {
    fn stamp(&mut self, id: u64) -> Outcome {
        self.slots.stamp(self.side, id, &mut self.poller.done)
    }

    fn rounds(&mut self, count: u64) -> Outcome {
        if self.side.is_client() { self.send_windows(count) } else { self.receive_windows(count) }
    }

    fn check(&mut self, id: u64) -> Outcome {
        if self.side.is_client() {
            return Ok(self.poller.done.iter().try_for_each(|done| done.status)?);
        }
        self.slots.check(self.side, id, &mut self.poller.done)
    }
}
