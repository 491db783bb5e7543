//! A lock that costs its usual owner no atomic instruction.
//!
//! A locked instruction waits for the store buffer to drain, and after a write to a ring that means waiting
//! for a cache line from the peer's core. So a thread that takes the lock many times in a row is given a
//! *bias*, and then enters with plain loads and stores. Another thread revokes the bias with `membarrier`,
//! which runs on every core the fence that the owner left out.

#[cfg(all(test, loom))]
mod model;
#[cfg_attr(all(test, loom), path = "modelled.rs")]
mod system;

use std::ptr;
use std::sync::PoisonError;
use std::sync::atomic::Ordering;

use system::{
    AtomicBool, AtomicPtr, AtomicUsize, Mutex, MutexGuard, UnsafeCell, can_revoke, compiler_fence,
    fence_every_thread, this_thread, yield_now,
};

/// Acquisitions in a row that earn the bias. Revoking it costs about as much as this many.
const STREAK: u32 = if cfg!(all(test, loom)) { 2 } else { 1024 };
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
        match self.lock_if_biased() {
            Some(guard) => Guard(Held::Bias(guard)),
            None => Guard(Held::Mutex(Locked { lock: self, streak: self.lock_mutex() })),
        }
    }

    /// Takes the lock if this thread has the bias.
    #[inline(always)]
    pub fn lock_if_biased(&self) -> Option<BiasGuard<'_, T>> {
        let bias = self.bias.load(Ordering::Relaxed);
        // SAFETY: the pointer is null or into `seats`.
        let seat = unsafe { bias.as_ref() }?;
        if seat.thread.load(Ordering::Relaxed) != this_thread() || seat.inside.load(Ordering::Relaxed) {
            return None;
        }
        seat.inside.store(true, Ordering::Relaxed);
        let guard = BiasGuard { value: &self.value, seat };
        // With the barrier in `revoke`: either it sees `inside`, or this sees the bias gone.
        compiler_fence(Ordering::SeqCst);
        (self.bias.load(Ordering::Acquire) == bias).then_some(guard)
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
        fence_every_thread();
        // Pairs with the release in the owner's `BiasGuard::drop`.
        while seat.inside.load(Ordering::Acquire) {
            yield_now();
        }
    }
}

/// Access to the value of a [`BiasedLock`] by the thread that has the bias.
pub struct BiasGuard<'a, T> {
    value: &'a UnsafeCell<T>,
    seat: &'a Seat,
}

impl<T> Drop for BiasGuard<'_, T> {
    #[inline(always)]
    fn drop(&mut self) {
        self.seat.inside.store(false, Ordering::Release);
    }
}

struct Locked<'a, T> {
    lock: &'a BiasedLock<T>,
    streak: MutexGuard<'a, Streak>,
}

/// The bias is given only here, at the end of a turn, so it never coexists with the mutex's guard.
impl<T> Drop for Locked<'_, T> {
    #[inline(never)]
    fn drop(&mut self) {
        let Streak { thread, length } = *self.streak;
        let free_or_mine = |seat: &&Seat| [0, thread].contains(&seat.thread.load(Ordering::Relaxed));
        if length == STREAK
            && can_revoke()
            && let Some(seat) = self.lock.seats.iter().find(free_or_mine)
        {
            seat.thread.store(thread, Ordering::Relaxed);
            self.lock.bias.store(ptr::from_ref(seat).cast_mut(), Ordering::Release);
        }
    }
}

enum Held<'a, T> {
    Bias(BiasGuard<'a, T>),
    Mutex(Locked<'a, T>),
}

/// Access to the value of a [`BiasedLock`].
pub struct Guard<'a, T>(Held<'a, T>);

impl<T> BiasGuard<'_, T> {
    /// The value.
    #[inline(always)]
    pub fn get(&mut self) -> &mut T {
        // SAFETY: this is the only guard.
        unsafe { &mut *self.value.get() }
    }
}

impl<T> Guard<'_, T> {
    /// The value.
    #[inline(always)]
    pub fn get(&mut self) -> &mut T {
        match &mut self.0 {
            Held::Bias(guard) => guard.get(),
            // SAFETY: this is the only guard.
            Held::Mutex(locked) => unsafe { &mut *locked.lock.value.get() },
        }
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use std::hint::black_box;
    use std::thread;

    use super::*;

    #[test]
    fn a_streak_earns_the_bias_and_another_thread_takes_it_away() {
        let lock = BiasedLock::new(());
        (0..STREAK).for_each(|_| drop(lock.lock()));
        assert_eq!(lock.lock_if_biased().is_some(), can_revoke());
        thread::scope(|scope| drop(scope.spawn(|| drop(lock.lock()))));
        assert!(lock.lock_if_biased().is_none());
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
                            let mut guard = lock.lock();
                            let count = guard.get();
                            *count = black_box(*count) + 1;
                        }
                        thread::sleep(std::time::Duration::from_micros(50));
                    }
                });
            }
        });
        assert_eq!(*lock.lock().get(), 3 * TURNS * BURST);
    }
}
