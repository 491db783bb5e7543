//! The results as text: a line for each row, and the Markdown page.

use std::path::PathBuf;
use std::{env, fs};

use anyhow::{Context, Result};
use xtask::process::Run;
use xtask::{command, workspace};

use crate::sweep::{Row, Spread};
use crate::trial::{Contestant, Provider, Traffic, Work, size_name};

/// What the page says besides the figures.
pub struct Heading {
    pub provider: Provider,
    pub traffic: Traffic,
    pub command: String,
    pub revision: String,
    pub hosts: Vec<String>,
    pub rounds: u32,
    pub emulated: bool,
}

/// Where a page goes. It is made if need be.
pub fn folder(named: Option<PathBuf>) -> Result<PathBuf> {
    let out = named.unwrap_or(workspace::Workspace::read()?.target.join("bench"));
    fs::create_dir_all(&out).with_context(|| format!("cannot make {}", out.display()))?;
    Ok(out)
}

/// What repeats this run.
pub fn command() -> String {
    command!("cargo", "xtask", "bench").args(env::args_os().skip(1)).line()
}

pub fn revision() -> String {
    let mut describe = command!("git", "-C", workspace::root(), "describe", "--always", "--dirty");
    describe.read().map_or("unknown".into(), |revision| revision.trim().into())
}

/// Three significant digits, but every digit before the point.
pub fn number(value: f64) -> String {
    let decimals = (2.0 - value.log10().floor()).clamp(0.0, 6.0) as usize;
    format!("{value:.decimals$}")
}

pub fn cell(Spread { low, median, high }: Spread) -> String {
    format!("{} ({}–{})", number(median), number(low), number(high))
}

pub fn line(row: &Row) -> String {
    let figure = |(who, spread): (Contestant, Spread)| format!("{} {:7}", who.name(), number(spread.median));
    let figures: Vec<_> = row.figures().map(figure).collect();
    let (name, size, speed_up) = (row.work.name(), size_name(row.size), row.speed_up().1.median);
    format!("{name:15} {size:>8} {speed_up:6.2}x  in {:4}: {}", row.work.unit(), figures.join(" ").trim_end())
}

/// Names the row where we do worst against the faster peer.
pub fn worst<'a>(rows: impl IntoIterator<Item = &'a Row>) -> String {
    let rated = rows.into_iter().map(|row| (row, row.speed_up()));
    let worst = rated.min_by(|(_, (_, a)), (_, (_, b))| a.median.total_cmp(&b.median));
    let (row, (rival, speed_up)) = worst.expect("a sweep has a size");
    let place = format!("{} at {}", row.work.title().to_lowercase(), size_name(row.size));
    format!("The lowest speed-up is {:.2}x, against {}, in {place}.", speed_up.median, rival.name())
}

/// The file of a plot, beside the page.
pub fn plot_file(provider: Provider, name: &str) -> String {
    format!("{}-{name}.svg", provider.name())
}

pub fn page(heading: &Heading, rows: &[Row]) -> String {
    let Heading { provider, traffic, command, revision, hosts, rounds, emulated } = heading;
    let mut page = format!("# {} beside libfabric and UCX\n\n", provider.name());
    if *emulated {
        page += "**Run in the emulated test guest. These figures say nothing about any hardware.**\n\n";
    }
    page += &format!("- Command: `{}`\n- Revision: {}\n", inert(command), inert(revision));
    page += match traffic {
        Traffic::Mpi => {
            "- Traffic: MPI's, with directed and masked receives, varying tags, and short messages injected\n"
        }
        Traffic::Rpc => {
            "- Traffic: an RPC layer's, with one tag from any source, and streams of sends with completions\n"
        }
    };
    page.extend(hosts.iter().map(|host| format!("- Host: `{}`\n", inert(host))));
    page += &format!(
        "\nEach figure is the median of {rounds} interleaved rounds, with the lowest and the highest in brackets.\n\
         The speed-up is the faster peer's time over ferrofab's, round by round, so under 1 is a loss.\n\
         {}\n\n![Speed-up against size]({})\n",
        worst(rows),
        plot_file(*provider, "speed-up"),
    );
    for rows in rows.chunk_by(|a, b| a.work == b.work) {
        page += &section(*provider, rows);
    }
    page
}

/// Text that cannot leave a code span or drive a terminal. The other host supplies some.
fn inert(text: &str) -> String {
    text.replace(|c: char| c == '`' || c.is_control(), " ")
}

fn section(provider: Provider, rows: &[Row]) -> String {
    let work = rows[0].work;
    let about = match work {
        Work::Latency => "Half the round trip of a tagged ping-pong, in µs. Lower is better.",
        Work::Bandwidth => {
            "Tagged messages, 64 in flight, in MB/s (10⁶ bytes). Higher is better. From 64 KiB up, each library\n\
             receives into one buffer again and again. With no library, a message is one\n\
             write to a socket, or in memory a slot of a bare ring if it fits 56 B, and else one core's `memcpy`."
        }
        Work::Owned => {
            "The same, with a buffer for each of the 64 receives, as a program that keeps its data would have."
        }
    };
    let names: Vec<_> = rows[0].times.iter().map(|(who, _)| who.name()).collect();
    let (title, plot) = (work.title(), plot_file(provider, work.name()));
    let mut text = format!("\n## {title}\n\n{about}\n\n![{title} against size]({plot})\n\n");
    text += &format!("| size | {} | speed-up |\n|{}\n", names.join(" | "), "--:|".repeat(names.len() + 2));
    for row in rows {
        let cells: Vec<_> =
            row.figures().map(|(_, spread)| spread).chain([row.speed_up().1]).map(cell).collect();
        text += &format!("| {} | {} |\n", size_name(row.size), cells.join(" | "));
    }
    text + &format!("\n{}\n", worst(rows))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::sweep::tests::row;

    #[test]
    fn the_page_shows_spread_and_names_the_worst_loss() {
        let rows = [
            row(Work::Latency, 8, [[0.1, 0.2, 0.4], [0.8; 3], [0.4; 3], [0.05; 3]]),
            row(Work::Bandwidth, 1 << 20, [[128.0; 3], [64.0; 3], [256.0; 3], [32.0; 3]]),
        ];
        let (command, revision, hosts) = ("bench".into(), "abc".into(), vec!["x`\n# y".into()]);
        let heading = Heading {
            provider: Provider::Shm,
            traffic: Traffic::Mpi,
            command,
            revision,
            hosts,
            rounds: 3,
            emulated: false,
        };
        let page = page(&heading, &rows);
        assert!(page.contains("| 8 B | 0.200 (0.100–0.400) | 0.800 (0.800–0.800) |"), "{page}");
        assert!(page.contains("| 1 MiB | 8192 (8192–8192) | 16384 (16384–16384) |"), "{page}");
        assert!(page.contains("- Host: `x  # y`\n"), "{page}");
        assert_eq!(worst(&rows), "The lowest speed-up is 0.50x, against libfabric, in bandwidth at 1 MiB.");
    }
}
