//! One library's public API, from rustdoc's JSON.
//!
//! `public-api` finds the items and writes their signatures. This groups them by type, and marks what the
//! signatures leave out: which members users must supply.

use std::collections::HashMap;
use std::fs;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use public_api::PublicItem;
use serde_json::Value;

use crate::listing::{IS, Listing, REQUIRED};
use crate::paths::shorten;

/// The version of rustdoc's JSON that `public-api` reads, and a toolchain that writes it.
const FORMAT: (u64, &str) = (57, "1.95");

/// The other automatic traits are unstable or seldom relied on.
const AUTO_TRAITS: [&str; 3] = ["Send", "Sync", "Unpin"];

pub fn list(file: &Path, name: &str) -> Result<Listing> {
    let text = fs::read_to_string(file).with_context(|| format!("cannot read {}", file.display()))?;
    let json: Value = serde_json::from_str(&text)?;
    let ((wanted, toolchain), found) = (FORMAT, &json["format_version"]);
    ensure!(
        *found == wanted,
        "this rustdoc writes format {found}, and the snapshot needs the {wanted} of Rust {toolchain}"
    );
    let api = public_api::Builder::from_rustdoc_json(file).omit_blanket_impls(true).build()?;
    let library = Library { name, json, items: api.items().map(|item| (item.id().0, item)).collect() };
    let mut listing = Listing::default();
    api.items().for_each(|item| library.add(&mut listing, item));
    Ok(listing)
}

struct Library<'a> {
    name: &'a str,
    json: Value,
    items: HashMap<u32, &'a PublicItem>,
}

impl Library<'_> {
    /// What rustdoc calls the item's kind, and what it says of it.
    fn kind(&self, item: &PublicItem) -> (&str, &Value) {
        let inner = self.json["index"][item.id().0.to_string()]["inner"].as_object();
        inner.and_then(|it| it.iter().next()).map_or(("", &Value::Null), |(kind, facts)| (kind, facts))
    }

    fn parent(&self, item: &PublicItem) -> Option<&PublicItem> {
        self.items.get(&item.parent_id()?.0).copied().filter(|parent| self.kind(parent).0 != "module")
    }

    fn owner<'a>(&'a self, item: &'a PublicItem) -> &'a PublicItem {
        self.parent(item).map_or(item, |parent| self.owner(parent))
    }

    fn text(&self, item: &PublicItem) -> String {
        shorten(&item.to_string(), self.name).replacen("pub ", "", 1)
    }

    /// The attributes of an item that is no member, and the rest of its declaration.
    fn heading(&self, item: &PublicItem) -> (Vec<String>, String) {
        let text = self.text(item);
        let (mut attributes, mut rest) = (Vec::new(), text.as_str());
        while let Some((attribute, after)) = rest.split_once("] ").filter(|_| rest.starts_with("#[")) {
            attributes.push(format!("{attribute}]"));
            rest = after;
        }
        // A tuple with only private fields is nobody's business.
        let is_private = |fields: &Vec<Value>| fields.iter().all(Value::is_null);
        let fields = self.kind(item).1["kind"]["tuple"].as_array();
        let tuple = rest.split_once('(').filter(|_| fields.is_some_and(is_private));
        (attributes, tuple.map_or(rest, |(name, _)| name).into())
    }

    /// Whether users can write out all its fields or variants.
    fn is_exhaustive(&self, item: &PublicItem) -> bool {
        let (kind, facts) = self.kind(item);
        let hides = facts["has_stripped_variants"] == true
            || facts["kind"]["plain"]["has_stripped_fields"] == true
            || facts["kind"]["tuple"].as_array().is_some_and(|fields| fields.contains(&Value::Null));
        matches!(kind, "struct" | "enum" | "variant")
            && !hides
            && !item.to_string().contains("#[non_exhaustive]")
    }

    fn add(&self, listing: &mut Listing, item: &PublicItem) {
        let (kind, facts) = self.kind(item);
        let Some(parent) = self.parent(item) else {
            let (attributes, heading) = self.heading(item);
            let members = listing.item(heading);
            members.extend(attributes.into_iter().filter(|it| it != "#[non_exhaustive]"));
            if self.is_exhaustive(item) {
                members.insert("exhaustive".into());
            }
            if facts["is_dyn_compatible"] == true {
                members.insert("dyn-compatible".into());
            }
            return;
        };
        let (_, owner) = self.heading(self.owner(item));
        let (parent_kind, parent_facts) = self.kind(parent);
        let member = match kind {
            "impl" => self.implementation(item, facts),
            // The trait dictates these, all but the associated types.
            _ if parent_kind == "impl" && !parent_facts["trait"].is_null() && kind != "assoc_type" => None,
            _ => {
                let required = match kind {
                    "variant" | "struct_field" => self.is_exhaustive(parent),
                    "function" => parent_kind == "trait" && facts["has_body"] == false,
                    "assoc_const" => parent_kind == "trait" && facts["value"].is_null(),
                    _ => parent_kind == "trait" && facts["type"].is_null(),
                };
                let name =
                    owner.split(' ').find(|word| word.contains(char::is_uppercase)).unwrap_or_default();
                let text = self.text(item).replacen(&format!("{}::", name.trim_end_matches(':')), "", 1);
                Some(format!("{}{text}", if required { REQUIRED } else { "" }))
            }
        };
        listing.item(owner).extend(member);
    }

    fn implementation(&self, item: &PublicItem, facts: &Value) -> Option<String> {
        let text = self.text(item);
        let Some(path) = facts["trait"]["path"].as_str() else {
            // Its bounds limit its methods.
            return text.contains(": ").then_some(text);
        };
        let name = path.rsplit("::").next().unwrap_or(path);
        let automatic = facts["is_synthetic"] == true;
        let unwanted = automatic && !AUTO_TRAITS.contains(&name);
        if unwanted || facts["is_negative"] == true || ["Drop", "StructuralPartialEq"].contains(&name) {
            return None;
        }
        let words: Vec<_> = text.split(' ').collect();
        let for_owner = facts["for"]["resolved_path"]["id"] == self.owner(item).id().0;
        Some(match words[..] {
            [_, plain, "for", target] if for_owner && (automatic || !target.contains('<')) => {
                format!("{IS}{plain}")
            }
            _ => text,
        })
    }
}

