//! What a provider offers, and how hints narrow it.

use ferrofab_core::{Capabilities, EndpointConfig, EndpointType, ErrorKind, Hints, Info};

use crate::{Outcome, Side};

pub fn offers(side: &Side) -> Outcome {
    let name = side.provider.name();
    ensure!(!name.is_empty() && name == name.to_lowercase(), "the name {name:?} is not in lower case");
    let offers = side.hints.ask(&*side.provider)?;
    for info in &offers {
        let limits = &info.attributes;
        ensure!(side.provider.answers_to(&info.provider), "{name} made the offer {info:?}");
        ensure!(!info.device.is_empty() && !info.fabric.is_empty(), "{info:?} names no device or no fabric");
        ensure!(!info.endpoint_types.is_empty(), "{info:?} has no endpoint type");
        let reach = Capabilities::LOCAL_COMM | Capabilities::REMOTE_COMM;
        ensure!(info.capabilities.intersects(reach), "{info:?} reaches nobody");
        ensure!(limits.max_inject.max(limits.max_eager) <= limits.max_message, "{limits:?}");
        ensure!(limits.transmit_depth.min(limits.receive_depth).min(limits.max_parts) > 0, "{limits:?}");
        ensure!(limits.max_atomic >= 8 || !info.capabilities.contains(Capabilities::ATOMIC), "{limits:?}");
    }

    let facts = |info: &Info| (format!("{info:?}"), info.capabilities, info.attributes.clone());
    ensure_eq!(facts(side.fabric.info()), facts(&side.info));
    ensure_eq!(facts(side.domain.info()), facts(&side.info));
    let again = side.hints.ask(&*side.provider)?;
    ensure_eq!(Vec::from_iter(again.iter().map(facts)), Vec::from_iter(offers.iter().map(facts)));
    Ok(())
}

pub fn hints(side: &Side) -> Outcome {
    let all = side.hints.ask(&*side.provider)?;
    // A hint keeps the offers that fit it, and is refused by name if there are none.
    let check = |hints: Hints, named: &str, fits: &dyn Fn(&Info) -> bool| -> Outcome {
        let expected = all.iter().filter(|info| fits(info)).count();
        if expected == 0 {
            let error = ensure_err!(hints.ask(&*side.provider), ErrorKind::Unsupported);
            ensure!(error.message().contains(named), "{error} does not name {named}");
        } else {
            let found = hints.ask(&*side.provider)?;
            ensure!(found.len() == expected && found.iter().all(fits), "asking for {named} gave {found:?}");
        }
        Ok(())
    };
    let (base, Info { device, fabric, .. }) = (|| side.hints.clone(), &side.info);
    check(base().device(format!(" {} ", device.to_uppercase())), device, &|info| info.device == *device)?;
    check(base().fabric(fabric.to_uppercase()), fabric, &|info| info.fabric == *fabric)?;
    check(base().device("no-such-device"), "no-such-device", &|_| false)?;
    check(base().fabric("no-such-fabric"), "no-such-fabric", &|_| false)?;
    for wanted in [EndpointType::Msg, EndpointType::Rdm] {
        let fits = |info: &Info| info.endpoint_types.contains(&wanted);
        check(base().endpoint_type(wanted), &wanted.to_string(), &fits)?;
    }
    for (name, wanted) in Capabilities::all().iter_names() {
        let hints = base().capabilities(side.hints.capabilities | wanted);
        check(hints, name, &|info| info.capabilities.contains(wanted))?;
    }
    Ok(())
}

pub fn source(side: &Side) -> Outcome {
    let open = |info: &Info| {
        let domain = info.open()?.domain()?;
        domain.endpoint(&EndpointConfig::rdm(&domain.address_vector()?, &domain.completion_queue()?))
    };
    let (first, second) = (open(&side.info)?, open(&side.info)?);
    let address = first.address()?;
    ensure!(address != second.address()?, "two endpoints are both at {address}");
    let Some(socket) = address.socket() else { return Ok(()) };
    ensure!(socket.port() != 0 && !socket.ip().is_unspecified(), "no peer can reach {address}");

    let asked = side.hints.clone().source(socket.to_string()).ask(&*side.provider)?.remove(0);
    ensure_eq!(asked.address, address);
    ensure_err!(open(&asked), ErrorKind::InUse);

    let mut routed = side.hints.clone().destination(socket.to_string());
    routed.source = None;
    let routed = routed.ask(&*side.provider)?.remove(0).address.socket();
    ensure_eq!(routed.map(|own| (own.ip(), own.port())), Some((socket.ip(), 0)));
    Ok(())
}
