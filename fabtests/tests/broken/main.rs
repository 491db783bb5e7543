//! The suite can fail: each defect is caught, for the right reason, by cases that pass without it.

mod wrapper;

use std::sync::Arc;
use std::time::Duration;

use fabtest::{Options, Target, Verdict};
use ferrofab_services::job;
use wrapper::{Defect, Wrapped};

/// How long to wait for what a defect has kept from happening.
const PATIENCE: Duration = Duration::from_secs(1);

fn tcp_with(defect: Defect) -> Target {
    let tcp = ferrofab::providers().into_iter().find(|provider| provider.name() == "tcp").unwrap();
    Target::from(Wrapped::new(tcp, defect))
}

/// Each catcher is a case, and words of the failure that it must report.
fn assert_caught(defect: Defect, catchers: &[(&str, &str)]) {
    for (name, symptom) in catchers {
        let case = fabtest::case(name).unwrap();
        for &endpoint_type in case.endpoint_types() {
            let mut options = Options::default();
            let faithful = tcp_with(Defect::None).run(&case, endpoint_type, &options);
            assert_eq!(faithful, Verdict::Passed, "{name} on {endpoint_type} with no defect");

            // On a loaded machine, a short timeout may run out before the case gets to the defect.
            let mut verdicts = Vec::new();
            let caught = [PATIENCE, 4 * PATIENCE, 16 * PATIENCE].into_iter().any(|timeout| {
                options.timeout = timeout;
                let verdict = tcp_with(defect).run(&case, endpoint_type, &options);
                assert_ne!(verdict, Verdict::Passed, "{name} on {endpoint_type} misses {defect:?}");
                verdicts.push(verdict);
                matches!(verdicts.last(), Some(Verdict::Failed(why)) if why.contains(symptom))
            });
            assert!(
                caught,
                "{name} on {endpoint_type} does not blame {defect:?} on {symptom:?}: {verdicts:#?}"
            );
        }
    }
}

#[test]
fn a_dropped_message_is_caught() {
    assert_caught(
        Defect::Drops,
        &[("rdm", "waiting for a completion"), ("cq_no_overflow", "after 2999 of 3000")],
    );
}

#[test]
fn a_duplicated_message_is_caught() {
    assert_caught(Defect::Duplicates, &[("msg", "received.len"), ("cq_no_overflow", "of 8 is")]);
}

#[test]
fn reordered_messages_are_caught() {
    assert_caught(Defect::Reorders, &[("flood", "truncated"), ("cq_no_overflow", "of 8 is")]);
}

#[test]
fn a_receive_that_ignores_its_source_is_caught() {
    assert_caught(
        Defect::IgnoresSources,
        &[
            ("masked_posted", "tag and source"),
            ("masked_unexpected", "tag and source"),
            ("directed_on_shared_context", "byte 0 of"),
        ],
    );
}

#[test]
fn a_cancel_that_takes_too_much_is_caught() {
    assert_caught(Defect::CancelsAll, &[("cancel_many", "could not be cancelled")]);
}

#[test]
fn one_wrong_bit_is_caught() {
    assert_caught(Defect::Corrupts, &[("msg", "byte 4096 of"), ("rdm", "byte 4096 of")]);
}

#[test]
fn an_early_completion_is_caught() {
    assert_caught(
        Defect::CompletesEarly,
        &[("level_delivered", "a completion too many"), ("level_matched", "a completion too many")],
    );
}

#[test]
fn a_timeout_that_is_rounded_down_is_caught() {
    assert_caught(Defect::RoundsTimeouts, &[("cq_timeout", "ended after"), ("eq_timeout", "ended after")]);
}

#[test]
fn a_lost_signal_is_caught() {
    assert_caught(
        Defect::IgnoresSignals,
        &[("cq_signal", "signal to wake"), ("eq_signal", "signal to wake")],
    );
}

#[test]
fn a_waiter_that_spins_is_caught() {
    assert_caught(Defect::Spins, &[("eq_idle", "a waiter to idle")]);
}

#[test]
fn a_descriptor_that_stays_silent_is_caught() {
    assert_caught(Defect::NeverArms, &[("eq_epoll", "descriptor"), ("cq_epoll_edge", "descriptor")]);
}

#[test]
fn a_peer_that_outlives_its_removal_is_caught() {
    assert_caught(Defect::KeepsPeers, &[("av", "should fail as UnknownPeer")]);
}

#[test]
fn a_job_lends_nothing_to_a_fabric_that_only_wraps_a_trusted_one() {
    let tcp = ferrofab::providers().into_iter().find(|provider| provider.name() == "tcp").unwrap();
    let options = job::Options::from(ferrofab::Hints::new().source("127.0.0.1"));
    let options = options.provider(Arc::new(Wrapped::new(tcp, Defect::CompletesEarly)));
    let job = job::Job::join_by(&options, 0, 1, |bytes| Ok(vec![bytes.to_vec()])).unwrap();
    for error in [job.world().send(&[0], 0, 0).unwrap_err(), job.world().barrier().unwrap_err()] {
        assert!(error.message().contains("no `TrustedFabric`"), "{error}");
    }
    job.finish().unwrap();
}
