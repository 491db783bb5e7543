//! The whole suite, on the tcp provider.

fabtest::conformance!(ferrofab_tcp::Tcp);
