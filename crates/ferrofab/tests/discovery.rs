//! Choosing a provider from hints, settings and the environment.

use std::process::Command;

use ferrofab::{Capabilities, EndpointType, ErrorKind, Hints, discover, open, providers};

/// Hints that the caller's `FERROFAB_PROVIDER` has no say in.
fn any() -> Hints {
    Hints::new().set("provider", "")
}

fn tcp() -> Hints {
    Hints::new().provider("tcp").source("127.0.0.1")
}

#[track_caller]
fn refusal(hints: &Hints, kind: ErrorKind) -> String {
    let error = discover(hints).unwrap_err();
    assert_eq!(error.kind(), kind, "{error}");
    error.message().to_owned()
}

/// Whether this is the child that reruns the calling test with `variables` and no other `FERROFAB_*`.
/// Setting them here would reach the tests on other threads.
#[track_caller]
fn in_child_with(variables: &[(&str, &str)]) -> bool {
    const MARK: &str = "DISCOVERY_TEST_VARIABLES";
    let wanted = format!("{variables:?}");
    if let Ok(given) = std::env::var(MARK) {
        let chosen = given == wanted;
        if chosen {
            println!("{MARK} taken");
        }
        return chosen;
    }
    let mut child = Command::new(std::env::current_exe().unwrap());
    child.args(["--exact", "--nocapture", std::thread::current().name().unwrap()]);
    for (name, _) in std::env::vars_os().filter(|(name, _)| name.as_encoded_bytes().starts_with(b"FERROFAB_"))
    {
        child.env_remove(name);
    }
    let output = child.envs(variables.iter().copied()).env(MARK, wanted).output().unwrap();
    let said = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
    assert!(output.status.success() && said.contains(&format!("{MARK} taken")), "{said}");
    false
}

#[test]
fn offers_come_best_first_and_open_takes_the_best() {
    let hints = any().source("127.0.0.1");
    let usable = providers().into_iter().filter(|provider| hints.ask(&**provider).is_ok());
    let mut offered: Vec<String> = discover(&hints).unwrap().into_iter().map(|info| info.provider).collect();
    offered.dedup();
    assert_eq!(offered, Vec::from_iter(usable.map(|provider| provider.name().to_owned())));
    assert_eq!(open(&hints).unwrap().info().provider, offered[0]);

    let rank = |name| providers().iter().position(|provider| provider.name() == name).unwrap();
    assert!(rank("verbs") < rank("tcp"));
}

#[test]
fn a_word_turns_off_only_what_is_off_by_default() {
    let with = |name, word| open(&Hints::new().provider("tcp").set(name, word)).is_ok();
    assert!(with("resume_timeout", "Off") && with("accept_timeout", "none") && with("port_range", "any"));
    assert!(!with("eager_limit", "off"));
}

#[test]
fn loopback_is_the_last_resort() {
    let offers = discover(&Hints::new().provider("tcp")).unwrap();
    let loopback =
        Vec::from_iter(offers.iter().map(|info| info.address.socket().unwrap().ip().is_loopback()));
    assert!(loopback.is_sorted() && loopback.contains(&true), "{offers:?}");
}

#[test]
fn tcp_serves_where_verbs_cannot() {
    // No RDMA device is called `lo`, whatever the build and the host.
    let hints = any().device("lo").capabilities(Capabilities::REMOTE_COMM | Capabilities::ATOMIC);
    let offers = discover(&hints).unwrap();
    assert!(offers.iter().any(|info| info.provider == "tcp"), "{offers:?}");
    assert!(offers.iter().all(|info| info.provider != "verbs"), "{offers:?}");
    assert!(refusal(&hints.provider("verbs"), ErrorKind::Unsupported).contains("\n  verbs: "));
}

#[test]
fn the_error_says_which_provider_refused_which_hint() {
    let base = || any().source("127.0.0.1").device("lo");
    for (hints, named) in [
        (base().device("eth99"), "device \"eth99\" (it has: lo)"),
        (base().fabric("10.9.9.0/24"), "fabric \"10.9.9.0/24\" (it has: 127.0.0.0/8)"),
        (
            base().capabilities(Capabilities::TAGGED | Capabilities::ONE_SIDED).fabric("127.0.0.0/8"),
            "capability ONE_SIDED",
        ),
        (base().source("203.0.113.7"), "source \"203.0.113.7\""),
    ] {
        let of_tcp = refusal(&hints.provider("tcp"), ErrorKind::Unsupported);
        assert!(of_tcp.lines().any(|line| line.starts_with("  tcp: ") && line.contains(named)), "{of_tcp}");
        assert!(!of_tcp.contains("verbs"), "{of_tcp}");
    }
    let of_all = refusal(&base().device("eth99"), ErrorKind::Unsupported);
    for provider in providers() {
        assert!(of_all.contains(&format!("\n  {}: ", provider.name())), "{of_all}");
    }
}

