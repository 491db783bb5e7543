//! Reads the statistics that the plug-in prints, which show what a program really sent through it.

use anyhow::{Context, Result, ensure};

/// The counts of one domain, as `name=count` words.
pub struct Statistics<'a>(&'a str);

impl Statistics<'_> {
    fn count(&self, name: &str) -> Result<u64> {
        let found = self.0.split_whitespace().find_map(|word| word.strip_prefix(name)?.strip_prefix('='));
        found.and_then(|count| count.parse().ok()).with_context(|| format!("no {name} in {:?}", self.0))
    }

    pub fn used_no_socket(&self) -> Result<()> {
        ensure!(self.count("socket_writes")? == 0, "traffic went through a socket: {}", self.0);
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
    fn a_socket_write_is_noticed() {
        Statistics("socket_reads=4 socket_writes=0").used_no_socket().unwrap();
        assert!(Statistics("socket_reads=0 socket_writes=4").used_no_socket().is_err());
        assert!(Statistics("socket_reads=0").used_no_socket().is_err());
    }
}
