//! The form of a snapshot: items, each with its members indented below it.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

/// Starts a member that users must name, implement or pass, so that adding one breaks them.
pub const REQUIRED: &str = "required ";

/// Starts a member that is one plain trait. An item's are written on one line.
pub const IS: &str = "is ";

const INDENT: &str = "    ";

#[derive(Debug, Default, PartialEq)]
pub struct Listing(pub BTreeMap<String, BTreeSet<String>>);

impl Listing {
    /// The members of `item`, which is added if it is new.
    pub fn item(&mut self, item: impl Into<String>) -> &mut BTreeSet<String> {
        self.0.entry(item.into()).or_default()
    }

    pub fn parse(text: &str) -> Self {
        let (mut listing, mut item) = (Self::default(), "");
        for line in text.lines() {
            let Some(member) = line.strip_prefix(INDENT) else {
                item = line;
                listing.item(item);
                continue;
            };
            match member.strip_prefix(IS) {
                Some(traits) => listing.item(item).extend(traits.split(", ").map(|it| format!("{IS}{it}"))),
                None => _ = listing.item(item).insert(member.into()),
            }
        }
        listing
    }
}

impl fmt::Display for Listing {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (item, members) in &self.0 {
            writeln!(out, "{item}")?;
            let traits: Vec<_> = members.iter().filter_map(|member| member.strip_prefix(IS)).collect();
            if !traits.is_empty() {
                writeln!(out, "{INDENT}{IS}{}", traits.join(", "))?;
            }
            for member in members.iter().filter(|member| !member.starts_with(IS)) {
                writeln!(out, "{INDENT}{member}")?;
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn traits_share_a_line_and_are_separate_members() {
        let text = "fn open()\nstruct Peer\n    is Send, Sync\n    fn index(self, u8) -> u32\n";
        let mut listing = Listing::parse(text);
        assert_eq!(listing.to_string(), text);
        assert_eq!(
            Vec::from_iter(&*listing.item("struct Peer")),
            ["fn index(self, u8) -> u32", "is Send", "is Sync"]
        );
    }
}
