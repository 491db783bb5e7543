//! A provider from outside the project that claims nothing: every case attaches to it, and skips.

use ferrofab_core::settings::Setting;
use ferrofab_core::{Address, EndpointType, Hints, Info, Provider, Result};

struct Modest;

impl Provider for Modest {
    fn name(&self) -> &str {
        "modest"
    }

    fn settings(&self) -> Vec<&'static Setting> {
        Vec::new()
    }

    fn discover(&self, _: &Hints) -> Result<Vec<Info>> {
        Ok(vec![Info::new("modest", "none", Address::opaque(b"")?, |_| {
            panic!("a skipped case opens nothing")
        })])
    }
}

fabtest::conformance!(Modest);

#[test]
fn a_skip_names_what_is_not_claimed() {
    let verdict = fabtest::Target::from(Modest).run(
        &fabtest::case("FI_RDM").unwrap(),
        EndpointType::Rdm,
        &Default::default(),
    );
    assert_eq!(verdict, fabtest::Verdict::Unsupported("modest does not claim rdm endpoints".into()));
}
