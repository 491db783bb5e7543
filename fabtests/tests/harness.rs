//! However one side of a case goes wrong, both end, and the verdict gives the real cause.

use std::thread;
use std::time::Duration;

use fabtest::{Case, Failure, Options, Outcome, Side, Target, Verdict};
use ferrofab::{Capabilities, EndpointType, Hints};

/// Longer than any test may take, so a case that ends did not end by it.
const NEVER: Duration = Duration::from_secs(3600);

fn verdict(case: Case, timeout: Duration) -> Verdict {
    let tcp = ferrofab::providers().into_iter().find(|provider| provider.name() == "tcp").unwrap();
    let mut options = Options::default();
    options.timeout = timeout;
    Target::local(tcp, Hints::new()).run(&case, EndpointType::Rdm, &options)
}

#[track_caller]
fn fails(body: fn(&Side) -> Outcome, timeout: Duration, start: &str) {
    let verdict = verdict(Case::new(body), timeout);
    assert!(matches!(&verdict, Verdict::Failed(why) if why.starts_with(start)), "{verdict:?}");
}

/// The client waits for a message that the server, which does `instead`, never sends.
fn stood_up(side: &Side, instead: fn() -> Outcome) -> Outcome {
    let link = side.link()?;
    if side.is_server() { instead() } else { link.queue.next().map(drop) }
}

#[test]
fn a_failure_ends_the_other_sides_wait() {
    fails(|side| stood_up(side, || Err(Failure::new("no luck"))), NEVER, "server: no luck (");
}

#[test]
fn a_panic_is_a_failure() {
    fails(|side| stood_up(side, || panic!("oh {}", 1 + 1)), NEVER, "server: panicked: oh 2");
}

#[test]
fn a_wait_that_runs_out_says_what_it_was_for() {
    let expected = "client: timed out after 1s waiting for a completion (";
    fails(|side| stood_up(side, || Ok(())), Duration::from_secs(1), expected);
}

#[test]
fn a_side_that_never_returns_is_given_up() {
    let stuck = |side: &Side| {
        while side.is_server() {
            thread::park();
        }
        Ok(())
    };
    let verdict = verdict(Case::new(stuck), Duration::from_millis(500));
    assert!(
        matches!(&verdict, Verdict::Failed(why) if why.starts_with("server: stuck in one call")),
        "{verdict:?}"
    );
}

#[test]
fn a_side_waits_for_as_long_as_the_other_gets_somewhere() {
    let slow = |side: &Side| {
        for _ in (0..80).filter(|_| side.is_server()) {
            side.linger(Duration::from_millis(50))?;
            side.advance();
        }
        Ok(())
    };
    assert_eq!(verdict(Case::new(slow), Duration::from_secs(1)), Verdict::Passed);
}

#[test]
fn a_barrier_on_one_side_only_is_named() {
    let verdict = verdict(Case::new(|side| if side.is_client() { side.barrier() } else { Ok(()) }), NEVER);
    assert!(
        matches!(&verdict, Verdict::Failed(why) if why.contains("the sides are out of step")),
        "{verdict:?}"
    );
}

#[test]
fn a_side_that_has_finished_still_serves_the_other() {
    let pull = |side: &Side| {
        let link = side.link()?;
        if side.is_server() {
            return link.send(side.pattern(0).bytes(1 << 20), &link.to());
        }
        link.recv(Vec::with_capacity(1 << 20), &link.any())?;
        side.pattern(0).check(link.queue.success()?.bytes(), 1 << 20)
    };
    assert_eq!(verdict(Case::new(pull), Options::default().timeout), Verdict::Passed);
}

#[test]
fn only_a_capability_that_is_not_claimed_skips() {
    let skipped =
        verdict(Case::new(|_| panic!("it ran")).needs(Capabilities::ONE_SIDED | Capabilities::MSG), NEVER);
    assert_eq!(skipped, Verdict::Unsupported("tcp does not claim ONE_SIDED".into()));
    let refuses = |_: &Side| Err(ferrofab::Error::new(ferrofab::ErrorKind::Unsupported, "claimed").into());
    fails(refuses, NEVER, "");
    let unusable = verdict(Case::new(|_| Ok(())).set("eager_limit", "lots"), NEVER);
    assert!(matches!(&unusable, Verdict::Failed(why) if why.contains("eager_limit")), "{unusable:?}");
}
