//! The operations that wait for a counter.

use std::collections::{BTreeMap, BTreeSet};

use ferrofab_core::Post;

use crate::completions::{Completions, Counter};
use crate::names::EndpointKey;
use crate::slab::Id;

/// The number of the counter, the threshold, and how many triggers came before.
pub(crate) type Place = (u32, u64, u64);

#[derive(Default)]
pub(crate) struct Triggers {
    waiting: BTreeMap<Place, (EndpointKey, Post)>,
    /// The number of the endpoint, the context, and the place with its serial number first.
    by_context: BTreeSet<(u32, u64, u64, Place)>,
    count: u64,
}

impl Triggers {
    pub(crate) fn is_empty(&self) -> bool {
        self.waiting.is_empty()
    }

    pub(crate) fn add(&mut self, counter: Id<Counter>, threshold: u64, endpoint: EndpointKey, post: Post) {
        self.count += 1;
        self.restore((counter.number(), threshold, self.count), endpoint, post);
    }

    pub(crate) fn restore(&mut self, place: Place, endpoint: EndpointKey, post: Post) {
        self.by_context.insert((endpoint.number(), post.context(), place.2, place));
        self.waiting.insert(place, (endpoint, post));
    }

    pub(crate) fn take(&mut self, place: Place) -> (EndpointKey, Post) {
        let (endpoint, post) = self.waiting.remove(&place).expect("a trigger that waits");
        self.by_context.remove(&(endpoint.number(), post.context(), place.2, place));
        (endpoint, post)
    }

    /// The first that is due, of the counters from number `from` on.
    pub(crate) fn next_due(&self, mut from: u32, completions: &mut Completions) -> Option<Place> {
        loop {
            let (&place @ (counter, threshold, _), _) = self.waiting.range((from, 0, 0)..).next()?;
            if completions.counter(Id::at(counter)).successes >= threshold {
                return Some(place);
            }
            from = counter + 1;
        }
    }

    /// An endpoint's oldest with this context, or with `None` any of its own.
    pub(crate) fn of_endpoint(&self, endpoint: EndpointKey, context: Option<u64>) -> Option<Place> {
        let first =
            self.by_context.range((endpoint.number(), context.unwrap_or(0), 0, (0, 0, 0))..).next()?;
        (first.0 == endpoint.number() && context.is_none_or(|context| context == first.1)).then_some(first.3)
    }

    pub(crate) fn of_counter(&self, counter: Id<Counter>) -> Option<Place> {
        let (place, _) = self.waiting.range((counter.number(), 0, 0)..).next()?;
        (place.0 == counter.number()).then_some(*place)
    }
}
