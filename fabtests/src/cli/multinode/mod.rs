//! `fabtest multinode`: every rank of a launched job exchanges checked data with the others.

mod rank;
mod shape;

use std::collections::{BTreeMap, BTreeSet};
use std::io::{self, Write};
use std::sync::Arc;
use std::time::Instant;
use std::{process, thread};

use ferrofab::{Capabilities, EndpointType, Error, ErrorKind, Hints, Provider};
use ferrofab_services::job::{self, Job};
use serde_json::{Value, json};

use super::args::Args;
use super::{Status, Stop, plan};
use crate::harness::failure::printable;
use crate::{Options, Pattern};
use rank::{Means, Rank, Trouble};
use shape::Shape;

/// One that is eager everywhere, one of several cache lines, and one that shm and verbs send by rendezvous.
const SIZES: [usize; 3] = [8, 4 << 10, 256 << 10];

/// A rank holds three times [`shape::FAN`] of them.
const LARGEST: usize = 256 << 20;

type Test = (Shape, Means);

fn name((shape, means): Test) -> String {
    format!("{}_{}", shape.name(), means.name())
}

impl From<Error> for Stop {
    fn from(error: Error) -> Self {
        let status = match error.kind() {
            ErrorKind::Unsupported => Status::Unsupported,
            ErrorKind::InvalidArgument => Status::Usage,
            _ => Status::Failed,
        };
        Self(status, error.to_string())
    }
}

pub fn run(args: &Args, providers: &[Arc<dyn Provider>]) -> Result<Status, Stop> {
    let mut tests: Vec<Test> =
        Shape::ALL.into_iter().flat_map(|it| Means::ALL.map(|means| (it, means))).collect();
    if let Err(part) = plan::narrow(&mut tests, |test| name(*test), args.filter(), args.exact) {
        let names: Vec<_> = tests.into_iter().map(name).collect();
        return Err(Stop::usage(format!("no pattern matches {part:?}; there are: {}", names.join(", "))));
    }
    let mut options = args.options(false);
    if options.sizes.is_empty() {
        options.sizes = SIZES.into();
    }
    let rma = tests.iter().any(|(_, means)| *means != Means::Message);
    let job = Job::join_with(&joining(args, providers, rma)?)?;
    if job.size() == 1 {
        super::note("this job has one rank; start more with `mpiexec -n N` or `srun --mpi=pmi2`");
    }
    let outcome = Run::new(&job, args.json, &options, &tests).and_then(|run| run.all(&tests, rma));
    // No rank ends until all have reported, or the launcher would stop them first.
    if !matches!(outcome, Ok(Status::Passed)) {
        // A rank that is stopped is no failure to the library, which would wait for it.
        thread::spawn(move || {
            thread::sleep(options.timeout);
            process::exit(Status::Failed as i32);
        });
    }
    let finished = job.finish();
    outcome
        .and_then(|status| if status == Status::Passed { Ok(finished.map(|()| status)?) } else { Ok(status) })
}

fn joining(args: &Args, providers: &[Arc<dyn Provider>], rma: bool) -> Result<job::Options, Stop> {
    let foreign = [
        ("size over 256MiB", args.size.iter().flat_map(|sizes| &sizes.0).any(|size| *size > LARGEST)),
        ("-e msg", args.endpoint == Some(EndpointType::Msg)),
        ("--server", args.server),
        ("-B or -P", args.source_port.or(args.port).is_some()),
        ("--junit", args.junit.is_some()),
        ("--pin-core", args.pin_core.is_some()),
        ("-n; give the launcher the number of ranks", args.ep_count.is_some()),
        ("-o; name patterns, as in `multinode rma_read`", args.operation.is_some()),
    ];
    if let Some((flag, _)) = foreign.iter().find(|(_, given)| *given) {
        return Err(Stop::usage(format!("multinode takes no {flag}")));
    }
    let mut hints: Hints = args.hints().capabilities(Capabilities::TAGGED | Capabilities::REMOTE_DATA);
    hints.capabilities.set(Capabilities::RMA, rma);
    hints.source = args.source.clone();
    let chosen = plan::choose(providers, &hints)?;
    let usable = chosen.iter().find(|provider| hints.ask(&***provider).is_ok()).or(chosen.first());
    let provider = usable.ok_or_else(|| Stop::usage("this program has no provider"))?;
    // The ranks of a large job start far apart, so a short timeout is no reason to give up on them.
    let patience = args.options(false).timeout.max(Options::default().timeout);
    Ok(job::Options::from(hints).provider(Arc::clone(provider)).timeout(patience))
}

struct Run<'a> {
    job: &'a Job,
    json: bool,
    options: &'a Options,
    hosts: Vec<String>,
}

