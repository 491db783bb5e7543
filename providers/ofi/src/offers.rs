//! Learning what each of libfabric's providers can do, and saying it in ferrofab's terms.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use ferrofab_core::{Attributes, Capabilities as Can, EndpointType, Error, ErrorKind, Hints, Info, Result};
use ferrofab_ofi_sys::*;
use ferrofab_os::interfaces;

use crate::description::Description;
use crate::fabric::{Habits, Network};
use crate::library::{Demands, Library};
use crate::object::locked;
use crate::transmit::COPIED;

/// What is asked for, one after another, and kept if the provider still has an offer. libfabric enables only what
/// is asked for, and refuses the whole request for one thing that it lacks.
const OPTIONS: [(Can, u64, u64, u64); 8] = [
    (Can::TAGGED, FI_TAGGED, 0, 0),
    (Can::RMA, FI_RMA, 0, FI_DELIVERY_COMPLETE),
    (Can::DIRECTED_RECV, FI_DIRECTED_RECV, 0, 0),
    (Can::SOURCE, FI_SOURCE, 0, 0),
    (Can::ATOMIC, FI_RMA | FI_ATOMIC, 0, FI_DELIVERY_COMPLETE),
    (Can::FENCE, FI_FENCE, 0, 0),
    (Can::RMA_ORDER, 0, FI_ORDER_SAW | FI_ORDER_RAW | FI_ORDER_WAW, 0),
    (Can::MATCH_COMPLETE, 0, 0, FI_MATCH_COMPLETE),
];

/// What one provider agreed to, for one endpoint type.
struct Terms {
    capabilities: Can,
    habits: Habits,
    demands: Demands,
}

fn least(endpoint_type: EndpointType) -> Demands {
    let ep_type = if endpoint_type == EndpointType::Msg { FI_EP_MSG } else { FI_EP_RDM };
    Demands { ep_type, caps: FI_MSG, order: FI_ORDER_SAS, op_flags: 0, registers: true }
}

/// Asking for `tcp` also finds `tcp;ofi_rxm`, which this leaves out.
fn exactly(library: &'static Library, name: &str, demands: Demands) -> Vec<Description> {
    library.find(name, demands).into_iter().filter(|each| each.names()[0] == name).collect()
}

fn negotiate(library: &'static Library, name: &str, endpoint_type: EndpointType) -> Result<Terms> {
    let (mut capabilities, mut demands) =
        (Can::MSG | Can::COUNTERS | Can::AUTO_PROGRESS, least(endpoint_type));
    for (capability, caps, order, op_flags) in OPTIONS {
        let (caps, order, op_flags) =
            (demands.caps | caps, demands.order | order, demands.op_flags | op_flags);
        let more = Demands { caps, order, op_flags, ..demands };
        if exactly(library, name, more).iter().any(|each| each.info().caps & caps == caps) {
            capabilities |= capability;
            demands = more;
        }
    }
    if !capabilities.contains(Can::RMA) {
        capabilities -= Can::RMA_ORDER;
    }
    // A provider that can do without registered buffers copies the short ones, which beats registering each.
    demands.registers = exactly(library, name, Demands { registers: false, ..demands }).is_empty();
    // These flags would become every operation's default.
    demands.op_flags = 0;
    let mut habits = Err(Error::new(ErrorKind::Unsupported, "its offers went away"));
    for description in exactly(library, name, demands) {
        habits = Habits::probe(description, endpoint_type);
        if habits.is_ok() {
            break;
        }
    }
    Ok(Terms { capabilities, habits: habits?, demands })
}

/// Negotiating takes a dozen searches of the host's devices, so it is done once.
fn terms(library: &'static Library, name: &str, endpoint_type: EndpointType) -> Result<Arc<Terms>> {
    static KNOWN: Mutex<BTreeMap<String, Arc<Terms>>> = Mutex::new(BTreeMap::new());
    let (mut known, key) = (locked(&KNOWN), format!("{endpoint_type} {name} {}", library.path));
    if !known.contains_key(&key) {
        known.insert(key.clone(), negotiate(library, name, endpoint_type)?.into());
    }
    Ok(Arc::clone(&known[&key]))
}

