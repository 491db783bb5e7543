//! Reads the counts that test runners print, since a run that skips everything also exits with 0.

use anyhow::{Result, ensure};

/// Requires of the output of `fabtest run` or of libtest that cases ran, and that none was left out.
pub fn all_ran(output: &str) -> Result<()> {
    all_ran_but(output, &[])
}

/// Only shared memory has these windows.
pub const NO_LOCAL_WINDOWS: [(&str, &str); 2] = [("tcp", "LOCAL_ONE_SIDED"), ("verbs", "LOCAL_ONE_SIDED")];

/// As [`all_ran`], but for the cases that were skipped because one of these providers lacks one of these things.
pub fn all_ran_but(output: &str, excuses: &[(&str, &str)]) -> Result<()> {
    let is_excused = |line: &&str| {
        let fits =
            |(provider, what): &(&str, &str)| line.ends_with(&format!(": {provider} does not claim {what}"));
        line.starts_with("skipped ") && excuses.iter().any(fits)
    };
    let left_out = count(output, "skipped") + count(output, "ignored");
    let left_out = left_out.saturating_sub(output.lines().filter(is_excused).count() as u64);
    ensure!(left_out == 0, "cases were skipped: {left_out}");
    ensure!(count(output, "passed") > 0, "no case ran");
    Ok(())
}

/// Adds up the numbers that come before `word` in summaries such as `3 passed, 0 failed, 1 skipped`.
pub fn count(output: &str, word: &str) -> u64 {
    let summaries = output.lines().filter(|line| line.contains(" passed") && line.contains(" failed"));
    let number = |phrase: &str| phrase.strip_suffix(word)?.split_whitespace().last()?.parse::<u64>().ok();
    summaries.flat_map(|line| line.split([',', ';', '('])).filter_map(|phrase| number(phrase.trim())).sum()
}

#[cfg(test)]
mod tests {
    use super::*;

    const EMPTY: &str = "test result: ok. 0 passed; 0 failed; 0 ignored; 0 measured; 0 filtered out\n";

    #[test]
    fn a_full_run_passes() {
        all_ran("av passed\n41 passed, 0 failed, 0 skipped\n").unwrap();
        all_ran(&format!("{EMPTY}test result: ok. 10 passed; 0 failed; 0 ignored; 0 measured")).unwrap();
    }

    #[test]
    fn a_skipped_case_fails() {
        for output in
            ["41 passed, 0 failed, 10 skipped\r\n", "test result: ok. 3 passed; 0 failed; 10 ignored;"]
        {
            assert_eq!(all_ran(output).unwrap_err().to_string(), "cases were skipped: 10");
        }
    }

    #[test]
    fn an_excuse_holds_for_its_provider_alone() {
        let output = |on| {
            format!(
                "skipped x on {on} (rdm): {on} does not claim LOCAL_ONE_SIDED\n1 passed, 0 failed, 1 skipped"
            )
        };
        assert_eq!(
            ["tcp", "shm"].map(|on| all_ran_but(&output(on), &NO_LOCAL_WINDOWS).is_ok()),
            [true, false]
        );
    }

    #[test]
    fn a_run_of_nothing_fails() {
        for output in ["", EMPTY, "0 passed, 0 failed, 0 skipped", "3 passed"] {
            assert_eq!(all_ran(output).unwrap_err().to_string(), "no case ran");
        }
    }
}
