//! Reads the statistics that the plug-in prints, which show what a program really sent through it.

use anyhow::{Context, Result, ensure};

/// The counts of one domain, as `name=count` words.
pub struct Statistics<'a>(&'a str);

impl Statistics<'_> {
    pub fn count(&self, name: &str) -> Result<u64> {
        let found = self.0.split_whitespace().find_map(|word| word.strip_prefix(name)?.strip_prefix('='));
        found.and_then(|count| count.parse().ok()).with_context(|| format!("no {name} in {:?}", self.0))
    }

    pub fn used_no_socket(&self) -> Result<()> {
        ensure!(self.count("socket_writes")? == 0, "traffic went through a socket: {}", self.0);
        Ok(())
    }

    /// For a program that receives as many short messages as it sends, and posts each receive in time.
    pub fn took_the_fast_path(&self) -> Result<()> {
        let sends = self.count("eager_sends")?;
        for (name, percent) in [("fast_sends", 80), ("fast_arrivals", 50)] {
            let enough = 100 * self.count(name)? >= percent * sends;
            ensure!(enough, "{name} is under {percent}% of eager_sends: {}", self.0);
        }
        Ok(())
    }
}

/// The domains that say in `diagnostics` that they sent messages over `transport`.
pub fn senders<'a>(diagnostics: &'a str, transport: &str) -> Vec<Statistics<'a>> {
    let start = format!("ferrofab: statistics of {transport}: ");
    let domains = diagnostics.lines().filter_map(|line| line.strip_prefix(&start)).map(Statistics);
    domains.filter(|domain| domain.count("eager_sends").is_ok_and(|sends| sends > 0)).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_domain_that_sent_over_the_transport_counts() {
        let diagnostics = "a warning\n\
            ferrofab: statistics of tcp: eager_sends=10 links_lost=0\n\
            ferrofab: statistics of tcp: eager_sends=0 links_lost=1\n\
            ferrofab: statistics of tcp: links_lost=2\n\
            ferrofab: statistics of shm: eager_sends=3 links_lost=3\n";
        let found: Vec<_> = senders(diagnostics, "tcp").iter().map(|domain| domain.0).collect();
        assert_eq!(found, ["eager_sends=10 links_lost=0"]);
    }

    #[test]
    fn the_fast_path_must_carry_most_sends_and_half_the_arrivals() {
        let complaint = |counts| Statistics(counts).took_the_fast_path().unwrap_err().to_string();
        Statistics("eager_sends=1000 fast_sends=800 fast_arrivals=500").took_the_fast_path().unwrap();
        assert!(complaint("eager_sends=1000 fast_sends=799 fast_arrivals=1000").starts_with("fast_sends is"));
        assert!(
            complaint("eager_sends=1000 fast_sends=1000 fast_arrivals=499").starts_with("fast_arrivals is")
        );
        assert!(complaint("eager_sends=1000 fast_sends=1000").starts_with("no fast_arrivals"));
        assert!(complaint("eager_sends=9 fast_sends_lost=9 not_fast_sends=9").starts_with("no fast_sends"));
    }

    #[test]
    fn a_socket_write_is_noticed() {
        Statistics("socket_reads=4 socket_writes=0").used_no_socket().unwrap();
        assert!(Statistics("socket_reads=0 socket_writes=4").used_no_socket().is_err());
        assert!(Statistics("socket_reads=0").used_no_socket().is_err());
    }
}
