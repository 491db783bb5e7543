//! The names of the settings.

use std::fs;
use std::sync::Arc;

use anyhow::{Result, ensure};
use ferrofab::Provider;
use ferrofab::settings::PROVIDER;
use xtask::workspace;

use crate::listing::Listing;

pub fn list() -> Result<Listing> {
    let undiscovered: [Arc<dyn Provider>; 2] =
        [Arc::new(ferrofab_verbs::Verbs), Arc::new(ferrofab_sim::Network::new(0).host())];
    let providers = ferrofab::providers().into_iter().chain(undiscovered);
    let mut listing = Listing::default();
    for setting in providers.flat_map(|provider| provider.settings()).chain([&PROVIDER]) {
        listing.item(setting.name);
    }
    // The plug-in is a C library, which cannot be asked.
    let mut found = false;
    for entry in fs::read_dir(workspace::root().join("crates/ofi-plugin/src"))? {
        let file = entry?.path();
        if file.is_file() {
            for name in declared_in(&fs::read_to_string(file)?) {
                listing.item(name);
                found = true;
            }
        }
    }
    ensure!(found, "no `Setting::new` was found in the plug-in's source");
    Ok(listing)
}

fn declared_in(source: &str) -> impl Iterator<Item = &str> {
    source
        .split("Setting::new(")
        .skip(1)
        .filter_map(|rest| rest.trim_start().strip_prefix('"')?.split('"').next())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_declaration_is_found_however_it_is_wrapped() {
        let source = "Setting::new(\"one\", \"\", \"\"); \"other\"; Setting::new(\n    \"two\",\n    \"no\",";
        assert_eq!(Vec::from_iter(declared_in(source)), ["one", "two"]);
    }
}
