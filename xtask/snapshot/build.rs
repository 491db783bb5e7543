//! Copies the command-line definitions of fabtest and fabcp, for `flags.rs` to include.
//!
//! They are private to their crates, and `--help` omits the aliases, so only compiling them shows every flag.

use std::path::Path;
use std::{env, fs};

const SOURCES: [(&str, &str); 2] =
    [("fabtest.rs", "../../fabtests/src/cli/args.rs"), ("fabcp.rs", "../../crates/fabcp/src/args.rs")];

fn main() {
    let out = env::var_os("OUT_DIR").expect("cargo sets it");
    for (copy, source) in SOURCES {
        println!("cargo::rerun-if-changed={source}");
        let text = fs::read_to_string(source).unwrap_or_else(|error| panic!("{source}: {error}"));
        // `include!` takes no inner comments, and the tests already run in their own crate.
        let code = text.lines().filter(|line| !line.starts_with("//!"));
        let mut code: Vec<_> = code.take_while(|line| *line != "#[cfg(test)]").collect();
        // These methods build a type that only fabtest may build, and define no flag.
        if let Some(start) = code.iter().position(|line| *line == "impl Args {") {
            let len = code[start..].iter().position(|line| *line == "}").expect("rustfmt closes it so");
            code.drain(start..=start + len);
        }
        fs::write(Path::new(&out).join(copy), code.join("\n")).expect("OUT_DIR is writable");
    }
}
