//! The provider under test, and running a case on it between two threads.

use std::sync::Arc;
use std::thread;

use ferrofab_core::{EndpointType, Hints, Provider};

use super::channel::Channel;
use super::supervisor::{Job, Role, supervise};
use super::{Case, Options, Verdict};

/// A provider, and the hints that every case opens it with.
#[derive(Clone)]
pub struct Target {
    pub(crate) provider: Arc<dyn Provider>,
    pub(crate) hints: Hints,
}

impl<P: Provider + 'static> From<P> for Target {
    fn from(provider: P) -> Self {
        Self::local(Arc::new(provider), Hints::new())
    }
}

impl Target {
    /// For two sides on this host. Unless `hints` name a source, that is 127.0.0.1 if the provider offers
    /// it, and otherwise the provider's best address.
    pub fn local(provider: Arc<dyn Provider>, hints: Hints) -> Self {
        Self::near(provider, hints, "127.0.0.1")
    }

    pub(crate) fn near(provider: Arc<dyn Provider>, hints: Hints, source: &str) -> Self {
        // A source would keep auto from the RDMA ports of other interfaces. The route to an own address leaves from it.
        let roams = provider.name() == "auto" && hints.destination.is_none();
        let preferred = if roams { hints.clone().destination(source) } else { hints.clone().source(source) };
        let fits = hints.source.is_none() && preferred.ask(&*provider).is_ok();
        Self { provider, hints: if fits { preferred } else { hints } }
    }

    /// Runs `case` once, with each side on a thread of this process.
    pub fn run(&self, case: &Case, endpoint_type: EndpointType, options: &Options) -> Verdict {
        let job = Job { case: case.clone(), target: self.clone(), endpoint_type, options: options.clone() };
        let (client, server) = match Channel::pair(options.timeout) {
            Ok((client, server)) => (Arc::new(client), Arc::new(server)),
            Err(error) => return Verdict::Failed(format!("opening the channel between the sides: {error}")),
        };
        thread::scope(|scope| {
            scope.spawn(|| supervise(&job, Role::Server, &server, &mut |_| true));
            supervise(&job, Role::Client, &client, &mut |_| true)
                .verdict(Role::Client)
                .explained(self.hints.provider.as_deref().unwrap_or_default(), case.name())
        })
    }

    /// Runs `case` on each of its endpoint types, as the body of a test.
    ///
    /// # Panics
    ///
    /// If it fails, or the provider cannot be opened.
    #[track_caller]
    pub fn assert(&self, case: &Case) {
        let (name, provider) = (case.name(), self.provider.name());
        for &endpoint_type in case.endpoint_types() {
            match self.run(case, endpoint_type, &Options::default()) {
                Verdict::Passed => {}
                Verdict::Unsupported(why) => println!("{name} skipped on {provider} {endpoint_type}: {why}"),
                Verdict::KnownFailure(why) => {
                    println!("{name} is a known failure on {provider} {endpoint_type}: {why}")
                }
                Verdict::Failed(why) => panic!("{name} failed on {provider} {endpoint_type}: {why}"),
            }
        }
    }
}
