//! The names of the settings. A misspelt one would otherwise do nothing, silently.

use std::sync::Arc;

use ferrofab_core::settings::{self, PROVIDER, UnknownVariable};
use ferrofab_core::{Error, ErrorKind, Hints, Provider, Result};
use ferrofab_os::internal::warn_once;

/// The settings of the libfabric plug-in and of a job's start, which belong to no provider and are read only from variables.
pub const ENVIRONMENT_ONLY: [&str; 4] =
    ["plugin_name", "plugin_peer_events", "plugin_statistics", "pmix_library"];
/// How the variables of ferrofab's own tests begin.
const OF_TESTS: [&str; 3] = ["FERROFAB_TEST_", "FERROFAB_SIM_SEED", "FERROFAB_RELEASE_DIR"];

fn known(others: &[Arc<dyn Provider>]) -> Vec<&'static str> {
    let providers = crate::providers();
    let settings = providers.iter().chain(others).flat_map(|provider| provider.settings());
    settings.chain([&PROVIDER]).map(|setting| setting.name).collect()
}

/// The `FERROFAB_*` variables that are settings neither of this build's providers nor of the `others`.
/// [`discover`](crate::discover) warns of each, once.
pub fn unknown_variables(others: &[Arc<dyn Provider>]) -> Vec<UnknownVariable> {
    let mut unknown = settings::unknown_variables(&[&known(others)[..], &ENVIRONMENT_ONLY].concat());
    unknown.retain(|UnknownVariable { name, .. }| !OF_TESTS.iter().any(|prefix| name.starts_with(prefix)));
    unknown
}

/// Refuses an unknown name in code. One in the environment may be meant for another version, so it gets a warning.
pub(crate) fn check(hints: &Hints) -> Result<()> {
    let known = known(&[]);
    if let Some(name) = hints.settings.names().find(|name| !known.contains(name)) {
        if ENVIRONMENT_ONLY.contains(&name) {
            let why = format!("the setting {name:?} is read only from FERROFAB_{}", name.to_uppercase());
            return Err(Error::new(ErrorKind::InvalidArgument, why));
        }
        let why =
            format!("there is no setting {name:?} (the nearest is {})", settings::nearest(name, &known));
        return Err(Error::new(ErrorKind::InvalidArgument, why).advise("`fabtest info` lists them"));
    }
    unknown_variables(&[]).iter().for_each(|unknown| warn_once(&unknown.name, unknown));
    Ok(())
}
