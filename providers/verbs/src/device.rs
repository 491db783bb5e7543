//! Discovery: which addresses of the host belong to an active RDMA port.

use std::io;
use std::net::{IpAddr, Ipv6Addr, SocketAddr};
use std::sync::Arc;

use ferrofab_core::{Capabilities, Error, ErrorKind, Hints, Result};
use ferrofab_engine::{GREETING_OVERHEAD, Profile};
use ferrofab_os::interfaces::{self, Interface};
use rdma_mummy_sys::ibv_port_state;

use crate::VerbsTransport;
use crate::connect::MAX_GREETING;
use crate::settings::{Config, Setup};
use crate::sys::cm::{Binding, Channel, Id};
use crate::sys::device::{self, Context, Limits, Port};

/// An active port of an RDMA device, at one IP address, with the settings that were in force.
#[derive(Clone, Debug)]
pub struct Device {
    name: String,
    interface: Interface,
    pub(crate) port: u8,
    /// The port as discovery found it.
    pub(crate) state: Port,
    /// For links that are set up over TCP. `rdma_cm` picks its own, from the address.
    pub(crate) gid: [u8; 16],
    pub(crate) gid_index: u8,
    pub(crate) limits: Limits,
    pub(crate) config: Config,
}

impl Device {
    /// The RDMA device, such as `mlx5_0`.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The network interface and the address that peers dial.
    pub fn interface(&self) -> &Interface {
        &self.interface
    }

    /// What holds for every link on it.
    pub fn profile(&self) -> Profile {
        let mut profile = Profile::default();
        profile.capabilities = Capabilities::LOCAL_COMM | Capabilities::REMOTE_COMM | Capabilities::ONE_SIDED;
        profile.eager_limit = 16 << 10;
        profile.max_private_data = MAX_GREETING - GREETING_OVERHEAD;
        profile.thresholds = vec![self.config.inline_size, self.config.buffer_size];
        profile.device_atomics = self.limits.atomics;
        profile.bad_access_breaks_link = true;
        profile
    }

    /// A new transport. It locks no memory until its first link or registration.
    pub fn open(&self) -> Result<VerbsTransport> {
        VerbsTransport::new(self.clone())
    }
}

fn unsupported(message: impl Into<String>) -> Error {
    Error::new(ErrorKind::Unsupported, message)
}

fn missing_library(library: &str, error: &io::Error) -> Option<Error> {
    let advice = "install rdma-core (on Debian: libibverbs1, librdmacm1 and ibverbs-providers)";
    (error.raw_os_error() == Some(libc::EOPNOTSUPP))
        .then(|| unsupported(format!("{library} cannot be loaded")).advise(advice))
}

pub(crate) fn find(hints: &Hints) -> Result<Vec<Device>> {
    let config = Config::read(&hints.settings)?;
    let names = device_names(&config)?;
    let channel = (config.setup == Setup::RdmaCm).then(open_channel).transpose()?;
    let asked = hints.source.is_some() || hints.destination.is_some();
    let (mut devices, mut refusals) = (Vec::new(), Vec::new());
    for interface in interfaces::matching(hints)? {
        let (ip, named) = (interface.address.ip(), asked && !interface.wildcard);
        // Every port has a link-local address, even one that is not set up to carry traffic.
        let link_local = matches!(ip, IpAddr::V6(ip) if ip.is_unicast_link_local());
        if !named && (ip.is_loopback() || link_local && config.gid_index.is_none()) {
            continue;
        }
        let label = format!("{ip} on {}", interface.name);
        let found = match &channel {
            Some(channel) => vec![bound_port(interface, channel, &config)],
            None => any_ports(&interface, &names, &config),
        };
        for each in found {
            each.map_or_else(|why| refusals.push(format!("{label} {why}")), |device| devices.push(device));
        }
    }
    if devices.is_empty() {
        refusals.extend(names.iter().map(|name| describe(name)));
        return Err(unsupported(format!("no address fits an active RDMA port: {}", refusals.join(", ")))
            .advise("use the address of an RDMA interface that is up (`rdma link` lists them), or set verbs_connect=tcp if it has none"));
    }
    Ok(devices)
}

fn open_channel() -> Result<Arc<Channel>> {
    Channel::new().map_err(|error| {
        missing_library("librdmacm.so.1", &error).unwrap_or_else(|| {
            unsupported(format!("cannot open the RDMA connection manager: {error}"))
                .advise("run `modprobe rdma_ucm`, and check the rights of /dev/infiniband/rdma_cm")
        })
    })
}

/// The host's devices, of which there is at least one, and the one that the settings name.
fn device_names(config: &Config) -> Result<Vec<String>> {
    let names = match device::names() {
        Ok(names) => names,
        Err(error) => missing_library("libibverbs.so.1", &error).map_or(Ok(Vec::new()), Err)?,
    };
    if names.is_empty() {
        return Err(unsupported("this host has no InfiniBand or RoCE device").advise(
            "load the adapter's driver and install ibverbs-providers, or make a software device with \
             `rdma link add rxe0 type rxe netdev INTERFACE`",
        ));
    }
    match &config.device {
        Some(wanted) if !names.iter().any(|name| name.eq_ignore_ascii_case(wanted)) => Err(unsupported(
            format!("verbs_device is {wanted:?}, but this host's RDMA devices are: {}", names.join(", ")),
        )),
        _ => Ok(names),
    }
}