impl<'a> Run<'a> {
    fn new(job: &'a Job, json: bool, options: &'a Options, tests: &[Test]) -> Result<Self, Stop> {
        let hosts = job.all_gather(rustix::system::uname().nodename().to_bytes())?;
        let hosts = hosts.iter().map(|host| printable(&String::from_utf8_lossy(host))).collect();
        // Ranks that were told different things would seem to corrupt each other's data.
        let told = format!("{tests:?} {:?} {:?} {}", options.sizes, options.iterations, options.seed);
        let all = job.all_gather(told.as_bytes())?;
        match all.iter().position(|each| *each != all[0]) {
            Some(rank) => Err(Stop::usage(format!("ranks 0 and {rank} were given different options"))),
            None => Ok(Self { job, json, options, hosts }),
        }
    }

    fn all(&self, tests: &[Test], rma: bool) -> Result<Status, Stop> {
        let slot = self.options.sizes.iter().copied().max().filter(|_| rma);
        let mut rank = Rank::new(self.job, self.options.timeout, slot)?;
        // Every link is tried before the first pattern, so that its time is not that of dialling.
        let mut outcome = self.signal(&mut rank, &[Shape::AllToAll, Shape::Gather]);
        if outcome.is_ok() {
            self.introduce()?;
        }
        for (index, &test) in tests.iter().enumerate() {
            let Ok(()) = outcome else { break };
            let start = Instant::now();
            rank.stage += 1;
            outcome = self.one(&mut rank, test, Pattern::new(self.options.seed).and(index as u64));
            if outcome.is_ok() {
                let (test, seconds) = (name(test), start.elapsed().as_secs_f64());
                let line = format!("passed  {test} in {seconds:.2} s");
                self.announce(&line, json!({"test": test, "status": "passed", "seconds": seconds}))?;
            }
        }
        let Err(trouble) = outcome else {
            if !self.json {
                self.announce(&format!("\n{} passed, 0 failed", tests.len()), Value::Null)?;
            }
            return Ok(Status::Passed);
        };
        // Every rank passes it on, so that on each link the cause comes before this rank's goodbye.
        rank.raise(&trouble);
        let test = usize::from(trouble.stage).checked_sub(1).and_then(|index| tests.get(index));
        self.complain(&test.map_or("links".into(), |test| name(*test)), &trouble)?;
        Ok(Status::Failed)
    }

    fn one(&self, rank: &mut Rank<'_>, (shape, means): Test, seed: Pattern) -> Result<(), Trouble> {
        for iteration in 0..self.options.iterations.unwrap_or(1) {
            for (index, &len) in self.options.sizes.iter().enumerate() {
                let seed = seed.and(iteration).and(index as u64);
                let mut steps = shape.steps(self.job.rank(), self.job.size());
                steps.try_for_each(|step| rank.transfer(&step, means, len, seed))?;
            }
        }
        // Rank 0 speaks for all, so it hears from each first. None goes on until it has.
        self.signal(rank, &[Shape::Gather, Shape::Broadcast])
    }

    fn signal(&self, rank: &mut Rank<'_>, shapes: &[Shape]) -> Result<(), Trouble> {
        let mut steps = shapes.iter().flat_map(|shape| shape.steps(self.job.rank(), self.job.size()));
        steps.try_for_each(|step| rank.signal(&step))
    }

    fn introduce(&self) -> io::Result<()> {
        let (ranks, provider) = (self.job.size(), &self.job.fabric().info().provider);
        let hosts = self.hosts.iter().collect::<BTreeSet<_>>().len();
        let mut paths = BTreeMap::<&str, usize>::new();
        for path in (1..ranks).filter_map(|rank| self.job.endpoint().path(Some(self.job.peer(rank)))) {
            *paths.entry(path).or_default() += 1;
        }
        let reach: String = paths.iter().map(|(path, count)| format!(", {count} over {path}")).collect();
        let line = format!(
            "multinode on {provider}: ranks {ranks}, hosts {hosts}{}",
            reach.replacen(", ", "; rank 0 reaches ", 1)
        );
        let object = json!({"test": "links", "status": "passed", "provider": provider, "ranks": ranks, "hosts": hosts, "paths": paths});
        self.announce(&line, object)
    }

    fn complain(&self, test: &str, Trouble { witness, other, reason, .. }: &Trouble) -> io::Result<()> {
        let (own, reason) = (self.job.rank(), printable(reason));
        let hosts = [witness, other].map(|rank| self.hosts.get(*rank).map_or("no host", String::as_str));
        let pair = format!("rank {witness} on {} and rank {other} on {}", hosts[0], hosts[1]);
        let object = json!({"test": test, "status": "failed", "rank": own, "pair": [witness, other], "hosts": hosts, "reason": reason});
        self.print(&format!("FAILED  {test}, says rank {own}: between {pair}: {reason}"), object)
    }

    fn announce(&self, line: &str, object: Value) -> io::Result<()> {
        if self.job.rank() == 0 { self.print(line, object) } else { Ok(()) }
    }

    /// In one write, so that the launcher does not mix the lines of two ranks.
    fn print(&self, line: &str, object: Value) -> io::Result<()> {
        let text = if self.json { format!("{object}\n") } else { format!("{line}\n") };
        io::stdout().write_all(text.as_bytes())
    }
}
