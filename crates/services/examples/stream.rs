//! A server that answers in capitals, and its client.
use std::io::{Read, Write};

use ferrofab_services::stream::{Listener, Options, Stream};

fn main() -> std::io::Result<()> {
    let mut listener = Listener::bind("127.0.0.1", &Options::new())?;
    let address = listener.address().to_string();
    std::thread::spawn(move || {
        let (mut stream, mut text) = (listener.accept()?, String::new());
        stream.read_to_string(&mut text)?;
        stream.write_all(text.to_uppercase().as_bytes())
    });

    let (mut stream, mut answer) = (Stream::connect(&address, &Options::new())?, String::new());
    stream.write_all(b"hello")?;
    stream.shutdown()?;
    stream.read_to_string(&mut answer)?;
    assert_eq!(answer, "HELLO");
    Ok(())
}
