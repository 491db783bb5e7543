//! Settings: each is declared once, and set in code or as a `FERROFAB_*` environment variable.

use std::collections::BTreeMap;
use std::fmt;
use std::time::Duration;

#[doc(hidden)]
pub use crate::spelling::{UnknownVariable, nearest, unknown_variables};
use crate::{Error, ErrorKind, Result};

pub(crate) const PREFIX: &str = "FERROFAB_";

/// The declaration of a setting.
#[derive(Debug)]
#[non_exhaustive]
pub struct Setting {
    /// Its name in code, in lower case: `tcp_socket_buffer`.
    pub name: &'static str,
    /// Its value when nothing sets it, as a person would type it. Empty means "chosen for you".
    pub default: &'static str,
    /// What it does.
    pub help: &'static str,
    /// Whether its value must never be shown.
    pub secret: bool,
}

impl Setting {
    /// Declares a setting.
    pub const fn new(name: &'static str, default: &'static str, help: &'static str) -> Self {
        Self { name, default, help, secret: false }
    }

    /// Marks the value as one that must never be shown.
    #[must_use]
    pub const fn secret(self) -> Self {
        Self { secret: true, ..self }
    }

    /// The environment variable that sets it.
    pub fn variable(&self) -> String {
        format!("{PREFIX}{}", self.name.to_ascii_uppercase())
    }
}

/// The provider that discovery uses when the hints name none.
pub static PROVIDER: Setting =
    Setting::new("provider", "", "The provider to use when the program names none.");

/// Values set in code. They win over the environment, which wins over the defaults.
#[derive(Clone, Default)]
pub struct Settings(BTreeMap<String, String>);

impl Settings {
    /// Sets one by its name or its variable's, in any case.
    pub fn set(&mut self, name: &str, value: impl ToString) {
        let name = name.trim().to_ascii_uppercase().replace(['-', '.'], "_");
        self.0.insert(name.strip_prefix(PREFIX).unwrap_or(&name).to_ascii_lowercase(), value.to_string());
    }

    /// The names that were set in code.
    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.0.keys().map(String::as_str)
    }

    /// The value in force, as text. An empty variable counts as unset.
    pub fn text(&self, setting: &Setting) -> String {
        let from_environment = || Some(std::env::var_os(setting.variable())?.to_string_lossy().into_owned());
        let given = self.0.get(setting.name).cloned().or_else(from_environment).unwrap_or_default();
        if given.trim().is_empty() { setting.default } else { given.trim() }.to_owned()
    }

    /// The value in force.
    pub fn get<T: Value>(&self, setting: &Setting) -> Result<T> {
        T::parse(&self.text(setting)).map_err(|why| invalid(setting, why))
    }

    /// The value in force, which must be from `min` to `max`.
    pub fn get_within<T: Value + PartialOrd + fmt::Debug>(
        &self,
        setting: &Setting,
        min: T,
        max: T,
    ) -> Result<T> {
        let value: T = self.get(setting)?;
        if value < min || value > max {
            return Err(invalid(setting, format!("{value:?} is not from {min:?} to {max:?}")));
        }
        Ok(value)
    }

    /// As [`get_within`](Self::get_within), for a setting that may be left unset or `auto`.
    pub fn get_optional_within<T: Value + PartialOrd + fmt::Debug>(
        &self,
        setting: &Setting,
        min: T,
        max: T,
    ) -> Result<Option<T>> {
        self.get::<Option<T>>(setting)?.map(|_| self.get_within(setting, min, max)).transpose()
    }
}

// A value may be a job key, so only names are shown.
impl fmt::Debug for Settings {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_set().entries(self.names()).finish()
    }
}

fn invalid(setting: &Setting, why: String) -> Error {
    Error::new(
        ErrorKind::InvalidArgument,
        format!("setting {} ({}): {why}", setting.name, setting.variable()),
    )
}

/// A type that a setting can have.
pub trait Value: Sized {
    /// Reads the value as people type it, or says what was expected.
    fn parse(text: &str) -> Result<Self, String>;
}

impl Value for String {
    fn parse(text: &str) -> Result<Self, String> {
        Ok(text.trim().to_owned())
    }
}

/// Empty text and `auto` are `None`.
impl<T: Value> Value for Option<T> {
    fn parse(text: &str) -> Result<Self, String> {
        let unset = text.trim().is_empty() || text.trim().eq_ignore_ascii_case("auto");
        if unset { Ok(None) } else { T::parse(text).map(Some) }
    }
}

impl Value for bool {
    fn parse(text: &str) -> Result<Self, String> {
        match text.trim().to_ascii_lowercase().as_str() {
            "1" | "y" | "yes" | "on" | "true" => Ok(true),
            "0" | "n" | "no" | "off" | "false" => Ok(false),
            _ => Err(format!("{text:?} is not yes or no")),
        }
    }
}