#[test]
fn an_unknown_provider_is_named_beside_the_known_ones() {
    let message = refusal(&Hints::new().provider("tpc"), ErrorKind::Unsupported);
    assert!(message.contains("\"tpc\"") && !message.contains("FERROFAB_PROVIDER"), "{message}");
    assert!(providers().iter().all(|provider| message.contains(provider.name())), "{message}");
}

#[test]
fn names_are_taken_in_any_case() {
    let hints =
        Hints::new().provider(" TCP\r\n").device("LO").source("LocalHost").endpoint_type(EndpointType::Msg);
    let best = discover(&hints.set("Eager-Limit", "2 KIB")).unwrap().remove(0);
    assert_eq!((&*best.provider, &*best.device, best.attributes.max_eager), ("tcp", "lo", 2048));
}

#[test]
fn a_misspelt_setting_is_refused_by_name() {
    for typed in ["eager_limt", "tcp_socket_bufer"] {
        assert!(refusal(&tcp().set(typed, "1k"), ErrorKind::InvalidArgument).contains(typed));
    }
    // One program may tune every provider, and run on any.
    let others = providers().into_iter().flat_map(|provider| provider.settings());
    let hints = others.fold(tcp(), |hints, setting| hints.set(setting.name, setting.default));
    discover(&hints.set("verbs_port", "1")).unwrap();
}

#[test]
fn a_misspelt_job_key_is_refused_however_a_provider_is_asked() {
    let refused_by_all = |hints: Hints, meant: &str| {
        for provider in providers() {
            let error = hints.ask(&*provider).unwrap_err();
            assert!(error.kind() == ErrorKind::InvalidArgument && error.message().contains(meant), "{error}");
        }
    };
    refused_by_all(tcp().set("jobkey", "secret"), "name it job_key,");
    if in_child_with(&[("FERROFAB_JOB_KEYFILE", "/dev/null")]) {
        refused_by_all(tcp(), "name it FERROFAB_JOB_KEY_FILE,");
        assert!(refusal(&any(), ErrorKind::InvalidArgument).contains("FERROFAB_JOB_KEYFILE"));
    }
}

#[test]
fn a_bad_value_ends_discovery_and_does_not_fall_back() {
    let message =
        refusal(&any().source("127.0.0.1").set("tcp_socket_buffer", "roomy"), ErrorKind::InvalidArgument);
    assert!(message.contains("FERROFAB_TCP_SOCKET_BUFFER") && message.contains("\"roomy\""), "{message}");
}

#[test]
fn the_environment_picks_the_provider_unless_the_program_does() {
    let local = || Hints::new().source("127.0.0.1");
    if in_child_with(&[("FERROFAB_PROVIDER", " Tcp\r\n")]) {
        assert!(discover(&local()).unwrap().iter().all(|info| info.provider == "tcp"));
        assert!(!refusal(&local().device("eth99"), ErrorKind::Unsupported).contains("verbs"));
    }
    if in_child_with(&[("FERROFAB_PROVIDER", "tpc")]) {
        assert!(refusal(&local(), ErrorKind::Unsupported).contains("\"tpc\" (from FERROFAB_PROVIDER)"));
        assert_eq!(discover(&tcp()).unwrap()[0].provider, "tcp");
        assert_eq!(discover(&local().set("provider", "tcp")).unwrap()[0].provider, "tcp");
    }
    if in_child_with(&[("FERROFAB_PROVIDER", "")]) {
        assert_eq!(discover(&local()).unwrap().len(), discover(&any().source("127.0.0.1")).unwrap().len());
    }
}

#[test]
fn the_environment_wins_over_a_default_and_code_over_both() {
    let depth = |hints: Hints| discover(&hints).unwrap()[0].attributes.transmit_depth;
    if in_child_with(&[("FERROFAB_TRANSMIT_DEPTH", " 2K\r\n")]) {
        assert_eq!([depth(tcp()), depth(tcp().set("transmit_depth", 7))], [2048, 7]);
    }
    if in_child_with(&[("FERROFAB_TRANSMIT_DEPTH", "")]) {
        assert_eq!(depth(tcp()), depth(tcp().set("transmit_depth", "")));
    }
    if in_child_with(&[("FERROFAB_TRANSMIT_DEPTH", "deep")]) {
        assert!(refusal(&tcp(), ErrorKind::InvalidArgument).contains("FERROFAB_TRANSMIT_DEPTH"));
        assert_eq!(depth(tcp().set("transmit_depth", 7)), 7);
    }
    if in_child_with(&[("FERROFAB_TCP_INTERFACE", "LO")]) {
        assert!(discover(&Hints::new().provider("tcp")).unwrap().iter().all(|info| info.device == "lo"));
    }
}
