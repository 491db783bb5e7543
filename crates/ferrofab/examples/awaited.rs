//! An echo server and its client on tokio: `cargo run -p ferrofab --features tokio --example awaited`.
#![forbid(unsafe_code)]
use ferrofab::aio::{Driver, Listener};
use ferrofab::{Hints, RecvOptions, Result, SendOptions};

async fn echo(driver: Driver, listener: Listener) -> Result<()> {
    let endpoint = driver.endpoint(&driver.msg())?;
    endpoint.accept(listener.request().await?, &[]).await?;
    let message = endpoint.recv(Vec::with_capacity(64), &RecvOptions::new()).await.success()?;
    Ok(endpoint.send(message.memory, &SendOptions::new()).await.status?)
}

#[tokio::main]
async fn main() -> Result<()> {
    let driver = Driver::on_tokio(&ferrofab::open(&Hints::new().source("127.0.0.1"))?)?;
    let listener = driver.listen(None)?;
    let address = listener.address();
    tokio::spawn(echo(driver.clone(), listener));

    let endpoint = driver.endpoint(&driver.msg())?;
    endpoint.connect(&address, &[]).await?;
    endpoint.inject(b"hello", &SendOptions::new()).await?;
    let answer = endpoint.recv(Vec::with_capacity(64), &RecvOptions::new()).await.success()?;
    println!("{}", String::from_utf8_lossy(answer.bytes()));
    Ok(())
}
