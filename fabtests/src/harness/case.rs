//! A scenario, and what it needs from a provider.

use ferrofab_core::{Capabilities, EndpointType};

use super::{Outcome, Side};

/// Declares a group of cases: `cases()` lists them, and the macro `$tests` makes a test of each.
macro_rules! cases {
    ($tests:ident; $($(#[doc = $about:literal])+ $name:ident: $case:expr;)*) => {
        pub(crate) fn cases() -> Vec<$crate::Case> {
            vec![$($case.named(stringify!($name)).about(concat!($($about),+))),*]
        }

        #[doc(hidden)]
        #[macro_export]
        macro_rules! $tests {
            () => {$(
                #[test]
                fn $name() {
                    conformance_target().assert(&$crate::case(stringify!($name)).unwrap());
                }
            )*};
        }
    };
}

/// A function that both sides run, once for each endpoint type.
#[derive(Clone, Debug)]
pub struct Case {
    name: &'static str,
    about: &'static str,
    pub(crate) body: fn(&Side) -> Outcome,
    pub(crate) endpoint_types: &'static [EndpointType],
    pub(crate) needs: Capabilities,
    pub(crate) settings: Vec<(&'static str, &'static str)>,
    pub(crate) polls: bool,
    /// It runs on datagram endpoints too, but only when they are asked for.
    #[cfg_attr(not(feature = "cli"), expect(dead_code))]
    pub(crate) takes_datagrams: bool,
}

impl Case {
    /// A case for both endpoint types that needs no capability.
    pub fn new(body: fn(&Side) -> Outcome) -> Self {
        let endpoint_types = &[EndpointType::Rdm, EndpointType::Msg];
        Self {
            name: "",
            about: "",
            body,
            endpoint_types,
            needs: Capabilities::empty(),
            settings: Vec::new(),
            polls: false,
            takes_datagrams: false,
        }
    }

    /// Names it.
    #[must_use]
    pub fn named(self, name: &'static str) -> Self {
        Self { name, ..self }
    }

    /// Says what it checks, for `fabtest list`.
    #[must_use]
    pub fn about(self, about: &'static str) -> Self {
        Self { about: about.trim(), ..self }
    }

    /// Runs it on MSG endpoints only.
    #[must_use]
    pub fn msg(self) -> Self {
        Self { endpoint_types: &[EndpointType::Msg], ..self }
    }

    /// Runs it on RDM endpoints only.
    #[must_use]
    pub fn rdm(self) -> Self {
        Self { endpoint_types: &[EndpointType::Rdm], ..self }
    }

    /// Runs it on datagram endpoints only.
    #[must_use]
    pub fn dgram(self) -> Self {
        Self { endpoint_types: &[EndpointType::Dgram], ..self }
    }

    pub(crate) fn dgram_on_request(self) -> Self {
        Self { takes_datagrams: true, ..self }
    }

    /// Skips it on a provider that does not claim all of these. Nothing else skips a case.
    #[must_use]
    pub fn needs(self, capabilities: Capabilities) -> Self {
        Self { needs: self.needs | capabilities, ..self }
    }

    /// Opens both sides with this setting, such as a lowered limit. A provider may not know it, so take the
    /// limit in force from [`Side::info`].
    #[must_use]
    pub fn set(mut self, name: &'static str, value: &'static str) -> Self {
        self.settings.push((name, value));
        self
    }

    /// Makes its waits poll, so that its domains are never armed, as in a program that spins.
    pub(crate) fn polling(self) -> Self {
        Self { polls: true, ..self }
    }

    /// Its name.
    pub fn name(&self) -> &'static str {
        self.name
    }

    /// What it checks.
    pub fn summary(&self) -> &'static str {
        self.about
    }

    /// The endpoint types that it runs on.
    pub fn endpoint_types(&self) -> &'static [EndpointType] {
        self.endpoint_types
    }
}

/// A typed name as the cases spell it.
pub(crate) fn canonical(typed: &str) -> String {
    let name = typed.trim().to_ascii_lowercase().replace('-', "_");
    name.strip_prefix("fi_").unwrap_or(&name).to_owned()
}
