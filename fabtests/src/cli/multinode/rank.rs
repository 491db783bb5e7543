//! One rank's transfers, and how it learns that any rank is in trouble.
//!
//! A rank keeps a receive posted for an alarm from every other. That receive also fails when its link does, so
//! a rank that is held up by a third sees the cause for itself.

use std::sync::Arc;
use std::time::Duration;

use ferrofab::{
    Access, Completion, Endpoint, Memory, RecvOptions, Refused, Result, RmaOptions, SendOptions, Window,
    WindowConfig, WindowDescriptor,
};
use ferrofab_services::job::Job;

use super::shape::{FAN, Step};
use crate::Pattern;

const PAYLOAD: u64 = 0;
/// Its data is the offset of a slot in its sender's window.
const READY: u64 = 1;
const DONE: u64 = 2;
/// Its data is the two ranks of a [`Trouble`], and its payload the stage and then the reason.
const ALARM: u64 = 3;
const LONGEST_REASON: usize = 400;
/// The context of an alarm's receive has this bit and the rank. Others are an index into the batch.
const WATCH: u64 = 1 << 63;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Means {
    Message,
    Write,
    Read,
}

impl Means {
    pub const ALL: [Self; 3] = [Self::Message, Self::Write, Self::Read];

    pub fn name(self) -> &'static str {
        match self {
            Self::Message => "msg",
            Self::Write => "rma_write",
            Self::Read => "rma_read",
        }
    }
}

/// What went wrong between two ranks.
pub struct Trouble {
    /// The witness's [stage](Rank::stage). A rank that hears of it may still be in the one before.
    pub stage: u8,
    /// The rank that saw it.
    pub witness: usize,
    pub other: usize,
    pub reason: String,
}

pub struct Rank<'a> {
    job: &'a Job,
    /// How many patterns this rank has begun.
    pub stage: u8,
    timeout: Duration,
    /// This rank's window, of [`FAN`] slots, and every rank's descriptor.
    windows: Option<(Arc<dyn Window>, Vec<WindowDescriptor>)>,
    /// The operations that were posted together: each one's other rank, and its completion once that has come.
    batch: Vec<(usize, Option<Completion>)>,
}

impl<'a> Rank<'a> {
    /// It is collective. RMA needs a `slot` size.
    pub fn new(job: &'a Job, timeout: Duration, slot: Option<usize>) -> Result<Self> {
        let open = |slot: usize| {
            let memory = vec![0; slot.max(1) * FAN.min(job.size())];
            let window =
                job.domain().window(memory.into(), &WindowConfig::new(Access::READ | Access::WRITE))?;
            let all = job.all_gather(&window.descriptor().to_bytes())?;
            let descriptors = all.iter().map(|bytes| WindowDescriptor::from_bytes(bytes));
            Result::<_>::Ok((window, descriptors.collect::<Result<_>>()?))
        };
        let windows = slot.map(open).transpose()?;
        for other in (0..job.size()).filter(|other| *other != job.rank()) {
            let from = RecvOptions::new().peer(job.peer(other)).tag(ALARM).context(WATCH | other as u64);
            job.endpoint().recv(Vec::with_capacity(1 + LONGEST_REASON).into(), &from)?;
        }
        Ok(Self { job, stage: 0, timeout, windows, batch: Vec::new() })
    }

    /// Moves `len` bytes along each pair of the step, and checks them where they arrive.
    pub fn transfer(&mut self, step: &Step, means: Means, len: usize, seed: Pattern) -> Result<(), Trouble> {
        let own = self.job.rank();
        let pattern = |from: usize, to: usize| seed.and(from as u64).and(to as u64);
        let arrived = match means {
            Means::Message => {
                self.expect(&step.from, PAYLOAD, len)?;
                for &to in &step.to {
                    self.send(to, pattern(own, to).bytes(len), SendOptions::new().tag(PAYLOAD))?;
                }
                self.settle()?
            }
            Means::Write => {
                for (&to, offset) in step.to.iter().zip(self.trade_slots(&step.from, &step.to, len)?) {
                    let at = self.place(to, offset);
                    self.post(to, pattern(own, to).bytes(len), |it, memory, n| {
                        it.write(memory, &at.context(n))
                    })?;
                }
                self.settle()?;
                self.signal(step)?;
                for (slot, &from) in step.from.iter().enumerate() {
                    let checked = pattern(from, own).check_window(self.window(), slot * len, len);
                    checked.map_err(|failure| self.trouble(from, failure))?;
                }
                return Ok(());
            }
            Means::Read => {
                for (slot, &to) in step.to.iter().enumerate() {
                    let filled = pattern(own, to).fill_window(self.window(), slot * len, len);
                    filled.map_err(|failure| self.trouble(to, failure))?;
                }
                for (&from, offset) in step.from.iter().zip(self.trade_slots(&step.to, &step.from, len)?) {
                    let at = self.place(from, offset);
                    self.post(from, Vec::with_capacity(len), |it, memory, n| {
                        it.read(memory, len, &at.context(n))
                    })?;
                }
                let arrived = self.settle()?;
                self.signal(&Step { to: step.from.clone(), from: step.to.clone() })?;
                arrived
            }
        };
        step.from.iter().zip(arrived).try_for_each(|(&from, done)| {
            pattern(from, own).check(done.bytes(), len).map_err(|failure| self.trouble(from, failure))
        })
    }

