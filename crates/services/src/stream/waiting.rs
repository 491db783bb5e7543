//! How each direction of a stream waits: by blocking, or by arming its descriptor.

use std::io;
use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use ferrofab::{Completion, CompletionQueue};
use rustix::event::{PollFd, PollFlags, Timespec, poll};

use crate::meeting::time_left;

/// One direction's queue, and how its calls wait.
pub struct Waiting {
    pub queue: Arc<dyn CompletionQueue>,
    pub batch: Vec<Completion>,
}

#[derive(Clone, Copy)]
pub enum Patience {
    Until(Option<Duration>),
    /// Arm the descriptor, and say that the call would block.
    Never,
}

/// Sleeps until a descriptor is readable or the time is up.
pub fn sleep(descriptors: &[BorrowedFd<'_>], timeout: Option<Duration>) -> io::Result<()> {
    let mut watched: Vec<_> = descriptors.iter().map(|fd| PollFd::new(fd, PollFlags::IN)).collect();
    match poll(&mut watched, timeout.and_then(|timeout| Timespec::try_from(timeout).ok()).as_ref()) {
        Ok(_) | Err(rustix::io::Errno::INTR) => Ok(()),
        Err(errno) => Err(errno.into()),
    }
}

pub trait Direction: Sized {
    /// What its calls are doing, for the error of a timeout.
    const DOING: &str;

    fn waiting(&mut self) -> &mut Waiting;

    /// Takes the batch, and posts what there is room for.
    fn absorb(&mut self);

    /// Whether a post has been refused for now. Room comes with no completion, so only the descriptor tells.
    fn is_stalled(&self) -> bool {
        false
    }

    fn collect(&mut self) {
        let Waiting { queue, batch } = self.waiting();
        queue.read(batch, usize::MAX);
        self.absorb();
    }

    /// Progresses until `ready` holds.
    fn until(&mut self, patience: Patience, ready: impl Fn(&Self) -> bool) -> io::Result<()> {
        if !ready(self) {
            self.collect();
        }
        let mut start = None;
        while !ready(self) {
            let left = match patience {
                Patience::Until(limit @ Some(_)) => {
                    time_left(*start.get_or_insert_with(Instant::now), limit, Self::DOING)?
                }
                _ => None,
            };
            if matches!(patience, Patience::Until(_)) && !self.is_stalled() {
                let Waiting { queue, batch } = self.waiting();
                queue.wait(batch, usize::MAX, left)?;
                self.absorb();
                continue;
            }
            if self.waiting().queue.arm()? {
                // Arming progresses too, and may have made room.
                self.absorb();
                match patience {
                    _ if ready(self) => break,
                    Patience::Never => return Err(io::ErrorKind::WouldBlock.into()),
                    Patience::Until(_) => sleep(&[self.waiting().queue.descriptor()?], left)?,
                }
            }
            self.collect();
        }
        Ok(())
    }
}
