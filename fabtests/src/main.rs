//! `fabtest`, on ferrofab's own providers.

fn main() -> std::process::ExitCode {
    fabtest::cli::main(&ferrofab::providers())
}
