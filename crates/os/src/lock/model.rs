//! loom's checks that the lock admits one thread at a time, and proof that they fail without either fence.

use std::sync::Arc;

use loom::thread;

use super::system::{Fence, OMITTED};
use super::{BiasedLock, STREAK};

fn add(lock: &BiasedLock<u32>, turns: u32) {
    for _ in 0..turns {
        *lock.lock().get() += 1;
    }
}

/// One thread earns the bias. Then it takes `own` more turns, while a thread for each of `others` takes that many.
fn contend(own: u32, others: &'static [u32]) {
    let mut model = loom::model::Builder::new();
    // The longest model has too many schedules to try them all.
    model.preemption_bound = Some(4);
    model.check(move || {
        let lock = Arc::new(BiasedLock::new(0));
        add(&lock, STREAK);
        assert!(lock.lock_if_biased().is_some(), "the streak earned no bias");
        let spawn = |&turns| {
            let lock = Arc::clone(&lock);
            thread::spawn(move || add(&lock, turns))
        };
        let threads: Vec<_> = others.iter().map(spawn).collect();
        add(&lock, own);
        for thread in threads {
            thread.join().unwrap();
        }
        assert_eq!(*lock.lock().get(), STREAK + own + others.iter().sum::<u32>());
    });
}

#[test]
fn a_revoker_never_meets_the_owner_inside() {
    contend(1, &[1]);
}

#[test]
fn a_third_thread_waits_for_the_revocation_too() {
    contend(1, &[1, 1]);
}

#[test]
fn the_bias_moves_to_another_thread_and_back() {
    contend(STREAK + 1, &[STREAK + 1]);
}

#[test]
#[should_panic = "Causality violation"]
fn the_owners_fence_is_needed() {
    OMITTED.set(Some(Fence::Owner));
    contend(1, &[1]);
}

#[test]
#[should_panic = "Causality violation"]
fn the_revokers_fence_is_needed() {
    OMITTED.set(Some(Fence::Revoker));
    contend(1, &[1]);
}
