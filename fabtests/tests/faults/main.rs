//! Faults that need processes, namespaces or resource limits.
//!
//! Each scenario runs in a process of its own, and so do its peers: this program runs itself for both.
//! `FERROFAB_PROVIDER` names the provider. Without it, every provider that works on loopback is tried.

mod fork;
mod host;
mod hosts;
mod job;
mod keys;
mod load;
mod local;
mod network;
mod parting;
mod peers;
mod process;
mod rails;
mod rdma;
mod resources;
mod signals;
mod strangers;

use std::env;
use std::process::{ExitCode, Stdio};

use ferrofab::{EndpointType, Hints};
use libtest_mimic::{Arguments, Failed, Trial};

/// What a process runs. It fails by panicking.
type Role = (&'static str, fn());

const SCENARIOS: &[Role] = &[
    ("verbs_under_auto", rdma::each_peer_is_reached_by_the_best_way_that_it_has),
    ("verbs_fails_under_auto", rdma::tcp_serves_where_verbs_fails),
    ("verbs_rma_under_auto", rdma::rma_needs_no_progress_of_a_remote_owner),
    ("stopped", signals::stopped),
    ("network_drops", network::drops_everything),
    ("killed", signals::killed),
    ("flood", load::flood),
    ("churn", load::churn),
    ("crowd", load::crowd),
    ("tcp_peer_cost", load::peer_cost),
    ("no_descriptors", resources::no_descriptors),
    ("more_peers_than_descriptors", resources::more_peers_than_descriptors),
    ("sends_outlast_their_sender", parting::sends_outlast_their_sender),
    ("little_locked_memory", resources::little_locked_memory),
    ("junk", strangers::junk),
    ("idle_strangers", strangers::idle),
    ("idle_strangers_take_all_descriptors", strangers::idle_with_few_descriptors),
    ("fork", fork::fork),
    ("forget", fork::forget),
    ("job_key_from_environment", keys::from_environment),
];

const PEERS: &[Role] = &[
    ("echo", peers::echo),
    ("clients", peers::clients),
    ("flooder", load::flooder),
    ("mirrors", resources::mirrors),
    ("parting_sender", parting::sender),
    ("idlers", strangers::idlers),
    ("near_host", network::near_host),
    ("far_host", network::far_host),
];

/// Picks the count for this run: a soak, an ordinary run, or the slow guest.
fn scaled<T>(full: T, ordinary: T, guest: T) -> T {
    if env::var("FERROFAB_TEST_SCALE").is_ok_and(|scale| scale.eq_ignore_ascii_case("full")) {
        full
    } else if env::var_os("FERROFAB_TEST_GUEST").is_some() {
        guest
    } else {
        ordinary
    }
}

/// A machine may lack what a scenario needs, but CI's must not.
fn not_run(why: &str) {
    assert!(env::var_os("CI").is_none(), "{why}");
    println!("NOT RUN: {why}");
}

/// Whether a scenario means anything on that provider and endpoint type.
fn applies(scenario: &str, provider: &str, endpoint_type: EndpointType) -> bool {
    let rdm_only = [
        "local_spinners_share_a_core",
        "local_suite_confined",
        "local_recalled_loan",
        "local_many_loans",
        "auto_is_first",
        "tcp_peer_cost",
        "more_peers_than_descriptors",
    ]
    .contains(&scenario)
        || scenario.starts_with("verbs_")
        || hosts::WITHOUT_ENDPOINT_TYPE.contains(&scenario)
        || job::SCENARIOS.iter().any(|(name, _)| *name == scenario);
    let fits = match scenario.split('_').next() {
        Some("local") => ["shm", "auto"].contains(&provider),
        // shm crosses no network, and Soft-RoCE no namespace: the verbs crate drops packets itself.
        Some("network") => ["tcp", "auto"].contains(&provider),
        Some(only @ ("auto" | "tcp" | "verbs")) => provider == only,
        _ => true,
    };
    // Below the engine, neither the provider nor the endpoint type changes much.
    let is_sampled = !rails::SCENARIOS.iter().any(|(name, _)| *name == scenario)
        || (provider == "tcp") == (endpoint_type == EndpointType::Msg);
    fits && is_sampled && (!rdm_only || endpoint_type == EndpointType::Rdm)
}

fn providers() -> Vec<String> {
    let named = env::var(host::PROVIDER).unwrap_or_default().trim().to_ascii_lowercase();
    if !named.is_empty() {
        return vec![named];
    }
    let usable =
        |name: &&str| ferrofab::discover(&Hints::new().provider(*name).source(host::LOOPBACK)).is_ok();
    ["tcp", "shm", "auto"].into_iter().filter(usable).map(String::from).collect()
}

fn run(label: &str, scenario: &str, provider: &str, endpoint_type: EndpointType) -> Result<(), Failed> {
    let mut command = process::command(&[], scenario);
    command.env(host::PROVIDER, provider).env(host::ENDPOINT_TYPE, endpoint_type.to_string());
    let output = command.stdin(Stdio::null()).output()?;
    let figures = String::from_utf8_lossy(&output.stdout);
    print!("{}", figures.lines().map(|line| format!("    {label}: {line}\n")).collect::<String>());
    if output.status.success() {
        return Ok(());
    }
    let log = String::from_utf8_lossy(&output.stderr);
    let lines: Vec<_> = log.lines().collect();
    Err(format!("{}\n{}", output.status, lines[lines.len().saturating_sub(60)..].join("\n")).into())
}

fn main() -> ExitCode {
    if let Ok(name) = env::var(process::ROLE) {
        let (_, role) = [
            SCENARIOS,
            PEERS,
            local::SCENARIOS,
            local::PEERS,
            job::SCENARIOS,
            job::PEERS,
            hosts::SCENARIOS,
            hosts::PEERS,
            rails::SCENARIOS,
        ]
        .into_iter()
        .flatten()
        .find(|role| role.0 == name)
        .expect("a known role");
        process::prepare();
        role();
        return ExitCode::SUCCESS;
    }
    let mut trials = Vec::new();
    let providers = providers();
    for (scenario, _) in SCENARIOS
        .iter()
        .chain(local::SCENARIOS)
        .chain(job::SCENARIOS)
        .chain(hosts::SCENARIOS)
        .chain(rails::SCENARIOS)
    {
        for provider in &providers {
            for endpoint_type in [EndpointType::Rdm, EndpointType::Msg]
                .into_iter()
                .filter(|each| applies(scenario, provider, *each))
            {
                let (label, provider) =
                    (format!("{provider}::{scenario}::{endpoint_type}"), provider.clone());
                trials.push(Trial::test(label.clone(), move || {
                    run(&label, scenario, &provider, endpoint_type)
                }));
            }
        }
    }
    let mut arguments = Arguments::from_args();
    // At the smaller scales, most scenarios spend their time waiting for a deadline.
    arguments.test_threads.get_or_insert(scaled(2, 8, 3));
    libtest_mimic::run(&arguments, trials).exit_code()
}
