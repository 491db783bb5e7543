//! Which active RDMA ports there are, and at which addresses of the host.

use std::io;
use std::net::{IpAddr, Ipv6Addr, SocketAddr};
use std::sync::Arc;

use ferrofab_core::{Error, ErrorKind, Hints, Result};
use ferrofab_os::interfaces::{self, Interface};
use ferrofab_verbs_sys::ibv_port_state;

use crate::Device;
use crate::ranking::rank;
use crate::settings::{Config, Setup};
use crate::sys::cm::{Binding, Channel, Id};
use crate::sys::device::{self, Context, Port};

/// The bit of a partition key without which two members cannot talk.
const FULL_MEMBER: u16 = 1 << 15;

fn unsupported(message: impl Into<String>) -> Error {
    Error::new(ErrorKind::Unsupported, message)
}

fn missing_library(library: &str, error: &io::Error) -> Option<Error> {
    let advice = "install rdma-core (on Debian: libibverbs1, librdmacm1 and ibverbs-providers)";
    (error.raw_os_error() == Some(libc::EOPNOTSUPP))
        .then(|| unsupported(format!("{library} cannot be loaded")).advise(advice))
}

/// Every port has a link-local address, even one that is not set up to carry traffic.
fn is_link_local(ip: IpAddr) -> bool {
    matches!(ip, IpAddr::V6(ip) if ip.is_unicast_link_local())
}

/// The ports that fit, best first. There is at least one.
pub(crate) fn find(hints: &Hints) -> Result<Vec<Device>> {
    let config = Config::read(&hints.settings)?;
    let names = device_names(&config)?;
    let (mut devices, mut refusals) = (Vec::new(), Vec::new());
    let channel = (config.setup == Setup::RdmaCm).then(open_channel);
    let channel =
        channel.and_then(|opened| opened.map_err(|error| refusals.push(error.message().to_owned())).ok());
    let all = ports(&names);
    let bare = match config.setup {
        Setup::RdmaCm => without_address(&all, channel.as_ref())?,
        Setup::Tcp => Vec::new(),
    };
    let asked = hints.source.is_some() || hints.destination.is_some();
    for interface in interfaces::matching(hints)? {
        let (ip, named) = (interface.address.ip(), asked && !interface.wildcard);
        if !named && (ip.is_loopback() || is_link_local(ip) && config.gid_index.is_none()) {
            continue;
        }
        let label = format!("{ip} on {}", interface.name);
        let mut found =
            Vec::from_iter(channel.iter().map(|channel| bound_port(interface.clone(), channel, &config)));
        if config.setup == Setup::Tcp {
            found = over_tcp(&interface, &all, &config);
        } else if !ip.is_loopback() {
            let others = over_tcp(&interface, &bare, &Config { setup: Setup::Tcp, ..config.clone() });
            found.extend(others.into_iter().map(|each| each.map(|device| Device { bare: true, ..device })));
        }
        for each in found {
            each.map_or_else(|why| refusals.push(format!("{label} {why}")), |device| devices.push(device));
        }
    }
    if devices.is_empty() {
        refusals.extend(names.iter().map(|name| describe(name)));
        return Err(unsupported(format!("no address fits an active RDMA port: {}", refusals.join(", ")))
            .advise("use the address of an RDMA interface that is up (`rdma link` lists them)"));
    }
    rank(&mut devices);
    Ok(devices)
}

/// The name and the number of each port, whatever its state.
fn ports(names: &[String]) -> Vec<(String, u8)> {
    let count =
        |name| Context::open(name).and_then(|context| context.limits()).map_or(1, |limits| limits.ports);
    names.iter().flat_map(|name| (1..=count(name)).map(|port| (name.clone(), port))).collect()
}

fn without_address(ports: &[(String, u8)], channel: Option<&Arc<Channel>>) -> Result<Vec<(String, u8)>> {
    let addresses = interfaces::matching(&Hints::new())?.into_iter().map(|interface| interface.address);
    let addresses = addresses.filter(|address| !address.ip().is_loopback() && !is_link_local(address.ip()));
    let bound = Vec::from_iter(addresses.filter_map(|address| binding(address, channel?).ok()?));
    let has_address =
        |(name, port): &&(String, u8)| bound.iter().any(|it| (&it.device, it.port) == (name, *port));
    Ok(ports.iter().filter(|port| !has_address(port)).cloned().collect())
}

