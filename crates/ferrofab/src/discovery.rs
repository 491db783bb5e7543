//! The providers of this build, and choosing among them.

use std::sync::Arc;

use ferrofab_core::settings::PROVIDER;
use ferrofab_core::{Error, ErrorKind, Fabric, Hints, Info, Provider, Result};

/// The providers of this build, best first. [`Hints::ask`] gives one's offers, or says why it has none.
pub fn providers() -> Vec<Arc<dyn Provider>> {
    vec![
        Arc::new(ferrofab_auto::Auto),
        Arc::new(ferrofab_verbs::Verbs),
        Arc::new(ferrofab_tcp::Tcp),
        Arc::new(ferrofab_shm::Shm),
        Arc::new(ferrofab_ofi::Ofi),
    ]
}

/// Everything that fits `hints`, best first. If nothing does, the error says which provider refused which hint.
pub fn discover(hints: &Hints) -> Result<Vec<Info>> {
    let mut providers = providers();
    crate::names::check(hints)?;
    if let Some(wanted) = hints.provider.clone().or(hints.settings.get(&PROVIDER)?) {
        let names: Vec<String> = providers.iter().map(|provider| provider.name().to_owned()).collect();
        providers.retain(|provider| provider.answers_to(&wanted));
        if providers.is_empty() {
            let origin = if hints.provider.is_some() {
                String::new()
            } else {
                format!(" (from {})", PROVIDER.variable())
            };
            let message =
                format!("there is no provider {wanted:?}{origin}; the providers are {}", names.join(", "));
            return Err(Error::new(ErrorKind::Unsupported, message));
        }
    }
    let (mut offers, mut refusals) = (Vec::new(), String::new());
    for provider in providers {
        match hints.ask(&*provider) {
            Ok(found) => offers.extend(found),
            Err(error) if error.kind() == ErrorKind::InvalidArgument => return Err(error),
            Err(error) => refusals += &format!("\n  {}: {}", provider.name(), error.message()),
        }
    }
    if offers.is_empty() {
        return Err(Error::new(ErrorKind::Unsupported, format!("no provider fits the hints{refusals}")));
    }
    Ok(offers)
}

/// Opens the best fabric that fits `hints`.
pub fn open(hints: &Hints) -> Result<Arc<dyn Fabric>> {
    discover(hints)?[0].open()
}
