//! The ports that listeners choose from, for hosts behind a firewall.

use ferrofab_core::settings::Value;
use ferrofab_core::{Address, Error, ErrorKind, Result};

/// Both ends are included.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct PortRange {
    first: u16,
    last: u16,
}

/// `20100-20140`, also with spaces or as other tools write it, or one port.
impl Value for PortRange {
    fn parse(text: &str) -> Result<Self, String> {
        let text = text.trim();
        let separators = ["-", "\u{2013}", ":", "..=", "..", " ", "\t"];
        let (first, last) = separators.iter().find_map(|each| text.split_once(each)).unwrap_or((text, text));
        match [first, last].map(|end| end.trim().parse::<u16>()) {
            [Ok(first @ 1..), Ok(last)] if first <= last => Ok(Self { first, last }),
            [Ok(first), Ok(last @ 1..)] if first > last => {
                Err(format!("{text:?} runs backwards; write {last}-{first}"))
            }
            _ => Err(format!("{text:?} is not a range of ports from 1 to 65535, such as 20100-20140")),
        }
    }
}

/// Has `listen` take `address`, or if that leaves the port open, a free one of `range`. The search starts at a `random`
/// port, so that the processes of a host do not all try the same ones.
pub(crate) fn listen_within(
    range: Option<PortRange>,
    address: &Address,
    random: u64,
    mut listen: impl FnMut(&Address) -> Result<Address>,
) -> Result<Address> {
    let open = address.socket().filter(|socket| socket.port() == 0);
    let Some((PortRange { first, last }, mut socket)) = range.zip(open) else { return listen(address) };
    let start = first + (random % (u64::from(last - first) + 1)) as u16;
    for port in (start..=last).chain(first..start) {
        socket.set_port(port);
        match listen(&socket.into()) {
            Err(error) if error.kind() == ErrorKind::InUse => {}
            outcome => return outcome,
        }
    }
    let why = format!("every port of port_range ({first}-{last}) is in use at {}", socket.ip());
    Err(Error::new(ErrorKind::InUse, why).advise("allow one for each RDM endpoint and listener of the host"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_range_is_read_as_people_type_it() {
        for text in
            ["20-40", " 20 - 40\r\n", "20\u{2013}40", "20:40", "20..40", "20..=40", "20  40", "20\t40"]
        {
            assert_eq!(PortRange::parse(text), Ok(PortRange { first: 20, last: 40 }), "{text:?}");
        }
        assert_eq!(PortRange::parse("65535"), Ok(PortRange { first: 65535, last: 65535 }));
        assert!(PortRange::parse("40-20").unwrap_err().contains("write 20-40"));
        for text in ["0-40", "20-", "-40", "20-65536", "20,40", "20-30-40", "high"] {
            assert!(PortRange::parse(text).unwrap_err().contains("such as 20100-20140"), "{text:?}");
        }
    }

    #[test]
    fn each_port_is_tried_once_wherever_the_search_starts() {
        let any = Address::from(std::net::SocketAddr::from(([127, 0, 0, 1], 0)));
        for random in [0, 1, 2, u64::MAX] {
            let mut tried = Vec::new();
            let outcome =
                listen_within(Some(PortRange { first: 65533, last: 65535 }), &any, random, |address| {
                    tried.extend(address.socket().map(|socket| socket.port()));
                    Err(Error::new(ErrorKind::InUse, "taken"))
                });
            tried.sort_unstable();
            assert_eq!(tried, [65533, 65534, 65535]);
            assert!(outcome.unwrap_err().message().contains("port_range (65533-65535)"));
        }
    }
}
