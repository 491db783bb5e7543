//! One address, and a context for each thread.

use std::sync::Arc;

use crate::{
    Address, AddressVector, CompletionQueue, Domain, DomainConfig, Endpoint, EndpointConfig, Error,
    ErrorKind, Fabric, Result,
};

/// How many runs of ports are tried, when any will do.
const TRIES: usize = 64;

/// RDM endpoints that peers know by one address and an index. Each has its own domain, so they share no lock.
///
/// Context `n` listens `n` ports above the first. A window belongs to one context's domain.
#[derive(Clone, Debug)]
pub struct ScalableEndpoint {
    address: Address,
    contexts: Vec<ScalableContext>,
}

/// What one thread transmits and receives by.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct ScalableContext {
    /// Where it posts.
    pub endpoint: Arc<dyn Endpoint>,
    /// Where its operations complete, unless it was given others.
    pub queue: Arc<dyn CompletionQueue>,
    /// The contexts that it knows.
    pub peers: Arc<dyn AddressVector>,
    /// Its own domain.
    pub domain: Arc<dyn Domain>,
}

impl ScalableEndpoint {
    /// Opens `count` contexts, from the fabric's address on.
    pub fn open(fabric: &dyn Fabric, count: usize) -> Result<Self> {
        Self::open_with(fabric, count, &DomainConfig::new(), |_, _, config| Ok(config))
    }

    /// As [`open`](Self::open). `adjust` gets each context's index and domain, and may bind counters or queues. It is asked
    /// again if a port is taken.
    pub fn open_with(
        fabric: &dyn Fabric,
        count: usize,
        config: &DomainConfig,
        mut adjust: impl FnMut(usize, &Arc<dyn Domain>, EndpointConfig) -> Result<EndpointConfig>,
    ) -> Result<Self> {
        let open = |index, address: &Address| {
            let domain = fabric.domain_with(config)?;
            let (peers, queue) = (domain.address_vector()?, domain.completion_queue()?);
            let config = adjust(index, &domain, EndpointConfig::rdm(&peers, &queue))?;
            let endpoint = domain.endpoint(&config.address(address.clone()))?;
            Ok::<_, Error>((endpoint.address()?, ScalableContext { endpoint, queue, peers, domain }))
        };
        let (address, contexts) = open_consecutively(&fabric.info().address, count, open)?;
        Ok(Self { address, contexts })
    }

    /// The address of the first context. Peers get each one's by [`Address::of_context`].
    pub fn address(&self) -> &Address {
        &self.address
    }

    /// Its contexts, by index.
    pub fn contexts(&self) -> &[ScalableContext] {
        &self.contexts
    }
}

/// For the libfabric plug-in: has `open` listen at `count` consecutive ports and say where, and returns the first address.
pub fn open_consecutively<T, E: From<Error>>(
    wanted: &Address,
    count: usize,
    mut open: impl FnMut(usize, &Address) -> Result<(Address, T), E>,
) -> Result<(Address, Vec<T>), E> {
    if count == 0 {
        return Err(Error::new(ErrorKind::InvalidArgument, "a scalable endpoint needs a context").into());
    }
    let mut tries = if wanted.socket().is_some_and(|socket| socket.port() == 0) { TRIES } else { 1 };
    loop {
        let (address, first) = open(0, wanted)?;
        // One that listens on every address tells of one.
        let base = wanted.socket().zip(address.socket()).map_or(address.clone(), |(mut wanted, bound)| {
            wanted.set_port(bound.port());
            wanted.into()
        });
        let others = (1..count).map(|index| Ok(open(index, &base.of_context(index)?)?.1));
        tries -= 1;
        match [Ok(first)].into_iter().chain(others).collect() {
            Err(_) if tries > 0 => {}
            outcome => return outcome.map(|contexts| (address, contexts)),
        }
    }
}

#[cfg(test)]
mod tests {
    use std::net::SocketAddr;

    use super::*;

    #[test]
    fn a_run_of_ports_is_sought_until_all_are_free_unless_the_first_is_named() {
        let at = |port| Address::from(SocketAddr::from(([127, 0, 0, 1], port)));
        let run = |wanted| {
            let mut offered = [65535, 100, 200].into_iter();
            open_consecutively(&at(wanted), 3, |_, address| match address.socket().unwrap().port() {
                102 => Err(Error::new(ErrorKind::InUse, "taken")),
                0 => Ok(offered.next().map(|port| (at(port), port)).unwrap()),
                port => Ok((at(port), port)),
            })
        };
        assert_eq!(run(0).unwrap(), (at(200), vec![200, 201, 202]));
        assert_eq!(run(100).unwrap_err().kind(), ErrorKind::InUse);
    }
}
