//! The interfaces that the default routes leave by.

/// Their names, best first: IPv4's before IPv6's, and each by metric. There are none without `/proc`.
pub(crate) fn default_interfaces() -> Vec<String> {
    // A thread may have a network namespace of its own.
    let read = |table| std::fs::read_to_string(format!("/proc/thread-self/net/{table}")).unwrap_or_default();
    [defaults_in(&read("route"), ipv4_default), defaults_in(&read("ipv6_route"), ipv6_default)].concat()
}

/// A default route's metric and interface.
type Route = (u32, String);

fn defaults_in(table: &str, default: fn(&[&str]) -> Option<Route>) -> Vec<String> {
    let mut routes: Vec<Route> =
        table.lines().filter_map(|row| default(&Vec::from_iter(row.split_whitespace()))).collect();
    routes.sort_by_key(|(metric, _)| *metric);
    routes.into_iter().map(|(_, name)| name).collect()
}

fn ipv4_default(columns: &[&str]) -> Option<Route> {
    let [name, _destination, _gateway, flags, _, _, metric, "00000000", ..] = *columns else { return None };
    delivers(flags).then_some((metric.parse().ok()?, name.into()))
}

fn ipv6_default(columns: &[&str]) -> Option<Route> {
    let [_destination, "00", _, _, _gateway, metric, _, _, flags, name] = *columns else { return None };
    delivers(flags).then_some((u32::from_str_radix(metric, 16).ok()?, name.into()))
}

fn delivers(flags: &str) -> bool {
    u32::from_str_radix(flags, 16).is_ok_and(|flags| flags & u32::from(libc::RTF_REJECT) == 0)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_default_routes_count_and_the_lowest_metric_is_first() {
        let ipv4 = "Iface Destination Gateway Flags RefCnt Use Metric Mask MTU Window IRTT\n\
            wlan0 00000000 016433C6 0003 0 0 600 00000000 0 0 0\n\
            tun0 00000000 00000000 0001 0 0 0 00000080 0 0 0\n\
            * 00000000 00000000 0201 0 0 5 00000000 0 0 0\n\
            eth0 00000000 010200C0 0003 0 0 90 00000000 0 0 0\n";
        assert_eq!(defaults_in(ipv4, ipv4_default), ["eth0", "wlan0"]);

        let any = "0".repeat(32);
        let row = |prefix, metric, flags, name| {
            format!("{any} {prefix} {any} 00 {any} {metric} 1 0 {flags} {name}\n")
        };
        let ipv6 = [
            row("00", "00000400", "00000003", "eth1"),
            row("40", "00000001", "00000001", "docker0"),
            row("00", "000000ff", "00000003", "eth0"),
            row("00", "ffffffff", "00200200", "lo"),
        ];
        assert_eq!(defaults_in(&ipv6.concat(), ipv6_default), ["eth0", "eth1"]);
    }
}
