//! How two listings differ, and which differences break users.

use crate::listing::{Listing, REQUIRED};

#[derive(Debug, Default)]
pub struct Changes {
    pub breaks: Vec<String>,
    pub additions: Vec<String>,
}

/// A changed line counts as a removal and an addition, and so as a break.
pub fn compare(old: &Listing, new: &Listing) -> Changes {
    let mut changes = Changes::default();
    for (item, before) in &old.0 {
        let Some(after) = new.0.get(item) else {
            changes.breaks.push(format!("- {item}"));
            continue;
        };
        for member in before.difference(after) {
            let now_optional = member.strip_prefix(REQUIRED).is_some_and(|rest| after.contains(rest));
            if !now_optional {
                changes.breaks.push(format!("- {item} / {member}"));
            }
        }
        for member in after.difference(before) {
            let list =
                if member.starts_with(REQUIRED) { &mut changes.breaks } else { &mut changes.additions };
            list.push(format!("+ {item} / {member}"));
        }
    }
    changes
        .additions
        .extend(new.0.keys().filter(|item| !old.0.contains_key(*item)).map(|it| format!("+ {it}")));
    changes
}

#[cfg(test)]
mod tests {
    use super::*;

    const OLD: &str = "struct S\n    is Send, Sync\ntrait T\n    fn given()\n    required fn needed()\n";

    /// The numbers of breaks and of additions.
    fn after(from: &str, to: &str) -> (usize, usize) {
        let changes = compare(&Listing::parse(OLD), &Listing::parse(&OLD.replace(from, to)));
        (changes.breaks.len(), changes.additions.len())
    }

    #[test]
    fn order_is_no_change() {
        assert_eq!(after("Send, Sync", "Sync, Send"), (0, 0));
    }

    #[test]
    fn what_goes_or_changes_is_a_break() {
        assert_eq!(after("struct S\n    is Send, Sync\n", ""), (1, 0));
        assert_eq!(after("Send, Sync", "Send"), (1, 0));
        assert_eq!(after("given()", "given(u8)"), (1, 1));
        assert_eq!(after("    required fn needed()\n", ""), (1, 0));
    }

    #[test]
    fn a_new_requirement_is_a_break_only_in_an_old_item() {
        assert_eq!(after("trait T\n", "trait T\n    required fn more()\n"), (1, 0));
        assert_eq!(after("fn given", "required fn given"), (2, 0));
        assert_eq!(after("trait T\n", "trait New\n    required fn more()\ntrait T\n"), (0, 1));
    }

    #[test]
    fn what_asks_nothing_of_users_is_an_addition() {
        assert_eq!(after("Send, Sync", "Clone, Send, Sync"), (0, 1));
        assert_eq!(after("trait T\n", "trait T\n    fn more()\n"), (0, 1));
        assert_eq!(after("required fn needed", "fn needed"), (0, 1));
    }
}
