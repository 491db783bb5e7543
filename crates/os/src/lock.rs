//! A lock that costs its usual owner no atomic instruction.
//!
//! A locked instruction waits for the store buffer to drain, and after a write to a ring that means waiting
//! for a cache line from the peer's core. So a thread that takes the lock many times in a row is given a
//! *bias*, and then enters with plain loads and stores. Another thread revokes the bias with `membarrier`,
//! which runs on every core the fence that the owner left out.

use std::cell::UnsafeCell;
use std::ops::{Deref, DerefMut};
use std::ptr;
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicUsize, Ordering, compiler_fence};
use std::sync::{Mutex, MutexGuard, OnceLock, PoisonError};

use rustix::thread::{MembarrierCommand, membarrier};

/// Acquisitions in a row that earn the bias. Revoking it costs about as much as this many.
const STREAK: u32 = 1024;
/// Threads that can ever hold one lock's bias.
const SEATS: usize = 8;

/// One thread's flag. It is never handed on, since a thread may write it just after losing the bias.
#[derive(Default)]
struct Seat {
    thread: AtomicUsize,
    inside: AtomicBool,
}

/// The last thread to take the mutex, and how many times in a row it has.
#[derive(Default)]
struct Streak {
    thread: usize,
    length: u32,
}

/// A mutex that is nearly free while one thread uses it. It is not re-entrant and is never poisoned.
pub struct BiasedLock<T> {
    /// Null, or one of `seats`. It changes only under `mutex`.
    bias: AtomicPtr<Seat>,
    seats: Box<[Seat; SEATS]>,
    mutex: Mutex<Streak>,
    value: UnsafeCell<T>,
}

// SAFETY: a guard is the only way to the value, and at most one exists at a time.
unsafe impl<T: Send> Sync for BiasedLock<T> {}

/// A number that no other live thread has.
#[inline]
fn this_thread() -> usize {
    thread_local!(static ANCHOR: u8 = const { 0 });
    ANCHOR.with(|anchor| ptr::from_ref(anchor).addr())
}

fn can_revoke() -> bool {
    static REGISTERED: OnceLock<bool> = OnceLock::new();
    !cfg!(miri) && *REGISTERED.get_or_init(|| membarrier(MembarrierCommand::RegisterPrivateExpedited).is_ok())
}

impl<T> BiasedLock<T> {
    /// An open lock with no bias.
    pub fn new(value: T) -> Self {
        // Registering can take milliseconds, which belong in set-up and not in the thousandth transfer.
        can_revoke();
        Self {
            bias: AtomicPtr::default(),
            seats: Box::default(),
            mutex: Mutex::default(),
            value: value.into(),
        }
    }

    /// Waits for the lock.
    #[inline]
    pub fn lock(&self) -> Guard<'_, T> {
        let bias = self.bias.load(Ordering::Relaxed);
        // SAFETY: the pointer is null or into `seats`.
        if let Some(seat) = unsafe { bias.as_ref() }
            && seat.thread.load(Ordering::Relaxed) == this_thread()
            && !seat.inside.load(Ordering::Relaxed)
        {
            seat.inside.store(true, Ordering::Relaxed);
            // With the barrier in `revoke`: either it sees `inside`, or this sees the bias gone.
            compiler_fence(Ordering::SeqCst);
            if self.bias.load(Ordering::Acquire) == bias {
                return Guard { lock: self, held: Held::Bias(seat) };
            }
            seat.inside.store(false, Ordering::Release);
        }
        Guard { lock: self, held: Held::Mutex(self.lock_mutex()) }
    }

    #[inline(never)]
    fn lock_mutex(&self) -> MutexGuard<'_, Streak> {
        let mut streak = self.mutex.lock().unwrap_or_else(PoisonError::into_inner);
        self.revoke();
        let thread = this_thread();
        let length = if streak.thread == thread { streak.length.saturating_add(1) } else { 1 };
        *streak = Streak { thread, length };
        streak
    }

    fn revoke(&self) {
        // SAFETY: the pointer is null or into `seats`.
        let Some(seat) = (unsafe { self.bias.load(Ordering::Relaxed).as_ref() }) else { return };
        self.bias.store(ptr::null_mut(), Ordering::SeqCst);
        // Registration succeeded, so only a passing lack of kernel memory can fail this.
        while membarrier(MembarrierCommand::PrivateExpedited).is_err() {
            std::thread::yield_now();
        }
        // Pairs with the release in the owner's `Guard::drop`.
        while seat.inside.load(Ordering::Acquire) {
            std::thread::yield_now();
        }
    }

    /// Ends a turn under the mutex. The bias is given only here, so it never coexists with a guard.
    #[inline(never)]
    fn unlock_mutex(&self, streak: MutexGuard<'_, Streak>) {
        if streak.length == STREAK && can_revoke() {
            let free_or_mine =
                |seat: &&Seat| [0, streak.thread].contains(&seat.thread.load(Ordering::Relaxed));
            if let Some(seat) = self.seats.iter().find(free_or_mine) {
                seat.thread.store(streak.thread, Ordering::Relaxed);
                self.bias.store(ptr::from_ref(seat).cast_mut(), Ordering::Release);
            }
        }
    }
}

enum Held<'a> {
    Bias(&'a Seat),
    Mutex(MutexGuard<'a, Streak>),
    Released,
}

/// Access to the value of a [`BiasedLock`].
pub struct Guard<'a, T> {
    lock: &'a BiasedLock<T>,
    held: Held<'a>,
}

// SAFETY: a shared guard gives only `&T`. Without this, the guard would be `Sync` for any `T: Send`.
unsafe impl<T: Sync> Sync for Guard<'_, T> {}

impl<T> Deref for Guard<'_, T> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        // SAFETY: this is the only guard.
        unsafe { &*self.lock.value.get() }
    }
}

impl<T> DerefMut for Guard<'_, T> {
    #[inline]
    fn deref_mut(&mut self) -> &mut T {
        // SAFETY: this is the only guard.
        unsafe { &mut *self.lock.value.get() }
    }
}

impl<T> Drop for Guard<'_, T> {
    #[inline]
    fn drop(&mut self) {
        match std::mem::replace(&mut self.held, Held::Released) {
            Held::Bias(seat) => seat.inside.store(false, Ordering::Release),
            Held::Mutex(streak) => self.lock.unlock_mutex(streak),
            Held::Released => {}
        }
    }
}

#[cfg(test)]
mod tests {
    use std::hint::black_box;
    use std::thread;

    use super::*;

    #[test]
    fn a_streak_earns_the_bias_and_another_thread_takes_it_away() {
        let lock = BiasedLock::new(());
        (0..STREAK).for_each(|_| drop(lock.lock()));
        assert_eq!(matches!(lock.lock().held, Held::Bias(_)), can_revoke());
        thread::scope(|scope| drop(scope.spawn(|| drop(lock.lock()))));
        assert!(matches!(lock.lock().held, Held::Mutex(_)));
    }

    #[test]
    fn no_update_is_lost_while_the_bias_moves() {
        const TURNS: u64 = 200;
        const BURST: u64 = 3 * STREAK as u64;
        let lock = BiasedLock::new(0_u64);
        thread::scope(|scope| {
            for _ in 0..3 {
                scope.spawn(|| {
                    for _ in 0..TURNS {
                        for _ in 0..BURST {
                            let mut count = lock.lock();
                            *count = black_box(*count) + 1;
                        }
                        thread::sleep(std::time::Duration::from_micros(50));
                    }
                });
            }
        });
        assert_eq!(*lock.lock(), 3 * TURNS * BURST);
    }
}