/// Asks the connection manager where an address is bound, as only it knows that for IP over InfiniBand.
fn binding(mut address: SocketAddr, channel: &Arc<Channel>) -> io::Result<Option<Binding>> {
    address.set_port(0);
    let id = Id::new(channel, None)?;
    Ok(id.bind(address).ok().and_then(|()| id.binding()))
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
        return Err(unsupported("this host has no RDMA device").advise(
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

fn bound_port(interface: Interface, channel: &Arc<Channel>, config: &Config) -> Result<Device, String> {
    if interface.address.ip().is_loopback() {
        return Err("is a loopback address, which RDMA cannot use".into());
    }
    let bound =
        binding(interface.address, channel).map_err(|error| format!("cannot be examined ({error})"))?;
    let Binding { device: name, port, gid } = bound.ok_or("belongs to no RDMA device")?;
    let (device, context) = examine(interface, name, port, config)?;
    let same = |index: &u8| context.gid(port, *index) == Some(gid);
    if config.gid_index.is_some_and(|index| !same(&index)) {
        let index = gid_indices(&device.state).find(same).unwrap_or_default();
        return Err(format!("has GID index {index}, not verbs_gid_index"));
    }
    Ok(device)
}

/// `ports`, for links that are set up over TCP through `interface`. Its own port comes first.
fn over_tcp(interface: &Interface, ports: &[(String, u8)], config: &Config) -> Vec<Result<Device, String>> {
    let own = match interface.address.ip() {
        IpAddr::V4(ip) => ip.to_ipv6_mapped(),
        IpAddr::V6(ip) => ip,
    };
    let on_port = |name: &String, port| {
        let (mut device, context) = examine(interface.clone(), name.clone(), port, config)?;
        if device.limits.iwarp {
            return Err(format!("cannot set up links on {name}, since iWARP needs rdma_cm"));
        }
        let keys = (0..device.state.partitions).map(|index| context.partition_key(port, index).unwrap_or(0));
        device.partition_index = partition_index(keys, config.partition)
            .ok_or(format!("has no such partition key on {name} port {port}"))?;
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
    let mut found = Vec::from_iter(ports.iter().map(|(name, port)| on_port(name, *port)));
    found.sort_by_key(|each| !each.as_ref().is_ok_and(|device| device.gid == own.octets()));
    found
}

/// The entry for the `wanted` partition, or else for any. Full membership comes first.
fn partition_index(keys: impl Iterator<Item = u16>, wanted: Option<u16>) -> Option<u16> {
    let fits =
        |key: u16| key & !FULL_MEMBER != 0 && wanted.is_none_or(|wanted| (wanted ^ key) & !FULL_MEMBER == 0);
    let mut limited = None;
    let mut fitting = keys.zip(0..).filter(|(key, _)| fits(*key));
    let full = fitting.find(|(key, index)| {
        limited.get_or_insert(*index);
        key & FULL_MEMBER != 0
    });
    full.map(|(_, index)| index).or(limited)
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
    let config = config.clone().fit(&limits, &state);
    Ok((
        Device {
            name,
            interface,
            port,
            state,
            gid: [0; 16],
            gid_index: 0,
            partition_index: 0,
            bare: false,
            limits,
            config,
        },
        context,
    ))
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_partition_with_full_membership_is_preferred() {
        let index = |keys: &[u16], wanted| partition_index(keys.iter().copied(), wanted);
        assert_eq!(index(&[0xffff, 0x8001], None), Some(0));
        assert_eq!(index(&[0x7fff, 0x8000, 0x0002, 0x8001], None), Some(3));
        assert_eq!(index(&[0, 0x7fff, 0], None), Some(1));
        assert_eq!(index(&[0xffff, 0x0002, 0x8002], Some(0x0002)), Some(2));
        assert_eq!(index(&[0xffff, 0x0002], Some(0x8002)), Some(1));
        assert_eq!(index(&[0xffff], Some(0x8002)), None);
    }
}
