//! Accesses that a window must refuse.

use std::sync::Arc;
use std::time::Duration;

use ferrofab_core::{
    Access, Atomic, AtomicOp, Buffer, ErrorKind, Fault, Operation, Window, WindowConfig, WindowDescriptor,
};

use super::rma::{READ_WRITE, window_kinds};
use super::support::share;
use crate::{Failure, Link, Outcome, Side};

const SIZE: usize = 4096;
const FILL: u8 = 0xa5;
const RIGHTS: Access = READ_WRITE.union(Access::WORD_ATOMIC);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Wrong {
    Key,
    Closed,
    Right,
    /// The range starts inside the window, or at its end, and ends past it.
    End,
    /// The end of the range wraps round.
    Wrap,
}

impl Wrong {
    const ALL: [Self; 5] = [Self::Key, Self::Closed, Self::Right, Self::End, Self::Wrap];

    fn kind(self) -> ErrorKind {
        match self {
            Self::Key | Self::Closed => ErrorKind::BadKey,
            Self::Right => ErrorKind::AccessDenied,
            Self::End | Self::Wrap => ErrorKind::OutOfRange,
        }
    }
}

/// One bad access by the client, to a window that has guarded memory on both sides of it.
struct Attempt {
    operation: Operation,
    wrong: Wrong,
    window: Arc<dyn Window>,
    theirs: WindowDescriptor,
    neighbours: Vec<Buffer>,
}

impl Attempt {
    fn all() -> impl Iterator<Item = (Operation, Wrong)> {
        let operations = [Operation::Write, Operation::Read, Operation::Atomic];
        operations.into_iter().flat_map(|operation| Wrong::ALL.map(|wrong| (operation, wrong)))
    }

    fn prepare(side: &Side, mut config: WindowConfig, operation: Operation, wrong: Wrong) -> Outcome<Self> {
        if wrong == Wrong::Right {
            config.access -= match operation {
                Operation::Write => Access::WRITE,
                Operation::Read => Access::READ,
                _ => Access::WORD_ATOMIC,
            };
        }
        let mut rest = Buffer::from(vec![FILL; 3 * SIZE]);
        let mut neighbours = vec![rest.split_to(SIZE)];
        let (window, theirs) = share(side, rest.split_to(SIZE), &config)?;
        neighbours.push(rest);
        if wrong == Wrong::Closed {
            neighbours.push(close(&*window)?);
        }
        side.barrier()?;
        Ok(Self { operation, wrong, window, theirs, neighbours })
    }

    /// The descriptor with whatever would let the initiator see the mistake taken out.
    fn edited(&self) -> WindowDescriptor {
        let mut edited = self.theirs;
        edited.len = u64::MAX;
        edited.access = Access::all();
        if self.wrong == Wrong::Key {
            edited.key ^= 0x55;
            edited.set_device_access(edited.device_access().map(|(address, key)| (address, key ^ 0x55)));
        }
        edited
    }

    fn post(&self, link: &Link<'_>, descriptor: &WindowDescriptor) -> Outcome<Result<(), Fault>> {
        let len = if self.operation == Operation::Atomic { 8 } else { 64 };
        let offset = match self.wrong {
            Wrong::End => (SIZE + 8 - len) as u64,
            // An initiator refuses a range that wraps, so for the target it stops just short.
            Wrong::Wrap if descriptor.len == u64::MAX => u64::MAX - 127,
            Wrong::Wrap => u64::MAX - 7,
            _ => 0,
        };
        let (at, add) = (link.at(descriptor, offset).context(6), Atomic::new(AtomicOp::Sum, &[1_u64]));
        let posted = link.side.post(vec![1; len], |memory| match self.operation {
            Operation::Write => link.endpoint.write(memory, &at.data(1)),
            Operation::Read => link.endpoint.read(memory, len, &at),
            _ => link.endpoint.fetch_atomic(&add, memory, &at),
        })?;
        if let Err(refused) = &posted {
            ensure_eq!(refused.memory.as_slice(), Some(&vec![1; len][..]), "the memory of a refused post");
        }
        Ok(posted.map_err(|refused| refused.fault))
    }

    /// Posts what only the target can refuse, and returns the kind of the failure.
    fn fail_at_target(&self, link: &Link<'_>, descriptor: &WindowDescriptor) -> Outcome<ErrorKind> {
        self.post(link, descriptor)??;
        let done = link.queue.next()?;
        ensure_eq!((done.operation, done.context, done.len), (self.operation, 6, 0));
        ensure!(!done.bytes().contains(&FILL), "the target's bytes were fetched");
        done.status.err().map(|fault| fault.kind()).ok_or(Failure::new("the access succeeded"))
    }

