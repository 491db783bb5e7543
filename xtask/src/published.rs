//! The packages that a release publishes.

use anyhow::{Context, Result};
use serde_json::Value;

use crate::process::Run;
use crate::workspace::cargo;

/// One package, as `cargo metadata` describes it.
pub struct Package(pub Value);

/// Every package without `publish = false`.
pub fn packages() -> Result<Vec<Package>> {
    let metadata: Value = serde_json::from_str(&cargo("metadata --no-deps --format-version 1").read()?)?;
    let all = metadata["packages"].as_array().context("cargo listed no packages")?;
    let private = |package: &Value| package["publish"].as_array().is_some_and(Vec::is_empty);
    Ok(all.iter().filter(|package| !private(package)).cloned().map(Package).collect())
}

impl Package {
    /// Its name in a registry.
    pub fn name(&self) -> &str {
        self.0["name"].as_str().unwrap_or_default()
    }

    /// Its version.
    pub fn version(&self) -> &str {
        self.0["version"].as_str().unwrap_or_default()
    }

    /// The name of its archive without `.crate`, and of the folder inside.
    pub fn stem(&self) -> String {
        format!("{}-{}", self.name(), self.version())
    }

    /// Whether its API is promised to nobody.
    pub fn is_internal(&self) -> bool {
        self.0["metadata"]["ferrofab"]["internal"] == true
    }

    /// The crate name of its Rust library, if it has one.
    pub fn library(&self) -> Option<&str> {
        self.list("targets").iter().find(|target| target["kind"][0] == "lib")?["name"].as_str()
    }

    /// The names of its cargo features.
    pub fn features(&self) -> impl Iterator<Item = &String> {
        self.0["features"].as_object().into_iter().flat_map(|features| features.keys())
    }

    /// A field that is a list.
    pub fn list(&self, field: &str) -> &[Value] {
        self.0[field].as_array().map_or(&[], Vec::as_slice)
    }
}
