//! A completion queue whose reads wait, and end.

use std::sync::Arc;

use ferrofab_core::{Completion, CompletionQueue, ErrorKind};

use super::wait::SILENCE;
use super::{Failure, Outcome, Side};

/// A completion queue whose reads wait under the case's deadline. It holds nothing back, so a case may
/// read [`raw`](Self::raw) too.
#[derive(Clone)]
pub struct Queue<'a> {
    side: &'a Side,
    /// The provider's queue.
    pub raw: Arc<dyn CompletionQueue>,
}

impl Side {
    /// Opens a completion queue in this side's domain.
    #[track_caller]
    pub fn queue(&self) -> Outcome<Queue<'_>> {
        Ok(self.watch(&self.domain.completion_queue()?))
    }

    /// Wraps a queue that the case opened itself.
    pub fn watch(&self, queue: &Arc<dyn CompletionQueue>) -> Queue<'_> {
        Queue { side: self, raw: Arc::clone(queue) }
    }
}

impl Queue<'_> {
    /// The next completion, whatever its status.
    #[track_caller]
    pub fn next(&self) -> Outcome<Completion> {
        if self.side.only_polls() {
            return self.side.until("a completion", || {
                let mut one = Vec::new();
                self.raw.read(&mut one, 1);
                Ok(one.pop())
            });
        }
        self.side.wait_for("a completion", |slice| Ok(self.raw.next(Some(slice))?))
    }

    /// The next completion, which must be a success.
    #[track_caller]
    pub fn success(&self) -> Outcome<Completion> {
        let done = self.next()?;
        match done.status {
            Ok(()) => Ok(done),
            Err(fault) => {
                Err(Failure::from(fault).during(format_args!("{:?} {}", done.operation, done.context)))
            }
        }
    }

    /// The next `count` completions in the order that they come, which must all be successes.
    #[track_caller]
    pub fn successes(&self, count: usize) -> Outcome<Vec<Completion>> {
        let mut done = Vec::with_capacity(count);
        while done.len() < count {
            let next = self.success();
            done.push(
                next.map_err(|failure| failure.during(format_args!("after {} of {count}", done.len())))?,
            );
        }
        Ok(done)
    }

    /// The next `N` successes, sorted by context: `let [received, sent] = queue.successes_by_context()?`.
    #[track_caller]
    pub fn successes_by_context<const N: usize>(&self) -> Outcome<[Completion; N]> {
        let mut done = self.successes(N)?;
        done.sort_by_key(|each| each.context);
        Ok(done.try_into().expect("there are N of them"))
    }

    /// The next completion, which must have failed in this way.
    #[track_caller]
    pub fn failure(&self, kind: ErrorKind) -> Outcome<Completion> {
        let done = self.next()?;
        ensure!(done.status.is_err_and(|fault| fault.kind() == kind), "expected {kind:?}, and got {done:?}");
        Ok(done)
    }

    /// Fails if anything completes within a short while. It does not wait for the other side.
    #[track_caller]
    pub fn expect_silence(&self) -> Outcome {
        let done = self.raw.next(Some(SILENCE))?;
        ensure!(done.is_none(), "a completion too many: {done:?}");
        Ok(())
    }
}