    fn ensure_untouched(mut self) -> Outcome {
        if self.wrong != Wrong::Closed {
            self.neighbours.push(close(&*self.window)?);
        }
        ensure!(self.neighbours.iter().all(|part| part[..] == [FILL; SIZE]), "memory was changed");
        Ok(())
    }
}

fn close(window: &dyn Window) -> Outcome<Buffer> {
    window.close()?.into_buffer().ok_or(Failure::new("closing did not give the buffer back"))
}

fn each_attempt(step: impl Fn(Operation, Wrong) -> Outcome) -> Outcome {
    Attempt::all().try_for_each(|(operation, wrong)| {
        step(operation, wrong).map_err(|failure| failure.during(format_args!("{operation:?}, {wrong:?}")))
    })
}

/// The descriptor and the target's engine refuse these, so one link lives through them all.
pub fn refused(side: &Side) -> Outcome {
    let link = side.link()?;
    for config in window_kinds(RIGHTS) {
        each_attempt(|operation, wrong| {
            let attempt = Attempt::prepare(side, config.clone(), operation, wrong)?;
            if side.is_client() {
                if !matches!(wrong, Wrong::Key | Wrong::Closed) {
                    ensure_err!(attempt.post(&link, &attempt.theirs)?, wrong.kind());
                }
                let by_key = WindowDescriptor::from_key(attempt.edited().key);
                ensure_eq!(attempt.fail_at_target(&link, &by_key)?, wrong.kind());
            }
            side.barrier()?;
            attempt.ensure_untouched()
        })?;
    }
    link.carries_on()?;
    link.events.iter().try_for_each(|events| side.expect_no_event(events))
}

/// On a one-sided window, an edited descriptor reaches the device's own checks.
pub fn refused_by_device(side: &Side) -> Outcome {
    each_attempt(|operation, wrong| {
        let link = side.link()?;
        link.establish()?;
        let attempt = Attempt::prepare(side, WindowConfig::new(RIGHTS), operation, wrong)?;
        let by_device = attempt.theirs.is_one_sided();
        if side.is_client() {
            let kind = attempt.fail_at_target(&link, &attempt.edited())?;
            // A device does not say which check failed.
            ensure!(by_device || kind == wrong.kind(), "the access failed as {kind:?}");
        }
        side.barrier()?;
        attempt.ensure_untouched()?;
        link.queue.ensure_empty()?;
        if by_device && side.info.attributes.bad_access_breaks_link { Ok(()) } else { link.carries_on() }
    })
}

/// The sides take turns to progress, so a transfer that is longer than the transport holds is cut in two.
pub fn closed_in_mid_transfer(side: &Side) -> Outcome {
    const TURN: Duration = Duration::from_millis(5);
    let size = if side.claims(ferrofab_core::Capabilities::ONE_SIDED) { 2 << 20 } else { 12 << 20 };
    let kinds = window_kinds(READ_WRITE).into_iter();
    for (config, write) in kinds.flat_map(|config| [(config.clone(), true), (config, false)]) {
        let link = side.link()?;
        link.establish()?;
        let contents = if side.is_server() { side.pattern(0).bytes(size) } else { vec![0] };
        let (window, theirs) = share(side, contents, &config)?;
        let may_break = theirs.is_one_sided() && side.info.attributes.bad_access_breaks_link;
        if side.is_client() {
            side.barrier()?;
            if write {
                link.write(side.pattern(1).bytes(size), &link.at(&theirs, 0))?;
            } else {
                link.read(Vec::with_capacity(size), size, &link.at(&theirs, 0))?;
            }
            side.linger(TURN)?;
            side.barrier_without_progress()?;
            side.barrier_without_progress()?;
            let done = link.queue.next()?;
            match done.status {
                Ok(()) if write => {}
                Ok(()) => side.pattern(0).check(done.bytes(), size)?,
                Err(fault) => {
                    ensure!(may_break || fault.kind() == ErrorKind::BadKey, "it failed with: {fault}")
                }
            }
            side.swap_number(done.status.is_ok().into())?;
        } else {
            side.barrier_without_progress()?;
            side.barrier_without_progress()?;
            side.linger(TURN)?;
            let mut memory = close(&*window)?;
            let written = side.pattern(1).check(&memory, size);
            // The memory is the program's again: nothing may land in it, or be read from it.
            side.pattern(2).fill(&mut memory);
            side.barrier()?;
            if side.swap_number(0)? == 1 && write {
                written.map_err(|failure| failure.during("a write that succeeded"))?;
            }
            side.pattern(2).check(&memory, size).map_err(|failure| failure.during("after the close"))?;
        }
        if !may_break {
            link.carries_on()?;
        }
    }
    Ok(())
}
