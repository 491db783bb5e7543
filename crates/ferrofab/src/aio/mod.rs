//! Awaiting operations, connections and requests, on any executor.
//!
//! A [`Driver`] has a domain, and opens [`Endpoint`]s in it. A post returns a [`Pending`], which is the future
//! of its [`Completion`](crate::Completion). [`Incoming`] is a stream of messages. Every future is `Send`, and no drop
//! waits for a peer.
//!
//! ```
//! use ferrofab::aio::Driver;
//! use ferrofab::{Hints, RecvOptions, Result, SendOptions};
//!
//! async fn greet() -> Result<()> {
//!     let driver = Driver::on_thread(&ferrofab::open(&Hints::new().source("127.0.0.1"))?)?;
//!     let peers = driver.domain().address_vector()?;
//!     let endpoint = driver.endpoint(&driver.rdm(&peers))?;
//!     let peer = peers.insert(&endpoint.raw().address()?)?;
//!
//!     let message = endpoint.recv(Vec::with_capacity(64), &RecvOptions::new());
//!     endpoint.send(b"hello".to_vec(), &SendOptions::to(peer)).await.status?;
//!     assert_eq!(message.await.success()?.bytes(), b"hello");
//!     Ok(())
//! }
//! futures_lite::future::block_on(greet()).unwrap();
//! ```

mod backlog;
mod closer;
mod connection;
mod counters;
mod driver;
mod endpoint;
mod hub;
mod incoming;
mod mailbox;
mod operations;
mod pending;

#[doc(hidden)]
pub use closer::close_in_background;
pub use connection::{ConnectError, Listener};
pub use driver::Driver;
pub use endpoint::{Endpoint, PeerGone};
pub use incoming::Incoming;
pub use pending::Pending;
