//! The table in docs/features.md says what the providers say.

use std::collections::BTreeMap;

use crate::support::run;

/// Each provider's column: the name of each row, and its cell.
fn columns(markdown: &str) -> BTreeMap<&str, Vec<(&str, &str)>> {
    let table = markdown
        .lines()
        .skip_while(|line| !line.starts_with("| feature"))
        .take_while(|it| it.starts_with('|'));
    let rows: Vec<Vec<_>> =
        table.map(|line| line.trim_matches('|').split('|').map(str::trim).collect()).collect();
    (1..rows[0].len()).map(|at| (rows[0][at], rows.iter().map(|row| (row[0], row[at])).collect())).collect()
}

#[test]
fn no_usable_providers_column_is_stale() {
    let generated = run("info --markdown").exited(0).out;
    let documented = columns(include_str!("../../../docs/features.md"));
    assert!(columns(&generated).contains_key("tcp"));
    for (provider, column) in columns(&generated) {
        assert!(
            documented.get(provider) == Some(&column),
            "docs/features.md is stale for {provider}:\n{generated}"
        );
    }
}