    /// Sends an empty message along each pair of the step.
    pub fn signal(&mut self, step: &Step) -> Result<(), Trouble> {
        self.expect(&step.from, DONE, 0)?;
        step.to.iter().try_for_each(|&to| self.send(to, Vec::new(), SendOptions::new().tag(DONE)))?;
        self.settle().map(drop)
    }

    /// Tells every rank of the trouble. One that it cannot tell has lost its link, and sees that.
    pub fn raise(&self, trouble: &Trouble) {
        let reason = &trouble.reason.as_bytes()[..trouble.reason.len().min(LONGEST_REASON)];
        let payload = [&[trouble.stage], reason].concat();
        let alarm = SendOptions::new().tag(ALARM).data((trouble.witness as u64) << 32 | trouble.other as u64);
        for other in (0..self.job.size()).filter(|other| *other != self.job.rank()) {
            let _ = self.job.endpoint().send(payload.clone().into(), &alarm.peer(self.job.peer(other)));
        }
        self.job.endpoint().flush();
    }

    /// Gives each of `guests` a slot of this rank's window, and returns the slot that each of `hosts` gives.
    fn trade_slots(&mut self, guests: &[usize], hosts: &[usize], len: usize) -> Result<Vec<u64>, Trouble> {
        self.expect(hosts, READY, 0)?;
        for (slot, &guest) in guests.iter().enumerate() {
            self.send(guest, Vec::new(), SendOptions::new().tag(READY).data((slot * len) as u64))?;
        }
        Ok(self.settle()?.iter().take(hosts.len()).map(|done| done.data.unwrap_or(u64::MAX)).collect())
    }

    fn windows(&self) -> &(Arc<dyn Window>, Vec<WindowDescriptor>) {
        self.windows.as_ref().expect("a run with RMA has windows")
    }

    fn window(&self) -> &dyn Window {
        &*self.windows().0
    }

    fn place(&self, rank: usize, offset: u64) -> RmaOptions {
        RmaOptions::at(&self.windows().1[rank], offset).peer(self.job.peer(rank))
    }

    fn expect(&mut self, senders: &[usize], tag: u64, len: usize) -> Result<(), Trouble> {
        senders.iter().try_for_each(|&from| {
            let options = RecvOptions::new().peer(self.job.peer(from)).tag(tag);
            self.post(from, Vec::with_capacity(len), |it, memory, n| it.recv(memory, &options.context(n)))
        })
    }

    fn send(&mut self, to: usize, bytes: Vec<u8>, options: SendOptions) -> Result<(), Trouble> {
        let options = options.peer(self.job.peer(to));
        self.post(to, bytes, |it, memory, n| it.send(memory, &options.context(n)))
    }

    fn post(
        &mut self,
        other: usize,
        bytes: Vec<u8>,
        post: impl Fn(&dyn Endpoint, Memory, u64) -> Result<(), Refused>,
    ) -> Result<(), Trouble> {
        const PAUSE: Duration = Duration::from_millis(1);
        let (mut memory, mut waited) = (bytes.into(), Duration::ZERO);
        while let Err(refused) = post(&**self.job.endpoint(), memory, self.batch.len() as u64) {
            if !refused.fault.would_block() || waited > self.timeout {
                return Err(self.trouble(other, refused.fault));
            }
            memory = refused.memory;
            waited += if self.take(PAUSE)? { Duration::ZERO } else { PAUSE };
        }
        self.batch.push((other, None));
        Ok(())
    }

    /// Waits for the batch, and returns its completions in the order of posting.
    fn settle(&mut self) -> Result<Vec<Completion>, Trouble> {
        while let Some(&(other, _)) = self.batch.iter().find(|(_, done)| done.is_none()) {
            if !self.take(self.timeout)? {
                return Err(self.trouble(other, format_args!("nothing came for {:?}", self.timeout)));
            }
        }
        Ok(self.batch.drain(..).filter_map(|(_, done)| done).collect())
    }

    /// Files one completion, and returns whether there was one in time.
    fn take(&mut self, timeout: Duration) -> Result<bool, Trouble> {
        let next = self.job.queue().next(Some(timeout));
        let Some(done) = next.map_err(|error| self.trouble(self.job.rank(), error))? else {
            return Ok(false);
        };
        let (index, watching) = ((done.context & !WATCH) as usize, done.context & WATCH != 0);
        let other = if watching { index } else { self.batch[index].0 };
        done.status.map_err(|fault| self.trouble(other, fault))?;
        if watching {
            let (&stage, reason) = done.bytes().split_first().unwrap_or((&self.stage, &[]));
            let (ranks, reason) = (done.data.unwrap_or(0), String::from_utf8_lossy(reason).into_owned());
            return Err(Trouble {
                stage,
                witness: (ranks >> 32) as usize,
                other: ranks as u32 as usize,
                reason,
            });
        }
        self.batch[index].1 = Some(done);
        Ok(true)
    }

    fn trouble(&self, other: usize, reason: impl ToString) -> Trouble {
        Trouble { stage: self.stage, witness: self.job.rank(), other, reason: reason.to_string() }
    }
}
