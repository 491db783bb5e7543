//! The JUnit report, which CI systems read.

use quick_xml::escape::escape;

use super::report::{Record, tally};
use crate::Verdict;
use crate::harness::failure::printable;

/// XML 1.0 has no way to write most control characters, even escaped.
fn text(text: &str) -> String {
    escape(printable(text)).into_owned()
}

fn totals(records: &[Record]) -> String {
    let [_, failed, skipped, known] = tally(records);
    let skipped = skipped + known;
    let time = records.iter().map(|record| record.time).sum::<std::time::Duration>().as_secs_f64();
    format!(
        r#"tests="{}" failures="{failed}" errors="0" skipped="{skipped}" time="{time:.3}""#,
        records.len()
    )
}

/// One suite for each provider.
pub fn document(records: &[Record]) -> String {
    let mut lines = vec![r#"<?xml version="1.0" encoding="UTF-8"?>"#.to_owned()];
    lines.push(format!(r#"<testsuites name="fabtest" {}>"#, totals(records)));
    for suite in records.chunk_by(|one, other| one.title.provider == other.title.provider) {
        let provider = text(&suite[0].title.provider);
        lines.push(format!(r#"  <testsuite name="{provider}" {}>"#, totals(suite)));
        for Record { title, verdict, time, command } in suite {
            let (test, endpoint, time) = (text(&title.test), text(&title.endpoint), time.as_secs_f64());
            let body = match verdict {
                Verdict::Passed => String::new(),
                Verdict::Failed(why) => {
                    format!(r#"<failure message="{}">{}</failure>"#, text(why), text(command))
                }
                Verdict::KnownFailure(why) => format!(r#"<skipped message="known failure: {}"/>"#, text(why)),
                Verdict::Unsupported(why) => format!(r#"<skipped message="{}"/>"#, text(why)),
            };
            lines.push(format!(r#"    <testcase classname="{provider}.{endpoint}" name="{test}" time="{time:.3}">{body}</testcase>"#));
        }
        lines.push("  </testsuite>".into());
    }
    lines.push("</testsuites>\n".into());
    lines.join("\n")
}
