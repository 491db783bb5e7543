//! The names of the settings.

use std::collections::BTreeSet;
use std::fs;
use std::sync::Arc;

use anyhow::{Result, ensure};
use ferrofab::settings::PROVIDER;
use ferrofab::{ENVIRONMENT_ONLY, Provider};
use xtask::workspace;

use crate::listing::Listing;

pub fn list() -> Result<Listing> {
    let undiscovered: [Arc<dyn Provider>; 2] =
        [Arc::new(ferrofab_verbs::Verbs), Arc::new(ferrofab_sim::Network::new(0).host())];
    let providers = ferrofab::providers().into_iter().chain(undiscovered);
    let settings = providers.flat_map(|provider| provider.settings()).chain([&PROVIDER]);
    let mut listing = Listing::default();
    for name in settings.map(|setting| setting.name).chain(ENVIRONMENT_ONLY) {
        listing.item(name);
    }
    check_plugin().map(|()| listing)
}

/// Fails unless the plug-in declares just the settings that are listed for it. It is a C library, which cannot be asked.
fn check_plugin() -> Result<()> {
    let mut declared = BTreeSet::new();
    for entry in fs::read_dir(workspace::root().join("crates/ofi-plugin/src"))? {
        let file = entry?.path();
        if file.is_file() {
            declared.extend(declared_in(&fs::read_to_string(file)?).map(String::from));
        }
    }
    let listed: BTreeSet<String> =
        ENVIRONMENT_ONLY.into_iter().filter(|name| name.starts_with("plugin_")).map(String::from).collect();
    ensure!(declared == listed, "the plug-in declares {declared:?}, and ENVIRONMENT_ONLY has {listed:?}");
    Ok(())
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
