//! Names that are meant for a setting, and miss it.

use std::fmt;

use crate::settings::{PREFIX, Settings};
use crate::{Error, ErrorKind, Result};

/// A `FERROFAB_*` environment variable that sets nothing.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct UnknownVariable {
    /// Its name.
    pub name: String,
    /// The real variable that is most like it.
    pub nearest: String,
}

impl fmt::Display for UnknownVariable {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "{} is no setting, and is ignored (the nearest is {})",
            self.name.escape_debug(),
            self.nearest
        )
    }
}

/// The names of the variables that have a value, since an empty one counts as unset.
fn variables() -> impl Iterator<Item = String> {
    let set = std::env::vars_os().filter(|(_, value)| !value.as_encoded_bytes().trim_ascii().is_empty());
    set.map(|(name, _)| name.to_string_lossy().into_owned())
}

fn variable(setting: &str) -> String {
    format!("{PREFIX}{}", setting.to_ascii_uppercase())
}

/// What is left of a name without its case and punctuation.
pub(crate) fn letters(name: &str) -> String {
    name.chars().filter(char::is_ascii_alphanumeric).map(|letter| letter.to_ascii_lowercase()).collect()
}

/// The one of the `known` settings that is most like `typed`.
pub fn nearest<'a>(typed: &str, known: &[&'a str]) -> &'a str {
    let typed = letters(typed);
    let likeness = |name: &str| {
        let name = letters(name);
        // The first forgives a slip of the fingers, and the second a missing word.
        strsim::normalized_damerau_levenshtein(&typed, &name) + strsim::sorensen_dice(&typed, &name)
    };
    known.iter().copied().max_by(|one, other| likeness(one).total_cmp(&likeness(other))).unwrap_or_default()
}

/// The variables that start as ours do, in any case, and set none of the `known` settings.
pub fn unknown_variables(known: &[&str]) -> Vec<UnknownVariable> {
    let unknown = |name: String| {
        let (prefix, rest) = name.split_at_checked(PREFIX.len())?;
        let unknown =
            prefix.eq_ignore_ascii_case(PREFIX) && known.iter().all(|setting| variable(setting) != name);
        let nearest = unknown.then(|| variable(nearest(rest, known)))?;
        Some(UnknownVariable { name, nearest })
    };
    variables().filter_map(unknown).collect()
}

/// The job key's setting that a variable is meant for, unless it is spelt rightly.
fn missed_job_key(name: &str) -> Option<&'static str> {
    const SETTINGS: [&str; 2] = ["job_key", "job_key_file"];
    const SLIPS: usize = 2;
    let typed = letters(name);
    let slipped = |real: &String| {
        let real = letters(real);
        typed.len().abs_diff(real.len()) <= SLIPS && strsim::damerau_levenshtein(&typed, &real) <= SLIPS
    };
    let reworded = typed.strip_prefix("ferrofab").is_some_and(|rest| {
        rest.contains("jobkey") || ["key", "keyfile", "keypath", "authkey", "jobsecret"].contains(&rest)
    });
    let real = SETTINGS.map(variable);
    let missed = real.iter().all(|real| real != name) && (reworded || real.iter().any(slipped));
    let names_file = slipped(&real[1]) || typed.ends_with("file") || typed.ends_with("path");
    missed.then_some(SETTINGS[usize::from(names_file)])
}

/// A job key under the wrong name would leave a server open to everybody, with nothing to show for it.
pub(crate) fn check_job_key(settings: &Settings) -> Result<()> {
    let in_code = settings
        .names()
        .find_map(|name| Some((format!("{name:?}"), missed_job_key(&variable(name))?.to_owned())));
    let in_environment = || {
        variables().find_map(|name| Some((name.escape_debug().to_string(), variable(missed_job_key(&name)?))))
    };
    let Some((typed, meant)) = in_code.or_else(in_environment) else { return Ok(()) };
    let why = format!("{typed} is no setting, so it would keep nobody out");
    Err(Error::new(ErrorKind::InvalidArgument, why).advise(format_args!("name it {meant}, or remove it")))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_near_miss_of_the_job_key_is_told_from_other_names() {
        let key = [
            "FERROFAB_JOBKEY",
            "ferrofab_job_key",
            "FEROFAB_JOB_KEY",
            "FERROFAB_JOB_KYE",
            "FERROFAB_KEY",
            "FERROFAB_JOB_SECRET",
        ];
        let file =
            ["FERROFAB_JOB_KEYFILE", "FERROFAB_JOB_KEY_FLIE", "FERROFAB_JOB_KEY_PATH", "FERROFAB_KEY_FILE"];
        let neither = [
            "FERROFAB_JOB_KEY",
            "FERROFAB_JOB_KEY_FILE",
            "FERROFAB_JOB_ID",
            "FERROFAB_VERBS_PKEY",
            "JOB_KEY",
            "",
        ];
        for (names, meant) in [(&key[..], Some("job_key")), (&file, Some("job_key_file")), (&neither, None)] {
            for name in names {
                assert_eq!(missed_job_key(name), meant, "{name}");
            }
        }
    }

    #[test]
    fn the_nearest_name_forgives_slips_and_missing_words() {
        let known =
            ["provider", "peer_timeout", "close_timeout", "tcp_interface", "port_range", "eager_limit"];
        for (typed, meant) in [
            ("PROVIDR", "provider"),
            ("INTERFACE", "tcp_interface"),
            ("TCP_IFACE", "tcp_interface"),
            ("TCP_PORT_RANGE", "port_range"),
            ("TIMEOUT_PEER", "peer_timeout"),
        ] {
            assert_eq!(nearest(typed, &known), meant);
        }
    }
}
