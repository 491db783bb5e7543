//! The cases that libfabric itself fails, under the provider `ofi`.

use super::Verdict;

/// The start of the provider's name, the cases, a part of the failure's text that tells it from any other, and the reason.
const KNOWN: &[(&str, &[&str], &str, &str)] = &[
    (
        "ofi:tcp",
        &["truncation", "chunked_truncation"],
        "(done.context, done.len, done.lost)` is (0, 0, 0)",
        "libfabric's tcp does not report the lengths of a truncated message",
    ),
    (
        "ofi:tcp",
        &["rdm_tagged_peek"],
        "`found` is Some((64, 16, None,",
        "libfabric's rxm leaves the remote data out of a peek",
    ),
    (
        "ofi:",
        &["level_delivered"],
        "while the peer sleeps: a completion too many",
        "libfabric ignores FI_TRANSMIT_COMPLETE on a short send",
    ),
    (
        "ofi:tcp",
        &["rma_write_data"],
        "), 0), not (RemoteWrite, Some(",
        "libfabric's rxm does not report the length of a peer's write",
    ),
    (
        "ofi:verbs",
        &["getinfo_source"],
        "opening an endpoint: No data available",
        "libfabric's verbs does not say that an address is taken",
    ),
    (
        "ofi:",
        &["rdm_atomic"],
        "F32: the target after CompareSwap with",
        "libfabric's compare-swap compares floats by their bits, so that 0 differs from -0",
    ),
    (
        "ofi:tcp",
        &[
            "cq_data",
            "scatter_gather",
            "chunked_scatter_gather",
            "tagged_ignore",
            "unexpected_msg",
            "masked_unexpected",
            "level_delivered",
        ],
        "waiting for a message to peek at",
        "libfabric 2's tcp reads nothing behind an unexpected message that is untagged, or the 65th",
    ),
    (
        "ofi:tcp",
        &["recv_source"],
        "server: timed out",
        "libfabric 2's tcp can leave a message unread when two endpoints of a domain have unexpected ones",
    ),
    (
        "ofi:tcp",
        &["unknown_peer"],
        "waiting for a completion (faults/misuse.rs",
        "libfabric 2's rxm crashes if it cancels a directed, untagged receive, so it is not asked to",
    ),
    (
        "ofi:tcp",
        &["rdm_directed_recv"],
        "Receives first: message 0: byte 0",
        "libfabric 2's tcp ignores the source of an untagged receive",
    ),
];

impl Verdict {
    /// A known failure, if this is one.
    pub(crate) fn explained(self, provider: &str, case: &str) -> Self {
        let Self::Failed(why) = &self else { return self };
        let known = KNOWN.iter().find(|(on, cases, symptom, _)| {
            provider.starts_with(on) && cases.contains(&case) && why.contains(symptom)
        });
        known.map_or(self, |(.., reason)| Self::KnownFailure((*reason).into()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_listed_symptom_of_the_listed_case_on_libfabric_is_excused() {
        for (on, cases, symptom, reason) in KNOWN {
            assert!(cases.iter().all(|case| crate::case(case).is_some()), "{cases:?}");
            let failed = Verdict::Failed(format!("server: {symptom} (here)"));
            assert_eq!(failed.clone().explained(on, cases[0]), Verdict::KnownFailure(reason.to_string()));
            assert_eq!(failed.clone().explained("tcp", cases[0]), failed);
            assert_eq!(failed.clone().explained(on, "av"), failed);
            let other = Verdict::Failed("a wrong byte".into());
            assert_eq!(other.clone().explained(on, cases[0]), other);
        }
    }
}
