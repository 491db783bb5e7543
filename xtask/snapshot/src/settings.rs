//! The names of the settings.

use std::sync::Arc;

use ferrofab::settings::PROVIDER;
use ferrofab::{ENVIRONMENT_ONLY, Provider};

use crate::listing::Listing;

pub fn list() -> Listing {
    let undiscovered: [Arc<dyn Provider>; 2] =
        [Arc::new(ferrofab_verbs::Verbs), Arc::new(ferrofab_sim::Network::new(0).host())];
    let providers = ferrofab::providers().into_iter().chain(undiscovered);
    let settings = providers.flat_map(|provider| provider.settings()).chain([&PROVIDER]);
    let mut listing = Listing::default();
    for name in settings.map(|setting| setting.name).chain(ENVIRONMENT_ONLY) {
        listing.item(name);
    }
    listing
}