#[cfg(test)]
mod tests {
    use xtask::process::Run;
    use xtask::{command, workspace};

    use super::*;
    use crate::{diff, rustdoc};

    const OLD: &str = "
        pub trait Shape { fn area(&self) -> u32; }
        pub enum Closed { One }
        #[non_exhaustive] pub enum Open { First }
        pub struct Plain { pub x: u8 }
        pub struct Opaque { pub y: u8, _hidden: u16 }
        pub struct Number(pub i8);
    ";

    fn listing(source: &str) -> Listing {
        let folder = tempfile::tempdir().unwrap();
        fs::write(folder.path().join("sample.rs"), source).unwrap();
        let mut rustdoc =
            command!(workspace::root().join("xtask/snapshot/rustdoc.sh"), "sample.rs", "-o", ".");
        rustdoc.args(rustdoc::FLAGS.split(' ')).current_dir(&folder).read().unwrap();
        list(&folder.path().join("sample.json"), "sample").unwrap()
    }

    #[test]
    #[ignore = "needs the snapshot's toolchain, so lint runs it"]
    fn changes_to_real_source_are_told_apart() {
        let old = listing(OLD);
        for (from, to, breaks) in [
            ("-> u32;", "-> u32; fn sides(&self);", true),
            ("-> u32;", "-> u32; fn sides(&self) {}", false),
            ("-> u32;", "-> u32; fn generic<T>(&self) {}", true),
            ("-> u32;", "-> u64;", true),
            ("pub i8", "pub i64", true),
            ("pub i8", "pub i8, pub i8", true),
            ("One", "One, Two", true),
            ("First", "First, Second", false),
            ("pub x: u8", "pub x: u8, pub z: u8", true),
            ("pub x: u8", "pub x: u8, _z: u8", true),
            ("pub y: u8", "pub y: u8, pub z: u8", false),
            ("u16", "std::cell::Cell<u16>", true),
            ("pub struct Plain", "#[derive(Clone)] pub struct Plain", false),
        ] {
            let changes = diff::compare(&old, &listing(&OLD.replace(from, to)));
            assert_eq!(!changes.breaks.is_empty(), breaks, "{to}: {changes:?}");
            assert!(breaks || !changes.additions.is_empty(), "{to} went unseen");
        }
    }
}
