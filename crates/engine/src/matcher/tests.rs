//! Holds the matcher to a model that keeps one list and scans it.

use ferrofab_core::Completion;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;
use crate::slab::Slab;
use crate::testing::{address, bindings, config};
use crate::wire::{Header, Kind, flag};

/// Two endpoints of a shared context each hear from two addresses. A sender is an index into all four.
const SENDERS: usize = 4;

#[derive(Clone, Copy, Debug)]
enum Step {
    Receive {
        tag: u64,
        ignore: u64,
        from: Option<usize>,
        any_endpoint: bool,
    },
    Message {
        tag: u64,
        from: usize,
    },
    /// Cancels the oldest receive whose number leaves this remainder.
    Cancel(u64),
    Lose(usize),
}

fn step() -> impl Strategy<Value = Step> {
    let tag = || prop_oneof![8 => 0..64_u64, 1 => Just(u64::MAX)];
    let ignore = prop_oneof![8 => Just(0), 2 => 1..4_u64, 1 => any::<u64>().prop_map(|bits| bits << 6)];
    prop_oneof![
        40 => (tag(), ignore, prop::option::of(0..SENDERS), any::<bool>())
            .prop_map(|(tag, ignore, from, any_endpoint)| Step::Receive { tag, ignore, from, any_endpoint }),
        40 => (tag(), 0..SENDERS).prop_map(|(tag, from)| Step::Message { tag, from }),
        8 => (0..16_u64).prop_map(Step::Cancel),
        1 => (0..SENDERS).prop_map(Step::Lose),
    ]
}

fn meets(one: Step, other: Step) -> bool {
    match (one, other) {
        (Step::Receive { tag, ignore, from, any_endpoint }, Step::Message { tag: sent, from: sender })
        | (Step::Message { tag: sent, from: sender }, Step::Receive { tag, ignore, from, any_endpoint }) => {
            let named = |from| from == sender || (any_endpoint && from % 2 == sender % 2);
            tag | ignore == sent | ignore && from.is_none_or(named)
        }
        _ => false,
    }
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn every_match_and_cancel_is_the_one_that_a_single_list_gives(steps in prop::collection::vec(step(), 0..400)) {
        let (mut completions, mut remotes) = (Completions::default(), Remotes::default());
        let outlet = Outlet { endpoint: EndpointId::NONE, queue: completions.open_queue(), counter: None };
        let mut matcher = Matcher::new(outlet, &config());
        let bindings = bindings(Id::new(1).unwrap(), Id::new(1).unwrap(), outlet);
        let senders = Vec::from_iter((0..SENDERS as u32).map(|at| {
            remotes.add(Id::new(at / 2 + 1).unwrap(), bindings, true, &address(at as u16 % 2 + 1))
        }));
        let mut channels = Slab::default();
        let channel = channels.insert(());
        let channel = channels.downgrade(channel);
        // A receive's number is its capacity, and a message's is its data.
        let mut model: Vec<(usize, Step)> = Vec::new();
        for (number, step) in steps.into_iter().enumerate() {
            let mut found = Vec::new();
            match step {
                Step::Receive { tag, ignore, from, any_endpoint } => {
                    let mut options = RecvOptions::new().tag(tag).ignore(ignore).context(number as u64 % 16);
                    options.any_endpoint = any_endpoint;
                    let pattern = Pattern::new(&options, from.map(|from| remotes.get(senders[from]).source));
                    let mut left = matcher.open(Receive::new(&mut vec![0; number].into(), &options), &options);
                    let taken = matcher.post(pattern, &mut left, None, &mut completions);
                    found.extend(taken.map(|(_, message)| message.arrival.data.unwrap() as usize));
                }
                Step::Message { tag, from } => {
                    let header = Header::new(Kind::Eager, flag::TAGGED | flag::DATA, 0, tag, number as u64);
                    let arrival = Arrival::new(Origin { remote: senders[from], channel }, &header, 0);
                    let remote = remotes.get(senders[from]);
                    match matcher.take_receive(&arrival, remote.source, &mut completions) {
                        Some(receive) => found.push(receive.memory.capacity()),
                        None => matcher.keep(Message { arrival, payload: Payload::Offered(None) }, remote),
                    }
                }
                Step::Cancel(context) => _ = matcher.cancel(context, &mut remotes, &mut completions),
                Step::Lose(sender) => matcher.fail(Some(senders[sender]), CANCELLED, &mut remotes, &mut completions),
            }
            let mut failed: Vec<Completion> = Vec::new();
            completions.queue(outlet.queue).take(&mut failed, usize::MAX);
            found.extend(failed.iter().map(|each| each.memory.capacity()));
            let hit = |(number, other): &(usize, Step)| match (step, *other) {
                (Step::Cancel(context), Step::Receive { .. }) => *number as u64 % 16 == context,
                (Step::Lose(sender), Step::Receive { from, .. }) => from == Some(sender),
                _ => meets(step, *other),
            };
            let most = if let Step::Lose(_) = step { usize::MAX } else { 1 };
            let expected = Vec::from_iter(model.iter().filter(|each| hit(each)).take(most).map(|(number, _)| *number));
            prop_assert_eq!(&found, &expected);
            model.retain(|(number, _)| !expected.contains(number));
            if expected.is_empty() && matches!(step, Step::Receive { .. } | Step::Message { .. }) {
                model.push((number, step));
            }
        }
    }
}
