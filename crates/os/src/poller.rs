//! Many descriptors and a timer behind one descriptor.

use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::Duration;

use rustix::event::epoll::{self, EventData, EventFlags};
use rustix::time::{
    Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, Timespec, timerfd_create, timerfd_settime,
};

const ZERO: Timespec = Timespec { tv_sec: 0, tv_nsec: 0 };

pub(crate) fn new_timer() -> io::Result<OwnedFd> {
    Ok(timerfd_create(TimerfdClockId::Monotonic, TimerfdFlags::CLOEXEC | TimerfdFlags::NONBLOCK)?)
}

pub(crate) fn set_timer(timer: &OwnedFd, after: Option<Duration>) {
    // A zero value would turn the timer off.
    let after = after.and_then(|after| after.max(Duration::from_nanos(1)).try_into().ok());
    let value = Itimerspec { it_interval: ZERO, it_value: after.unwrap_or(ZERO) };
    // The descriptor and the value are valid, which leaves no way to fail.
    let _ = timerfd_settime(timer, TimerfdTimerFlags::empty(), &value);
}

/// What to watch a descriptor for. An error or a hang-up is always reported.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Interest {
    /// Something to read.
    Read,
    /// Something to read, or room to write.
    ReadWrite,
}

impl Interest {
    fn flags(self) -> EventFlags {
        match self {
            Self::Read => EventFlags::IN,
            Self::ReadWrite => EventFlags::IN | EventFlags::OUT,
        }
    }
}

/// A descriptor that wants attention.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Ready {
    /// What it was added with, or [`Poller::TIMER`].
    pub token: u64,
    /// A read would return data, the end or an error.
    pub readable: bool,
    /// A write would take data.
    pub writable: bool,
}

/// A level-triggered epoll set with one timer. Its own descriptor is readable while anything in it is ready.
#[derive(Debug)]
pub struct Poller {
    epoll: OwnedFd,
    timer: OwnedFd,
}

impl Poller {
    /// The timer's token.
    pub const TIMER: u64 = u64::MAX;

    /// The token of a descriptor that only wakes a sleeper, because its owner polls it by itself.
    #[doc(hidden)]
    pub const WAKER: u64 = u64::MAX - 1;

    /// An empty set, with the timer off.
    pub fn new() -> io::Result<Self> {
        let epoll = epoll::create(epoll::CreateFlags::CLOEXEC)?;
        let poller = Self { epoll, timer: new_timer()? };
        poller.add(&poller.timer, Self::TIMER, Interest::Read)?;
        Ok(poller)
    }

    /// Starts to watch `fd`.
    pub fn add(&self, fd: impl AsFd, token: u64, interest: Interest) -> io::Result<()> {
        Ok(epoll::add(&self.epoll, fd, EventData::new_u64(token), interest.flags())?)
    }

    /// Changes what `fd` is watched for.
    pub fn modify(&self, fd: impl AsFd, token: u64, interest: Interest) -> io::Result<()> {
        Ok(epoll::modify(&self.epoll, fd, EventData::new_u64(token), interest.flags())?)
    }

    /// Stops watching `fd`, if it is watched. Closing is not enough: a forked child may hold a copy.
    pub fn remove(&self, fd: impl AsFd) {
        let _ = epoll::delete(&self.epoll, fd);
    }

    /// Makes the timer ready from `after` until the next call, or turns it off.
    pub fn set_timer(&self, after: Option<Duration>) {
        set_timer(&self.timer, after);
    }

    /// Whether anything is ready now.
    pub fn is_ready(&self) -> bool {
        epoll::wait(&self.epoll, &mut [MaybeUninit::uninit(); 1], Some(&ZERO))
            .is_ok_and(|(ready, _)| !ready.is_empty())
    }

    /// Replaces the contents of `ready` with up to 64 descriptors that are ready now. It never blocks.
    pub fn poll(&self, ready: &mut Vec<Ready>) {
        self.collect(ready, Some(&ZERO));
    }

    /// As [`poll`](Self::poll), but sleeps until there is one.
    pub(crate) fn wait(&self, ready: &mut Vec<Ready>) {
        self.collect(ready, None);
    }

    fn collect(&self, ready: &mut Vec<Ready>, timeout: Option<&Timespec>) {
        ready.clear();
        let mut events = [MaybeUninit::uninit(); 64];
        // With valid arguments, the only failure is an interruption, which found nothing.
        if let Ok((events, _)) = epoll::wait(&self.epoll, &mut events, timeout) {
            ready.extend(events.iter().map(|&epoll::Event { flags, data, .. }| Ready {
                token: data.u64(),
                readable: flags.intersects(EventFlags::IN | EventFlags::HUP | EventFlags::ERR),
                writable: flags.contains(EventFlags::OUT),
            }));
        }
    }
}

impl AsFd for Poller {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.epoll.as_fd()
    }
}
