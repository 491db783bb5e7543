//! Holds the matcher to a model that keeps one list and scans it.

use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::{Pattern, Posted, Source, Unexpected};

#[derive(Clone, Copy, Debug)]
enum Step {
    Receive(Pattern),
    Message(u64, Source),
    /// Takes out the entry at this place in the model, as a cancel or a purge does.
    Remove(usize),
}

fn step() -> impl Strategy<Value = Step> {
    let tag = || prop_oneof![0..4_u64, Just(u64::MAX)];
    let ignore = prop_oneof![4 => Just(0), 1 => 1..4_u64, 1 => Just(u64::MAX)];
    prop_oneof![
        5 => (tag(), ignore, 0..4_u32).prop_map(|(tag, ignore, source)| Step::Receive(Pattern { tag, ignore, source })),
        5 => (tag(), 1..4_u32).prop_map(|(tag, source)| Step::Message(tag, source)),
        1 => any::<usize>().prop_map(Step::Remove),
    ]
}

fn meets(one: Step, other: Step) -> bool {
    match (one, other) {
        (Step::Receive(wanted), Step::Message(tag, source))
        | (Step::Message(tag, source), Step::Receive(wanted)) => {
            wanted.tag | wanted.ignore == tag | wanted.ignore && [0, source].contains(&wanted.source)
        }
        _ => false,
    }
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn every_match_is_the_one_that_a_single_list_gives(steps in prop::collection::vec(step(), 0..300)) {
        let (mut posted, mut unexpected) = (Posted::default(), Unexpected::default());
        let mut model: Vec<(usize, Step)> = Vec::new();
        for (number, step) in steps.into_iter().enumerate() {
            let found = match step {
                Step::Receive(pattern) => unexpected.find(&pattern).map(|id| unexpected.remove(id)),
                Step::Message(tag, source) => posted.remove_match(tag, source, |_| true).map(|(found, _)| *found),
                Step::Remove(_) if model.is_empty() => continue,
                Step::Remove(place) => {
                    let (victim, _) = model.remove(place % model.len());
                    let receives = posted.select(|each, _| *each == victim);
                    let messages = unexpected.select(|each| *each == victim);
                    prop_assert_eq!(receives.len() + messages.len(), 1);
                    receives.into_iter().for_each(|id| _ = posted.remove(id));
                    messages.into_iter().for_each(|id| _ = unexpected.remove(id));
                    continue;
                }
            };
            let expected = model.iter().position(|(_, other)| meets(step, *other)).map(|at| model.remove(at).0);
            prop_assert_eq!(found, expected);
            match step {
                _ if found.is_some() => continue,
                Step::Receive(pattern) => match posted.push_again(pattern) {
                    Some(receive) => *receive = number,
                    None => *posted.push(pattern) = number,
                },
                Step::Message(tag, source) => unexpected.push(tag, source, number),
                Step::Remove(_) => unreachable!(),
            }
            model.push((number, step));
        }
    }
}
