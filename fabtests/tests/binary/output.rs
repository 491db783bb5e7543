//! What runs print: measurements, summaries, JSON and JUnit.

use std::path::PathBuf;

use crate::support::{Running, against, command, failure_of_version_1, run};

fn scratch(name: &str) -> PathBuf {
    std::env::temp_dir().join(format!("fabtest-{}-{name}", std::process::id()))
}

/// Runs `body` with the path of a report, and returns the report too.
fn with_report<T>(name: &str, body: impl FnOnce(&str) -> T) -> (T, String) {
    let path = scratch(name);
    let ended = body(path.to_str().unwrap());
    let report = std::fs::read_to_string(&path).unwrap();
    std::fs::remove_file(path).unwrap();
    (ended, report)
}

#[test]
fn every_benchmark_measures_each_size() {
    for test in [
        "msg_pingpong",
        "msg_bw",
        "rdm_pingpong",
        "rdm_tagged_pingpong",
        "rdm_tagged_bw",
        "rdm_tagged_bw --owned-buffers",
        "rdm_tagged_bw -v",
        "rdm_tagged_bw --traffic rpc",
        "rdm_tagged_bw --traffic rpc -v",
        "rdm_tagged_pingpong --traffic rpc",
        "msg_bw --traffic rpc",
        "rdm_cntr_pingpong",
        "rdm_bw_mt -n 1",
        "rma_pingpong",
        "rma_bw",
        "rma_bw -o read -e msg",
        "rma_bw -o writedata",
    ] {
        let ended = run(&format!("{test} -p tcp -S 0,8,9k,128k -I 12 -W 4 --json")).exited(0);
        assert_eq!(ended.column("size"), [0, 8, 9 << 10, 128 << 10], "{test}");
        assert_eq!(ended.column("iterations"), [12; 4], "{test}");
        assert_eq!(ended.column("status"), ["passed"; 4], "{test}");
        assert!(ended.column("usec_per_xfer").iter().all(|time| time.as_f64().unwrap() > 0.0), "{test}");
    }
}

#[test]
fn a_benchmark_sweeps_the_sizes_unless_told_one() {
    let sizes = run("rdm_pingpong -p tcp -I 1 --json").exited(0).column("size");
    assert_eq!(sizes, (3..=22).map(|power| 1 << power).collect::<Vec<_>>());
}

#[test]
fn a_window_may_be_deeper_than_the_transmit_context() {
    for traffic in ["mpi", "rpc"] {
        let mut deep =
            command(&format!("rdm_tagged_bw -p tcp -S 8,100k -I 100 -W 50 -v --traffic {traffic}"));
        Running::start(deep.env("FERROFAB_TRANSMIT_DEPTH", "8")).wait().exited(0).said("usec/xfer");
    }
}

#[test]
fn percentiles_come_on_request() {
    let line = "rdm_pingpong -p tcp -S 8 -I 50 --json";
    assert!(run(line).exited(0).column("usec_p50")[0].is_null());
    let object = run(&format!("{line} --percentiles")).exited(0).objects().remove(0);
    let times = ["usec_p50", "usec_p99", "usec_p999", "usec_max"].map(|name| object[name].as_f64().unwrap());
    assert!(times[0] > 0.0 && times.is_sorted(), "{times:?}");
}

#[test]
fn a_run_ends_with_its_counts_and_reports_each_case() {
    let (ended, report) =
        with_report("passed.xml", |path| run(&format!("run --exact rdm,shared_ctx -p tcp --junit {path}")));
    assert_eq!(ended.exited(0).out.lines().last(), Some("3 passed, 0 failed, 0 skipped"));
    let report = roxmltree::Document::parse(&report).unwrap();
    assert_eq!(report.root_element().attribute("tests"), Some("3"));
    let cases = report.descendants().filter(|node| node.has_tag_name("testcase"));
    let cases: Vec<_> =
        cases.map(|it| [it.attribute("classname").unwrap(), it.attribute("name").unwrap()]).collect();
    assert_eq!(cases, [["tcp.rdm", "rdm"], ["tcp.rdm", "shared_ctx"], ["tcp.msg", "shared_ctx"]]);

    let ended = run("run shared_ctx --exact -e msg -p tcp --json").exited(0);
    assert_eq!(ended.column("endpoint"), ["msg"]);
    assert_eq!(ended.err, "1 passed, 0 failed, 0 skipped\n");
}

#[test]
fn a_peers_words_stay_text_everywhere() {
    let reply = || failure_of_version_1("Cause", "<a b=\"c\">&]]>\u{1b}[2J\u{0}\n9 passed é");
    let shown = r#"server: <a b="c">&]]>\u{1b}[2J\0\n9 passed é"#;

    let (ended, report) =
        with_report("failed.xml", |path| against(&format!("run -p tcp --junit {path} --exact rdm"), reply()));
    let ended = ended.exited(1).said(shown).said("to repeat it: fabtest run --exact rdm 127.0.0.1:");
    assert_eq!(ended.out.lines().last(), Some("0 passed, 1 failed, 0 skipped"));
    let report = roxmltree::Document::parse(&report).unwrap();
    let failure = report.descendants().find(|node| node.has_tag_name("failure")).unwrap();
    assert_eq!(failure.attribute("message"), Some(shown));

    let ended = against("rdm -p tcp --json", reply()).exited(1);
    assert_eq!((ended.column("status"), ended.column("reason")), (vec!["failed".into()], vec![shown.into()]));
}

#[test]
fn a_run_of_nothing_but_skips_is_unsupported() {
    let ended = against("run -p tcp --exact rdm", failure_of_version_1("Unclaimed", "no such thing here"));
    ended.exited(61).said("server: no such thing here").said("0 passed, 0 failed, 1 skipped");
}

#[test]
fn a_reader_that_leaves_ends_the_run_quietly() {
    let mut running =
        Running::start(&mut command(&format!("rdm_pingpong -p tcp -I 9 -S {}8", "8,".repeat(20_000))));
    running.line();
    drop(running.0.stdout.take());
    assert_eq!(running.wait().exited(1).err, "");
}
