//! A table that is pulled in part, and a camera whose viewer sees only its latest picture.
use ferrofab::{Hints, Result};
use ferrofab_services::published::{FrameReader, FrameWriter, Publisher, Subscriber};

fn main() -> Result<()> {
    let table = Publisher::new("127.0.0.1", &Hints::new(), b"hello, world".to_vec())?;
    let mut subscriber = Subscriber::connect(&table.address().to_string(), &Hints::new())?;
    assert_eq!(subscriber.read(7, 5)?, b"world");

    let mut camera = FrameWriter::new("127.0.0.1", &Hints::new(), 1024, 4)?;
    let mut viewer = FrameReader::connect(&camera.address().to_string(), &Hints::new(), 1 << 20)?;
    for picture in ["one", "two", "three"] {
        camera.push(picture.as_bytes())?;
    }
    let frame = viewer.latest()?.expect("three were pushed");
    assert_eq!((frame.bytes, frame.missed), (&b"three"[..], 2));
    Ok(())
}