/// Reads a decimal number and its unit, and multiplies them exactly. `None` unless the product is whole.
fn scaled(text: &str, scale: impl Fn(&str) -> Option<u128>) -> Option<u128> {
    let text = text.trim().to_ascii_lowercase().replace('_', "");
    let (number, unit) =
        text.split_at(text.find(|c: char| !c.is_ascii_digit() && c != '.').unwrap_or(text.len()));
    let (whole, fraction) = number.split_once('.').unwrap_or((number, ""));
    let digits: u128 = format!("{whole}{fraction}").parse().ok()?;
    let product = digits.checked_mul(scale(unit.trim())?)?;
    let divisor = 10_u128.checked_pow(fraction.len().try_into().ok()?)?;
    product.is_multiple_of(divisor).then_some(product / divisor)
}

/// Sizes and counts: `4096`, `0x1000`, `4k`, `4 KB`, `1.5MiB`. Every multiple is a power of 1024.
impl Value for u64 {
    fn parse(text: &str) -> Result<Self, String> {
        let scale = |unit: &str| {
            let prefix = unit.strip_suffix("ib").filter(|rest| !rest.is_empty());
            let prefix = prefix.or(unit.strip_suffix('b')).unwrap_or(unit);
            ["", "k", "m", "g", "t"].iter().position(|each| *each == prefix).map(|power| 1 << (10 * power))
        };
        let value = match text.trim().to_ascii_lowercase().strip_prefix("0x") {
            Some(hex) => u64::from_str_radix(hex, 16).ok(),
            None => scaled(text, scale).and_then(|value| value.try_into().ok()),
        };
        value.ok_or_else(|| format!("{text:?} is not a whole number such as 4096, 4k or 1MiB"))
    }
}

macro_rules! narrower {
    ($($ty:ty),*) => {$(
        impl Value for $ty {
            fn parse(text: &str) -> Result<Self, String> {
                u64::parse(text)?.try_into().map_err(|_| format!("{text:?} is more than {}", <$ty>::MAX))
            }
        }
    )*};
}
narrower!(u8, u16, u32, usize);

/// `30`, `30s`, `1.5 s`, `250ms`, `20us`, `2min`, `1h`. A bare number is seconds.
impl Value for Duration {
    fn parse(text: &str) -> Result<Self, String> {
        let nanoseconds = |unit: &str| match unit {
            "ns" => Some(1),
            "us" | "µs" => Some(1_000),
            "ms" => Some(1_000_000),
            "" | "s" | "sec" | "secs" | "second" | "seconds" => Some(1_000_000_000),
            "m" | "min" | "mins" | "minute" | "minutes" => Some(60_000_000_000),
            "h" | "hour" | "hours" => Some(3_600_000_000_000),
            _ => None,
        };
        let value = scaled(text, nanoseconds).and_then(|value| value.try_into().ok());
        value.map(Duration::from_nanos).ok_or_else(|| format!("{text:?} is not a time such as 30s or 250ms"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_are_read_as_people_type_them() {
        for text in ["4096", "4k", "4K", "4kb", "4 KiB", " 4_096\r\n", "0x1000", "4096B", "4.0k"] {
            assert_eq!(usize::parse(text), Ok(4096), "{text:?}");
        }
        assert_eq!(u64::parse("1.5MiB"), Ok(3 << 19));
        for text in ["", "k", "-1", "4x", "0.3k", "1.2.3", "4ib", "99999999999T"] {
            assert!(u64::parse(text).is_err(), "{text:?}");
        }
        assert!(u8::parse("256").unwrap_err().contains("more than 255"));
    }

    #[test]
    fn times_are_read_as_people_type_them() {
        for text in ["1.5", "1.5s", "1500 MS", "0.025min"] {
            assert_eq!(Duration::parse(text), Ok(Duration::from_millis(1500)), "{text:?}");
        }
        assert!(Duration::parse("soon").is_err());
    }

    #[test]
    fn code_wins_over_the_default_and_errors_name_the_setting() {
        static DEPTH: Setting = Setting::new("test_depth", "8", "");
        let mut settings = Settings::default();
        assert_eq!(settings.get::<u32>(&DEPTH), Ok(8));
        settings.set("Ferrofab_Test-Depth", "1k");
        assert_eq!(settings.get::<u32>(&DEPTH), Ok(1024));
        let error = settings.get_within(&DEPTH, 1_u32, 100).unwrap_err();
        assert_eq!(error.message(), "setting test_depth (FERROFAB_TEST_DEPTH): 1024 is not from 1 to 100");
    }
}
