//! ferrofab's provider for whole jobs: one endpoint that reaches the peers on its host by shared memory, and
//! the rest by verbs or else tcp, under one matcher.

mod directions;
mod rdma;
mod reasons;
mod routes;
mod transport;

use ferrofab_core::settings::Setting;
use ferrofab_core::{Capabilities, Error, ErrorKind, Hints, Info, Provider, Result};
use ferrofab_engine::{Rail, rail_names};
use ferrofab_shm::{Shm, ShmTransport};
use ferrofab_tcp::{Device as Home, Tcp};
use ferrofab_verbs::{Device as Port, Verbs};
use rdma::Rdma;
use transport::AutoTransport;

const NAME: &str = "auto";

static SHM: Setting = Setting::new("auto_shm", "yes", "Whether auto reaches this host by shared memory.");
static VERBS: Setting = Setting::new("auto_verbs", "yes", "Whether auto uses an RDMA device.");

/// The auto provider.
#[derive(Clone, Copy, Debug, Default)]
pub struct Auto;

/// The rails that the settings name, among `ports` and the interfaces, or else the offer's own port. tcp stands by wherever all of those are RDMA.
fn rails((hints, ports): (&Hints, &[Port]), tcp: &Home, rdma: Option<&Port>) -> Result<Vec<Rail>> {
    let names = rail_names(&hints.settings)?;
    let port = |name: &String| ports.iter().find(|port| port.is_named(name));
    let advise = |error: Error| error.advise("nor is it an active RDMA port");
    let rail = |name| port(name).map_or_else(|| tcp.rail_at(name).map_err(advise), |port| Ok(port.rail()));
    let mut rails = names.iter().map(rail).collect::<Result<Vec<_>>>()?;
    rails.extend(rdma.filter(|_| names.is_empty()).map(Port::rail));
    if names.iter().all(|name| port(name).is_some()) {
        let mut last = tcp.rail();
        last.spare = !rails.is_empty();
        rails.push(last);
    }
    Ok(rails)
}

/// An offer at the address of `tcp`. It has an RDMA port, or perhaps a reason to give why not.
fn offer((hints, ports): (&Hints, &[Port]), tcp: &Home, rdma: Result<&Port, Option<String>>) -> Result<Info> {
    let (options, uses_shm) = (ferrofab_shm::Options::read(&hints.settings)?, hints.settings.get(&SHM)?);
    let home = tcp.interface().clone();
    let mut profile = rdma.as_ref().map_or_else(|_| tcp.profile(), |rdma| rdma.profile());
    let mut others = Vec::from_iter(rdma.is_ok().then(|| tcp.profile()));
    others.extend(bool::then(uses_shm, || Shm::profile(options)));
    for other in others {
        profile.capabilities |= other.capabilities;
        profile.thresholds.extend(other.thresholds.into_iter().chain([profile.eager_limit]));
        profile.eager_limit = other.eager_limit;
    }
    // A device's atomics are not atomic with those that the engine does for other peers.
    profile.device_atomics = false;
    profile.max_packet = tcp.profile().max_packet;
    let device = rdma.as_ref().map_or(&*home.name, |rdma| rdma.name()).to_owned();
    let (address, network) = (home.listen_address().into(), home.network.clone());
    let rails = rails((hints, ports), tcp, rdma.as_ref().ok().copied())?;
    let (tcp, rdma) = (tcp.clone(), rdma.cloned());
    let open = move || {
        rdma.as_ref().err().into_iter().flatten().for_each(|reason| reasons::warn_of_tcp(reason));
        let rdma = rdma.as_ref().ok().map(|device| Rdma::open(device, home.address.ip())).transpose()?;
        AutoTransport::new(ShmTransport::new(NAME, home.clone(), options)?, uses_shm, tcp.open()?, rdma)
    };
    let mut info =
        ferrofab_engine::offer_with_rails((NAME, &device, address), profile, &hints.settings, rails, open)?;
    info.fabric = network;
    // Peers by verbs do reach one-sided windows without their owner, but the others need it for raw memory.
    info.capabilities -= Capabilities::ONE_SIDED;
    Ok(info)
}

