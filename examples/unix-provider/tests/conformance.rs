//! The whole conformance suite, on this provider.

fabtest::conformance!(unix_provider::Unix);