fn offer(description: Description, terms: &Terms, endpoint_type: EndpointType) -> Result<Info> {
    let (it, habits) = (Arc::new(description), terms.habits);
    let ([provider, fabric, device], address) = (it.names(), it.source()?);
    let (provider, mut capabilities) = (format!("ofi:{provider}"), terms.capabilities);

    // A provider that names no reach has both.
    let reaches =
        |bit: u64| it.info().caps & bit != 0 || it.info().caps & (FI_LOCAL_COMM | FI_REMOTE_COMM) == 0;
    let own_keys = it.mr_mode() & (FI_MR_PROV_KEY | FI_MR_VIRT_ADDR) == 0 && it.key_size() >= 8;
    capabilities.set(Can::LOCAL_COMM, reaches(FI_LOCAL_COMM));
    capabilities.set(Can::REMOTE_COMM, reaches(FI_REMOTE_COMM));
    capabilities.set(Can::REMOTE_DATA, it.data_size() >= 8);
    capabilities.set(Can::WINDOW_KEYS, own_keys && terms.capabilities.contains(Can::RMA));
    capabilities.set(Can::WAIT_DESCRIPTOR, habits.has_descriptors);

    let mut limits = Attributes::default();
    limits.max_message = it.max_message();
    limits.max_inject = it.max_inject().min(COPIED).min(it.max_message());
    // libfabric does not tell, but a message that can be injected cannot wait for its receive.
    limits.max_eager = limits.max_inject;
    limits.max_atomic = if terms.capabilities.contains(Can::ATOMIC) { COPIED / 3 } else { 0 };
    limits.max_parts = it.transmit_parts().min(it.receive_parts()).max(1);
    limits.max_private_data = habits.max_private_data;
    limits.transmit_depth = it.transmit_depth();
    limits.receive_depth = it.receive_depth();
    limits.bad_access_breaks_link = true;

    let name = provider.clone();
    let fill = move |mut info: Info| {
        info.provider = name.clone();
        info.endpoint_types = vec![endpoint_type];
        info.capabilities = capabilities;
        info.attributes = limits.clone();
        info
    };
    // A program can edit an offer, and libfabric does not check its own limits. So opening fills them in again.
    let refill = fill.clone();
    let open = move |info: &Info| Network::open(refill(info.clone()), &it, habits);
    let mut info = fill(Info::new(&provider, &device, address, open));
    info.fabric = fabric;
    Ok(info)
}

/// Keeps the offers at the local addresses that fit `hints`, best first. Those without an IP address come
/// last, and fit any hints that name no source.
fn narrow(mut offers: Vec<Info>, hints: &Hints) -> Result<Vec<Info>> {
    // libfabric lists variants of each, best first.
    let mut seen = hashbrown::HashSet::new();
    offers.retain(|info| seen.insert((info.device.clone(), info.address.clone())));
    let mut fitting = Vec::new();
    for interface in interfaces::matching(hints)? {
        let here = |info: &&Info| info.address.socket().is_some_and(|own| own.ip() == interface.address.ip());
        for mut info in offers.iter().filter(here).cloned() {
            info.address = interface.address.into();
            fitting.push(info);
        }
    }
    fitting
        .extend(offers.into_iter().filter(|info| info.address.socket().is_none() && hints.source.is_none()));
    Ok(fitting)
}

/// The offers of libfabric's providers `names`, in that order. An empty name stands for all, in libfabric's order.
pub(crate) fn discover(library: &'static Library, names: &[String], hints: &Hints) -> Result<Vec<Info>> {
    let (mut offers, mut failure) = (Vec::new(), None);
    for (name, endpoint_type) in
        names.iter().flat_map(|name| [(name, EndpointType::Rdm), (name, EndpointType::Msg)])
    {
        let mut seen = Vec::new();
        for [provider, ..] in library.find(name, least(endpoint_type)).iter().map(Description::names) {
            // Our own plug-in would only be a slower way to the native providers.
            if provider.split(';').any(|layer| layer == "ferrofab") || seen.contains(&provider) {
                continue;
            }
            match terms(library, &provider, endpoint_type) {
                Ok(terms) => {
                    let found = exactly(library, &provider, terms.demands).into_iter();
                    let found = found.filter_map(|each| offer(each, &terms, endpoint_type).ok());
                    offers.extend(narrow(found.collect(), hints)?);
                }
                Err(error) => failure = Some(format!("{provider}: {}", error.message())),
            }
            seen.push(provider);
        }
    }
    if offers.is_empty() {
        let named =
            if names == [""] { "provider".into() } else { format!("provider {:?}", names.join(" or ")) };
        let why = failure.unwrap_or(format!("libfabric has no usable {named} that fits the hints"));
        return Err(Error::new(ErrorKind::Unsupported, why).advise("`fi_info` lists what it has"));
    }
    Ok(offers)
}
