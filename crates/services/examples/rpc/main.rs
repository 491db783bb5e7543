//! One RPC server and hundreds of clients, among which one stops reading and one goes away in mid-call.
//!
//! `cargo run --release -p ferrofab-services --example rpc [CLIENTS]`. `FERROFAB_PROVIDER` picks the provider.
#![forbid(unsafe_code)]

mod crowd;
mod server;
mod wire;

use ferrofab::settings::Value;
use ferrofab::{Error, ErrorKind, Hints, Result};

fn main() -> Result<()> {
    let clients = std::env::args().nth(1).map_or(Ok(256), |text| usize::parse(&text));
    let clients = clients.map_err(|why| Error::new(ErrorKind::InvalidArgument, why))?;
    let hints = Hints::new();
    let fabric = ferrofab::open(&hints.clone().source("127.0.0.1")).or_else(|_| ferrofab::open(&hints))?;
    println!("{:#?}", crowd::run(&fabric, clients)?);
    Ok(())
}
