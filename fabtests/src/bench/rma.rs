//! Windows of RMA operations on the server's memory. The server only progresses.

use std::mem;
use std::sync::Arc;

use ferrofab_core::{
    Access, Capabilities, Completion, Memory, Operation, RmaOptions, Window, WindowConfig, WindowDescriptor,
};

use super::buffers::{self, Slots};
use super::driver::{self, Exercise, Plan};
use super::poller::Poller;
use crate::{Link, Outcome, RmaOperation, Side};

pub fn run(side: &Side) -> Outcome {
    use RmaOperation::{Read, Write, WriteData};
    let operations = match side.options.rma_operation {
        Some(operation) => vec![operation],
        None if side.options.measure => vec![Write],
        None if side.claims(Capabilities::REMOTE_DATA) => vec![Write, Read, WriteData],
        None => vec![Write, Read],
    };
    if operations.contains(&WriteData) {
        side.require(Capabilities::REMOTE_DATA)?;
    }
    let link = side.link()?;
    link.establish()?;
    for operation in operations {
        driver::each_size(side, |size| one_size(side, &link, operation, size))
            .map_err(|failure| failure.during(format_args!("{operation:?}")))?;
    }
    Ok(())
}

fn one_size(side: &Side, link: &Link<'_>, operation: RmaOperation, size: usize) -> Outcome {
    let plan = Plan::windows(side, size, buffers::own_buffers(side, size));
    // Transfers share one place in the window, unless each is to be checked.
    let places = if driver::verifies(side) { plan.window } else { 1 };
    let mut poller = Poller::new(side, link, plan.window + 1);
    if side.is_server() {
        let memory = buffers::one(&*side.domain, size.saturating_mul(places).max(1))?;
        let window = side.domain.window(memory.into(), &WindowConfig::new(Access::READ | Access::WRITE))?;
        side.tell(&window.descriptor().to_bytes())?;
        return plan
            .run(side, &mut Served { side, link, poller, operation, plan, places, window, writes: 0 });
    }
    let make = if operation == RmaOperation::Read { Slots::incoming } else { Slots::outgoing };
    let slots = make(side, &*side.domain, size, plan.window, &mut poller.done)?;
    let mut target = link.at(&WindowDescriptor::from_bytes(&side.hear()?)?, 0);
    target.data = (operation == RmaOperation::WriteData).then_some(1);
    let (stride, spent) = (if places > 1 { size as u64 } else { 0 }, Vec::with_capacity(plan.window + 1));
    let reads = operation == RmaOperation::Read;
    let mut initiator = Initiator { side, link, poller, slots, spent, reads, size, stride, target };
    plan.run(side, &mut initiator)?;
    initiator.slots.release();
    Ok(())
}

struct Initiator<'a> {
    side: &'a Side,
    link: &'a Link<'a>,
    poller: Poller<'a>,
    slots: Slots,
    spent: Vec<Completion>,
    reads: bool,
    size: usize,
    stride: u64,
    target: RmaOptions,
}

impl Exercise for Initiator<'_> {
    fn stamp(&mut self, id: u64) -> Outcome {
        if !self.reads {
            self.slots.stamp(self.side, id, &mut self.poller.done)?;
        }
        self.side.barrier()
    }

    fn rounds(&mut self, count: u64) -> Outcome {
        let Self { link, reads, size, stride, mut target, .. } = *self;
        let (endpoint, owed) = (&*link.endpoint, self.poller.done.len());
        for _ in 0..count {
            mem::swap(&mut self.spent, &mut self.poller.done);
            for (nth, last) in (0..).zip(self.spent.drain(..)) {
                last.status?;
                target.context = nth;
                target.offset = nth * stride;
                self.poller.post(last.memory, |memory| {
                    if reads { endpoint.read(memory, size, &target) } else { endpoint.write(memory, &target) }
                })?;
            }
            self.poller.fill(owed)?;
        }
        self.poller.inject(|| endpoint.inject(&[], &link.to()))
    }

    fn check(&mut self, id: u64) -> Outcome {
        if self.reads {
            return self.slots.check(self.side, id, &mut self.poller.done);
        }
        Ok(self.poller.done.iter().try_for_each(|done| done.status)?)
    }
}

struct Served<'a> {
    side: &'a Side,
    link: &'a Link<'a>,
    poller: Poller<'a>,
    operation: RmaOperation,
    plan: Plan,
    places: usize,
    window: Arc<dyn Window>,
    /// The writes with data that have arrived, less those awaited. The client may be a batch ahead.
    writes: i64,
}

impl Exercise for Served<'_> {
    fn stamp(&mut self, id: u64) -> Outcome {
        let size = self.plan.size;
        for nth in (0..self.places).filter(|_| self.operation == RmaOperation::Read) {
            buffers::payload(self.side, id, nth as u64).fill_window(&*self.window, nth * size, size)?;
        }
        self.side.barrier()
    }

    /// Progresses until the client's empty message says that it has made the rounds.
    fn rounds(&mut self, count: u64) -> Outcome {
        self.poller.post(Memory::empty(), |memory| self.link.endpoint.recv(memory, &self.link.any()))?;
        if self.operation == RmaOperation::WriteData {
            self.writes -= count as i64 * self.plan.window as i64;
        }
        let mut told = false;
        while !told || self.writes < 0 {
            self.poller.fill(1)?;
            while let Some(done) = self.poller.done.pop() {
                done.status?;
                told |= done.operation == Operation::Recv;
                self.writes += i64::from(done.operation == Operation::RemoteWrite);
            }
        }
        Ok(())
    }

    fn check(&mut self, id: u64) -> Outcome {
        ensure_eq!(self.writes, 0, "the number of remote completions too many");
        let size = self.plan.size;
        for nth in (0..self.places).filter(|_| self.operation != RmaOperation::Read) {
            buffers::payload(self.side, id, nth as u64).check_window(&*self.window, nth * size, size)?;
        }
        Ok(())
    }
}