/// Whether the program has chosen the network that its endpoints are open to.
fn is_confined(hints: &Hints, tcp: &Home) -> bool {
    tcp.is_pinned() && (hints.source.is_some() || hints.device.is_none())
}

/// Each address with each RDMA port that may serve it, best first.
fn pairs(hints: &Hints, tcp: &[Home]) -> Result<Vec<(Home, Port)>> {
    if !hints.settings.get::<bool>(&VERBS)? {
        return Err(Error::new(ErrorKind::Unsupported, "auto_verbs is off"));
    }
    // The route to a destination says nothing of RDMA.
    let mut anywhere = hints.clone();
    anywhere.destination = None;
    let ports = Verbs::devices(&anywhere)?;
    let is_own = |tcp: &Home, port: &Port| tcp.interface().address.ip() == port.interface().address.ip();
    let mut pairs = Vec::new();
    if cfg!(feature = "verbs") {
        let mut any_interface = hints.clone();
        any_interface.settings.set("tcp_interface", "auto");
        let all = Tcp::devices(&any_interface)?;
        pairs.extend(
            ports
                .iter()
                .filter_map(|port| Some((all.iter().find(|tcp| is_own(tcp, port))?.clone(), port.clone()))),
        );
    }
    for tcp in tcp {
        let open = !is_confined(hints, tcp) && !tcp.interface().address.ip().is_loopback();
        for port in
            ports.iter().filter(|port| is_own(tcp, port) || (open && !port.is_told_to_connect_over_tcp()))
        {
            let is_it = |(other, its): &(Home, Port)| {
                other.interface().address == tcp.interface().address && its.is_same_port(port)
            };
            if !pairs.iter().any(is_it) {
                // A port may have several addresses.
                let best = ports.iter().find(|other| other.is_same_port(port) && is_own(tcp, other));
                pairs.push((tcp.clone(), best.unwrap_or(port).clone()));
            }
        }
    }
    let none = || Error::new(ErrorKind::Unsupported, "the chosen interface has no RDMA port");
    if pairs.is_empty() { Err(none()) } else { Ok(pairs) }
}

impl Provider for Auto {
    fn name(&self) -> &str {
        NAME
    }

    fn settings(&self) -> Vec<&'static Setting> {
        let mut settings = [Tcp.settings(), Shm.settings(), Verbs.settings(), vec![&SHM, &VERBS]].concat();
        settings.sort_by_key(|setting| setting.name);
        settings.dedup_by_key(|setting| setting.name);
        settings
    }

    fn discover(&self, hints: &Hints) -> Result<Vec<Info>> {
        let tcp = Tcp::devices(hints)?;
        let (pairs, reason) = match pairs(hints, &tcp) {
            Ok(pairs) => (pairs, None),
            Err(error) if error.kind() == ErrorKind::InvalidArgument => return Err(error),
            Err(error) => (Vec::new(), hints.settings.get::<bool>(&VERBS)?.then(|| reasons::for_tcp(&error))),
        };
        let reason_for = |tcp: &Home| reason.clone().filter(|_| !tcp.interface().address.ip().is_loopback());
        let may_be_named = !rail_names(&hints.settings)?.is_empty() && hints.settings.get(&VERBS)?;
        let ports = if may_be_named { Verbs::ports(hints).unwrap_or_default() } else { Vec::new() };
        let with_rdma = pairs.iter().map(|(tcp, port)| offer((hints, &ports), tcp, Ok(port)));
        with_rdma.chain(tcp.iter().map(|tcp| offer((hints, &ports), tcp, Err(reason_for(tcp))))).collect()
    }

    fn notes(&self, hints: &Hints) -> Vec<String> {
        let refusal = Tcp::devices(hints).and_then(|tcp| pairs(hints, &tcp)).err();
        refusal.as_ref().map(reasons::for_tcp).into_iter().chain(reasons::for_no_shm()).collect()
    }
}
