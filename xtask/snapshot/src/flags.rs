//! The flags, operands and subcommands of fabtest and fabcp, as clap sees them.

use clap::{Arg, Command, CommandFactory};

use crate::listing::{Listing, REQUIRED};

/// fabcp has no library, and `--help` omits the aliases, so only compiling its definition shows every flag.
#[allow(dead_code, reason = "only the definition is used")]
#[path = "../../../crates/fabcp/src/args.rs"]
mod fabcp;

pub fn list() -> Listing {
    let mut listing = Listing::default();
    add(&mut listing, "fabtest", fabtest::cli::definition());
    add(&mut listing, "fabcp", fabcp::Line::command());
    listing
}

fn add(listing: &mut Listing, name: &str, mut command: Command) {
    command.build();
    // A hidden flag is one that the program passes to itself.
    listing.item(name).extend(command.get_arguments().filter(|it| !it.is_hide_set()).flat_map(spellings));
    for inner in command.get_subcommands().filter(|it| !it.is_hide_set()) {
        let name = format!("{name} {}", inner.get_name());
        listing.item(&name).extend(inner.get_all_aliases().map(|alias| format!("alias {alias}")));
        add(listing, &name, inner.clone());
    }
}

/// One line for each, so that a new alias is an addition.
fn spellings(argument: &Arg) -> Vec<String> {
    let required = if argument.is_required_set() { REQUIRED } else { "" };
    let values = argument.get_num_args().unwrap_or_default();
    let many = if values.max_values() > 1 { "..." } else { "" };
    if let Some(index) = argument.get_index() {
        return vec![format!("{required}operand {index}{many}")];
    }
    let value = match (values.takes_values(), values.min_values()) {
        (false, _) => "",
        (true, 0) => " [VALUE]",
        (true, _) => " VALUE",
    };
    let longs = argument.get_long().into_iter().chain(argument.get_all_aliases().unwrap_or_default());
    let shorts = argument.get_short().into_iter().chain(argument.get_all_short_aliases().unwrap_or_default());
    let mut names = longs.map(|long| format!("--{long}")).chain(shorts.map(|short| format!("-{short}")));
    let main = names.next().expect("a flag has a name");
    let aliases = names.map(|alias| format!("{main} as {alias}"));
    aliases.chain([format!("{required}{main}{value}{many}")]).collect()
}

#[cfg(test)]
mod tests {
    use clap::ArgAction;

    use super::*;

    #[test]
    fn every_spelling_is_listed_and_no_prose() {
        let command = Command::new("tool")
            .disable_help_flag(true)
            .arg(Arg::new("root").long("root").short('r').alias("base").required(true).help("Prose"))
            .arg(Arg::new("quiet").short('q').action(ArgAction::SetTrue))
            .arg(Arg::new("child").long("child").hide(true))
            .arg(Arg::new("paths").num_args(1..));
        let mut listing = Listing::default();
        add(&mut listing, "tool", command);
        let wanted = ["--root as --base", "--root as -r", "-q", "operand 1...", "required --root VALUE"];
        assert_eq!(Vec::from_iter(&*listing.item("tool")), wanted);
    }
}
