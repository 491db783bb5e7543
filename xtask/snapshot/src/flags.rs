//! The flags, operands and subcommands of fabtest and fabcp, as clap sees them.

use clap::{Arg, Command};

use crate::listing::{Listing, REQUIRED};

#[allow(dead_code, unused_imports, reason = "only the definition is used")]
mod of_fabtest {
    include!(concat!(env!("OUT_DIR"), "/fabtest.rs"));

    pub fn definition() -> clap::Command {
        <Args as clap::CommandFactory>::command()
    }
}

#[allow(dead_code, reason = "only the definition is used")]
mod of_fabcp {
    include!(concat!(env!("OUT_DIR"), "/fabcp.rs"));

    pub fn definition() -> clap::Command {
        <Line as clap::CommandFactory>::command()
    }
}

pub fn list() -> Listing {
    let mut listing = Listing::default();
    add(&mut listing, "fabtest", of_fabtest::definition());
    add(&mut listing, "fabcp", of_fabcp::definition());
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