/// Asks the connection manager where an address is bound, as only it knows that for IP over InfiniBand.
fn bound_port(interface: Interface, channel: &Arc<Channel>, config: &Config) -> Result<Device, String> {
    let mut address: SocketAddr = interface.address;
    if address.ip().is_loopback() {
        return Err("is a loopback address, which RDMA cannot use".into());
    }
    address.set_port(0);
    let id = Id::new(channel, None).map_err(|error| format!("cannot be examined ({error})"))?;
    let Binding { device: name, port, gid } =
        id.bind(address).ok().and_then(|()| id.binding()).ok_or("belongs to no RDMA device")?;
    let (device, context) = examine(interface, name, port, config)?;
    let same = |index: &u8| context.gid(port, *index) == Some(gid);
    if config.gid_index.is_some_and(|index| !same(&index)) {
        let index = gid_indices(&device.state).find(same).unwrap_or_default();
        return Err(format!("has GID index {index}, not verbs_gid_index"));
    }
    Ok(device)
}

/// Every port, for links that are set up over TCP through `interface`. Its own port comes first.
fn any_ports(interface: &Interface, names: &[String], config: &Config) -> Vec<Result<Device, String>> {
    let own = match interface.address.ip() {
        IpAddr::V4(ip) => ip.to_ipv6_mapped(),
        IpAddr::V6(ip) => ip,
    };
    let on_port = |name: &String, port| {
        let (mut device, context) = examine(interface.clone(), name.clone(), port, config)?;
        let allowed =
            gid_indices(&device.state).filter(|index| config.gid_index.is_none_or(|wanted| wanted == *index));
        let best = allowed.filter_map(|index| Some((index, context.gid(port, index)?))).min_by_key(
            |(index, gid)| {
                let ip = Ipv6Addr::from(*gid);
                (
                    ip != own,
                    ip.is_unicast_link_local(),
                    !context.is_roce_v2(port, *index),
                    ip.to_ipv4_mapped().is_none(),
                )
            },
        );
        (device.gid_index, device.gid) = best.ok_or(format!("has no such GID on {name} port {port}"))?;
        Ok(device)
    };
    let ports =
        |name| 1..=Context::open(name).and_then(|context| context.limits()).map_or(1, |limits| limits.ports);
    let mut found: Vec<Result<Device, String>> =
        names.iter().flat_map(|name| ports(name).map(move |port| on_port(name, port))).collect();
    found.sort_by_key(|each| !each.as_ref().is_ok_and(|device| device.gid == own.octets()));
    found
}

fn gid_indices(port: &Port) -> impl Iterator<Item = u8> + use<> {
    (0..=u8::MAX).take(port.gids as usize)
}

/// The device for a port, with no GID yet, if it is active and the settings allow it.
fn examine(
    interface: Interface,
    name: String,
    port: u8,
    config: &Config,
) -> Result<(Device, Context), String> {
    if config.device.as_ref().is_some_and(|wanted| !wanted.eq_ignore_ascii_case(&name)) {
        return Err(format!("is on {name}, not on verbs_device"));
    }
    if config.port.is_some_and(|wanted| wanted != port) {
        return Err(format!("is on port {port}, not on verbs_port"));
    }
    let unreadable = |error| format!("is on {name}, which cannot be opened ({error})");
    let context = Context::open(&name).map_err(unreadable)?;
    let (limits, state) = (context.limits().map_err(unreadable)?, context.port(port).map_err(unreadable)?);
    if !state.is_active() {
        return Err(format!("is on a port that is {}", state_name(&state)));
    }
    if limits.receive_depth == 0 {
        return Err(format!("is on {name}, which has no shared receive queues"));
    }
    let config = config.clone().fit(&limits, &state);
    Ok((Device { name, interface, port, state, gid: [0; 16], gid_index: 0, limits, config }, context))
}

fn state_name(port: &Port) -> &'static str {
    match port.state {
        ibv_port_state::IBV_PORT_ACTIVE => "active",
        ibv_port_state::IBV_PORT_INIT | ibv_port_state::IBV_PORT_ARMED => "waiting for a subnet manager",
        _ => "down",
    }
}

/// The state of each port of a device.
fn describe(name: &str) -> String {
    let ports = Context::open(name).and_then(|context| {
        let describe = |port| Ok(format!("{name} port {port} is {}", state_name(&context.port(port)?)));
        (1..=context.limits()?.ports).map(describe).collect::<io::Result<Vec<_>>>()
    });
    ports.map_or_else(|error| format!("{name} cannot be opened ({error})"), |ports| ports.join(", "))
}
