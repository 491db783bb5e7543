//! Links that resume and spread, between two network namespaces with two shaped cables.

mod cables;
mod resets;

use std::time::{Duration, Instant};

use fabtest::Pattern;
use ferrofab::Operation;

use crate::Role;
use crate::host::{Host, SOURCE, Settings, success};
use crate::network::{run, wait_until_up};
use crate::peers::{self, Echo, LARGE, LARGEST, Route};
use crate::process::{self, Process};

pub const SCENARIOS: &[Role] = &[
    ("network_rails_share_the_load", cables::share_the_load),
    ("network_rails_fail_over", cables::fail_over),
    ("network_flows_add_up", cables::flows_add_up),
    ("network_resets_lose_nothing", resets::lose_nothing),
    ("network_resumption_has_limits", resets::has_limits),
];

/// The cables have these names at both ends. Their networks are set aside for documentation.
const CABLES: [(&str, &str); 2] = [("cable0", "198.51.100"), ("cable1", "203.0.113")];

/// The other namespace.
struct Far {
    _host: Process,
    namespace: String,
}

impl Far {
    /// `None` if the scenario has run in namespaces of its own already.
    fn lay() -> Option<Self> {
        if !crate::local::confine::is_isolated() {
            return None;
        }
        let mut host = Process::start(&mut process::command(&["unshare", "--net"], "far_host"));
        host.line();
        let far = Self { namespace: format!("--net=/proc/{}/ns/net", host.id()), _host: host };
        for (name, network) in CABLES {
            run(&[], &format!("ip link add {name} type veth peer name {name} netns {}", far._host.id()));
            for (wrapper, end) in [(&[][..], 1), (&far.there(), 2)] {
                run(wrapper, &format!("ip address add {network}.{end}/24 dev {name}"));
                run(wrapper, &format!("ip link set {name} up"));
            }
        }
        CABLES
            .iter()
            .for_each(|(name, _)| [&[][..], &far.there()].iter().for_each(|it| wait_until_up(it, name)));
        // SAFETY: a scenario has one thread so far.
        unsafe { std::env::set_var(SOURCE, format!("{}.1", CABLES[0].1)) };
        Some(far)
    }

    fn there(&self) -> [&str; 2] {
        ["nsenter", &self.namespace]
    }

    /// Limits each cable, both ways, to so many Mbit/s.
    fn shape(&self, rates: [u32; 2]) {
        for ((name, _), rate) in CABLES.into_iter().zip(rates) {
            let shaper =
                format!("tc qdisc replace dev {name} root tbf rate {rate}mbit burst 128k latency 100ms");
            [&[][..], &self.there()].iter().for_each(|wrapper| _ = run(wrapper, &shaper));
        }
    }

    /// A host here and an echo there, with the same settings.
    fn pair(&self, settings: Settings) -> (Host, Echo, Route) {
        let mut echo = peers::command(&self.there(), "echo", settings);
        let echo = Echo::from(echo.env(SOURCE, format!("{}.2", CABLES[0].1)).arg(LARGEST.to_string()));
        let host = Host::open(settings);
        let route = Route::open(&host, &echo);
        route.round_trip(100);
        (host, echo, route)
    }
}

/// Writes `count` long blocks into the echo's window, two at a time, and reads the last back. `between` is called after
/// each. Returns the Mbit/s, and the longest wait for a block.
fn transfer(route: &Route, count: u64, mut between: impl FnMut(u64)) -> (f64, Duration) {
    let mut blocks = Vec::from_iter((0..2).map(|seed| Pattern::new(seed).bytes(LARGE).into()));
    let (start, mut last, mut longest) = (Instant::now(), Instant::now(), Duration::ZERO);
    for number in 0..count + 1 {
        if let Some(block) = blocks.pop().filter(|_| number < count) {
            route.endpoint.write(block, &route.at_window().context(number)).unwrap();
        }
        if number > 0 {
            let done = success(&route.queue);
            assert_eq!((done.operation, done.context), (Operation::Write, number - 1));
            longest = longest.max(std::mem::replace(&mut last, Instant::now()).elapsed());
            blocks.push(done.memory);
            between(number);
        }
    }
    let rate = (8 * count * LARGE as u64) as f64 / start.elapsed().as_secs_f64() / 1e6;
    route.endpoint.read(vec![0; LARGE].into(), LARGE, &route.at_window()).unwrap();
    assert!(
        success(&route.queue).bytes() == Pattern::new(count % 2).bytes(LARGE),
        "the window has wrong bytes"
    );
    (rate, longest)
}

/// Only a soak has the machine to itself, and so holds a figure to its target.
#[track_caller]
fn figure(is_met: bool, text: String) {
    println!("{text}");
    assert!(is_met || crate::scaled(false, true, true), "{text}");
}
