//! An RDM server on tokio that has eight buffers, and keeps serving whatever its clients do.
//!
//! `cargo run -p ferrofab --features tokio --example server` prints its address. Pass that to run a client.
//!
//! A request is the descriptor of a window. The server reads a seed from it, and replies with 2 MB of that seed repeated.
#![forbid(unsafe_code)]
use std::sync::Arc;
use std::time::Duration;

use ferrofab::aio::{Driver, Endpoint};
use ferrofab::{
    Access, AddressVector, Buffer, Completion, Hints, Peer, Pool, RecvOptions, Result, RmaOptions,
    SendOptions, WindowConfig, WindowDescriptor,
};

/// The replies that can be under way at once.
pub const BUFFERS: usize = 8;
/// The length of what the server reads from a client.
pub const SEED: usize = 4000;
/// The length of a reply.
pub const REPLY: usize = 2_000_000;

/// What each request's task needs.
#[derive(Clone)]
pub struct Server {
    /// Where requests arrive.
    pub endpoint: Endpoint,
    /// For seeds and replies.
    pub buffers: Pool,
    requests: Pool,
    peers: Arc<dyn AddressVector>,
    /// How long a client may keep a transfer waiting.
    patience: Duration,
}

impl Server {
    /// Opens an endpoint and its pools.
    pub fn open(driver: &Driver, patience: Duration) -> Result<Self> {
        let peers = driver.domain().address_vector()?;
        Ok(Self {
            endpoint: driver.endpoint(&driver.rdm(&peers))?,
            buffers: driver.domain().pool(REPLY, BUFFERS)?,
            requests: driver.domain().pool(256, BUFFERS)?,
            peers,
            patience,
        })
    }

    /// Serves until the endpoint is closed.
    pub async fn run(self) {
        let mut requests = self.endpoint.incoming(&self.requests, &RecvOptions::new().timeout(self.patience));
        loop {
            tokio::select! {
                request = requests.next() => {
                    let Some(request) = request else { return };
                    let Some((client, window)) = self.parse(request) else { continue };
                    // Waiting here, and not in the task, bounds the tasks and slows the clients.
                    let buffer = self.buffers.acquire().await;
                    tokio::spawn(self.clone().serve(client, window, buffer));
                }
                Ok(gone) = self.endpoint.peer_gone() => {
                    if let Some(client) = gone.peer {
                        let _ = self.peers.remove(client);
                    }
                }
            }
        }
    }

    /// Who asks, and for what. A client that is new is added to the address vector.
    fn parse(&self, request: Completion) -> Option<(Peer, WindowDescriptor)> {
        request.status.ok()?;
        let window = WindowDescriptor::from_bytes(request.bytes()).ok()?;
        let client = request.peer.or_else(|| self.peers.insert(request.sender.as_deref()?).ok())?;
        Some((client, window))
    }

    async fn serve(self, client: Peer, window: WindowDescriptor, buffer: Buffer) {
        if let Err(error) = self.answer(client, &window, buffer).await {
            eprintln!("giving up on a client: {error}");
            // This frees all else that it holds, and drops its other requests. It fails if another task was first.
            if self.endpoint.abort(Some(client)).is_ok() {
                let _ = self.peers.remove(client);
            }
        }
    }

    async fn answer(&self, client: Peer, window: &WindowDescriptor, buffer: Buffer) -> Result<()> {
        let from = RmaOptions::at(window, 0).peer(client).timeout(self.patience);
        let read = self.endpoint.read(buffer, SEED, &from).await.success()?;
        let mut reply = read.into_buffer().expect("a buffer was posted");
        reply.resize(REPLY);
        for start in (SEED..REPLY).step_by(SEED) {
            reply.copy_within(..SEED, start);
        }
        Ok(self.endpoint.send(reply, &SendOptions::to(client).timeout(self.patience)).await.status?)
    }
}

/// A client's call.
pub async fn ask(driver: &Driver, endpoint: &Endpoint, server: Peer, seed: Vec<u8>) -> Result<Completion> {
    let window = driver.domain().window(seed.into(), &WindowConfig::new(Access::READ));
    let window = window.map_err(|refused| refused.fault)?;
    let reply = endpoint.recv(Vec::with_capacity(REPLY), &RecvOptions::new().peer(server));
    endpoint.send(window.descriptor().to_bytes(), &SendOptions::to(server)).await.status?;
    reply.await.success()
}

#[tokio::main]
async fn main() -> Result<()> {
    let driver = Driver::on_tokio(&ferrofab::open(&Hints::new().source("127.0.0.1"))?)?;
    let Some(address) = std::env::args().nth(1) else {
        let server = Server::open(&driver, Duration::from_secs(2))?;
        println!("{}", server.endpoint.raw().address()?);
        server.run().await;
        return Ok(());
    };
    let peers = driver.domain().address_vector()?;
    let endpoint = driver.endpoint(&driver.rdm(&peers))?;
    let reply = ask(&driver, &endpoint, peers.resolve(&address)?, vec![7; SEED]).await?;
    println!("{} bytes came back", reply.len);
    endpoint.close().await
}
