//! What people type, and the exit status that they get.

use serde_json::json;

use crate::support::{Running, command, run};

#[test]
fn the_first_command_passes_on_each_usable_provider() {
    let usable = run("info --json").exited(0).objects().into_iter().filter(|it| it["usable"] == true);
    // ofi runs only on request.
    let usable: Vec<_> = usable.map(|it| it["provider"].clone()).filter(|name| name != "ofi").collect();
    let ended = run("shared_ctx --ep-count 8 --json").exited(0);
    assert!(usable.contains(&json!("tcp")));
    let passed = |it| json!({"test": "shared_ctx", "provider": it, "endpoint": "rdm", "status": "passed"});
    assert_eq!(ended.objects(), usable.iter().map(passed).collect::<Vec<_>>());
}

#[test]
fn shared_ctx_takes_its_flags() {
    for flags in
        ["--no-tx-shared-ctx", "--no-rx-shared-ctx -S 0,1MiB", "--no-tx-shared-ctx --no-rx-shared-ctx -I 3"]
    {
        run(&format!("shared_ctx -p tcp -e msg --ep-count 3 {flags}"))
            .exited(0)
            .said("shared_ctx on tcp (msg)");
    }
}

#[test]
fn names_and_sizes_are_taken_in_any_form() {
    let ended = run("FI_RDM-Tagged_BW -p TCP -e RDM -d LO -S 4096,4k,1MiB -I 10 -W 5 --json").exited(0);
    assert_eq!(ended.column("size"), [4096, 4096, 1 << 20]);
    assert_eq!(ended.column("test")[0], "rdm_tagged_bw");
    assert_eq!(ended.column("provider")[0], "tcp");
}

#[test]
fn the_environment_picks_the_provider_unless_a_flag_does() {
    let with = |line, name| Running::start(command(line).env("FERROFAB_PROVIDER", name)).wait();
    assert_eq!(with("rdm --json", "Tcp\r").exited(0).column("provider"), ["tcp"]);
    assert_eq!(with("rdm --json -p tcp", "verbs").exited(0).column("provider"), ["tcp"]);
}

#[test]
fn bad_usage_exits_2_and_names_the_cause() {
    for (line, cause) in [
        ("", "Usage:"),
        ("shard_ctx", "(is it shared_ctx?)"),
        ("shared_ctx --bogus", "--bogus"),
        ("shared_ctx --ep-count 0", "at least 1"),
        ("shared_ctx -e stream", "msg, rdm and dgram"),
        ("shared_ctx -p tpc", "no provider is named \"tpc\""),
        ("shared_ctx -P 4000", "needs a host"),
        ("shared_ctx 127.0.0.1 --server", "takes no host"),
        ("shared_ctx 127.0.0.1:99999", "127.0.0.1:99999"),
        ("msg_bw -e rdm", "msg_bw cannot run on rdm endpoints"),
        ("msg_bw -S 4x", "such as 4096, 4k or 1MiB"),
        ("msg_bw --traffic http", "mpi and rpc"),
        ("msg_bw -I 0", "at least 1"),
        ("msg_bw --timeout 0", "more than zero"),
        ("msg_bw --pin-core 0,1023", "may not run on [1023]"),
        ("run nothing_like_it", "no test matches"),
        ("run --junit /dev/null/report.xml", "--junit"),
        ("info tcp", "unexpected argument"),
    ] {
        assert_eq!(run(line).exited(2).said(cause).out, "", "{line}");
    }
}

#[test]
fn a_bad_setting_is_bad_usage() {
    for line in ["rdm", "info"] {
        let ended = Running::start(command(line).env("FERROFAB_EAGER_LIMIT", "lots")).wait();
        ended.exited(2).said("FERROFAB_EAGER_LIMIT");
    }
}

#[test]
fn what_no_provider_can_do_exits_61() {
    let ended = run("shared_ctx -p tcp -d nowhere0 --json").exited(61).said("nowhere0");
    assert_eq!(ended.column("status"), ["unsupported"]);
    run("run -p tcp -d nowhere0").exited(61).said("tcp is unusable");
    run("info -d nowhere0").exited(61).said("tcp: unusable");
}

#[test]
fn list_shows_every_case() {
    let names: Vec<_> = fabtest::cases().iter().map(fabtest::Case::name).collect();
    assert_eq!(run("LIST --json").exited(0).column("test"), names);
    assert_eq!(run("list").exited(0).out.lines().count(), names.len());
    assert_eq!(run("list Tagged*pong,msg_bw --json").column("test"), ["msg_bw", "rdm_tagged_pingpong"]);
}

#[test]
fn info_shows_settings_and_hides_the_key() {
    for line in ["info -p tcp", "info -p tcp --json"] {
        let settings = [("FERROFAB_JOB_KEY", "open sesame"), ("FERROFAB_EAGER_LIMIT", "3000")];
        let ended = Running::start(command(line).envs(settings)).wait().exited(0);
        assert!(!ended.said("SHARED_RECEIVE").said("3000").said("(hidden)").out.contains("sesame"));
    }
}

#[test]
fn a_misspelt_job_key_is_refused_without_showing_it() {
    for line in ["rdm -p tcp", "info"] {
        let ended = Running::start(command(line).env("FERROFAB_JOBKEY", "open sesame")).wait().exited(2);
        let ended = ended.said("FERROFAB_JOBKEY is no setting").said("name it FERROFAB_JOB_KEY,");
        assert!(!ended.out.contains("sesame") && !ended.err.contains("sesame"));
    }
}

#[test]
fn another_misspelt_variable_gets_one_warning_and_shows_in_info() {
    let with = |line| Running::start(command(line).env("ferrofab_port_range", "1-9")).wait().exited(0);
    let warning = "ferrofab_port_range is no setting, and is ignored (the nearest is FERROFAB_PORT_RANGE)";
    assert_eq!(with("rdm -p tcp").err.matches(warning).count(), 1);
    assert!(with("info -p tcp").out.contains(warning));
    let listed = json!([{"name": "ferrofab_port_range", "nearest": "FERROFAB_PORT_RANGE"}]);
    assert_eq!(with("info -p tcp --json").column("unknown_variables"), [listed]);
}
