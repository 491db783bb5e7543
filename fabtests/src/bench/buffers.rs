//! The memory of a benchmark, all of which is made before the clock starts.

use std::mem::{self, ManuallyDrop};

use ferrofab_core::{Buffer, Completion, Domain, EndpointId, ErrorKind, Memory, Operation};

use crate::{Failure, Outcome, Pattern, Side};

/// From this size up, a bandwidth test has one buffer on each side and not one for each transfer.
const LARGE: usize = 64 << 10;

/// Whether each transfer of a window is received into a buffer of its own.
pub fn own_buffers(side: &Side, size: usize) -> bool {
    size < LARGE || side.options.owned_buffers || super::driver::verifies(side)
}

/// `count` buffers of length `size`: from a pool, unless the device may not lock that much.
pub fn owned(domain: &dyn Domain, size: usize, count: usize) -> Outcome<Vec<Buffer>> {
    let pool = match domain.pool(size.max(1), count) {
        Err(error) if error.kind() == ErrorKind::Exhausted => None,
        pool => Some(pool?),
    };
    let one = |_| {
        let mut buffer = match pool.as_ref().and_then(|pool| pool.take()) {
            Some(buffer) => buffer,
            None => unregistered(size)?.into(),
        };
        buffer.resize(size);
        Ok(buffer)
    };
    (0..count).map(one).collect()
}

fn unregistered(size: usize) -> Outcome<Vec<u8>> {
    let mut bytes = Vec::new();
    bytes.try_reserve_exact(size).map_err(|_| Failure::new(format!("no memory for {size} bytes")))?;
    Ok(bytes)
}

pub fn one(domain: &dyn Domain, size: usize) -> Outcome<Buffer> {
    Ok(owned(domain, size, 1)?.remove(0))
}

/// Gives an owned buffer another payload.
pub fn restamp(memory: &mut Memory, pattern: Pattern) -> Outcome {
    let Some(mut buffer) = mem::take(memory).into_buffer() else {
        return Err(Failure::new("a completion did not bring its buffer back"));
    };
    pattern.fill(&mut buffer);
    *memory = buffer.into();
    Ok(())
}

/// The memory of a window of transfers, which lives in their completions from one round to the next.
pub struct Slots {
    size: usize,
    /// Whether each transfer has a payload of its own. Otherwise all have the first.
    distinct: bool,
    /// The one buffer behind raw receives. After a failure they may still be posted, so it is leaked.
    landing: Option<ManuallyDrop<Memory>>,
}

impl Slots {
    /// Fills `done` with `window` slots to send from.
    pub fn outgoing(
        side: &Side,
        domain: &dyn Domain,
        size: usize,
        window: usize,
        done: &mut Vec<Completion>,
    ) -> Outcome<Self> {
        let distinct = super::driver::verifies(side);
        let mut buffers = owned(domain, size, if distinct || size < LARGE { window } else { 1 })?;
        buffers.iter_mut().for_each(|buffer| payload(side, 0, 0).fill(buffer));
        if buffers.len() == window {
            done.extend(buffers.into_iter().map(|buffer| slot(Operation::Send, buffer)));
        } else {
            let shared = buffers.remove(0).freeze();
            done.extend((0..window).map(|_| slot(Operation::Send, shared.clone())));
        }
        Ok(Self { size, distinct, landing: None })
    }

    /// Fills `done` with `window` slots to receive into.
    pub fn incoming(
        side: &Side,
        domain: &dyn Domain,
        size: usize,
        window: usize,
        done: &mut Vec<Completion>,
    ) -> Outcome<Self> {
        let distinct = super::driver::verifies(side);
        if own_buffers(side, size) {
            done.extend(owned(domain, size, window)?.into_iter().map(|buffer| slot(Operation::Recv, buffer)));
            return Ok(Self { size, distinct, landing: None });
        }
        let landing = ManuallyDrop::new(Memory::from(one(domain, size)?));
        let whole = landing.destination(0);
        // SAFETY: the buffer and its pool's registration are freed only by `release`, and read only by
        // `check`, both with nothing in flight. Only the receives write it.
        let raw = || unsafe { Memory::raw(whole.ptr, size, whole.registration) };
        done.extend((0..window).map(|_| slot(Operation::Recv, raw())));
        Ok(Self { size, distinct, landing: Some(landing) })
    }

    /// Gives the slots that will be sent the payloads numbered `id`, in the order that they will be posted.
    pub fn stamp(&self, side: &Side, id: u64, done: &mut [Completion]) -> Outcome {
        let sent = done.iter_mut().filter(|slot| self.distinct && slot.operation != Operation::Recv);
        (0..).zip(sent).try_for_each(|(nth, slot)| restamp(&mut slot.memory, payload(side, id, nth)))
    }

    /// Checks slots that have all completed. The context of each is its place in the window.
    pub fn check(&self, side: &Side, id: u64, done: &mut [Completion]) -> Outcome {
        done.sort_unstable_by_key(|slot| slot.context);
        for (nth, slot) in (0..).zip(&*done) {
            slot.status?;
            ensure_eq!((slot.context, slot.len), (nth, self.size), "the context and length of a completion");
            if self.landing.is_none() {
                payload(side, id, if self.distinct { nth } else { 0 }).check(slot.bytes(), self.size)?;
            }
        }
        match &self.landing {
            Some(landing) => payload(side, id, 0).check(landing.as_slice().unwrap_or_default(), self.size),
            None => Ok(()),
        }
    }

    /// Frees the memory, once every transfer has completed.
    pub fn release(self) {
        drop(self.landing.map(ManuallyDrop::into_inner));
    }
}

/// The payload of transfer `nth` of the round numbered `id`.
pub fn payload(side: &Side, id: u64, nth: u64) -> Pattern {
    side.pattern(id).and(nth)
}

pub fn slot(operation: Operation, memory: impl Into<Memory>) -> Completion {
    Completion::new(operation, 0, EndpointId::NONE, memory.into())
}
