//! Published memory and frames.

use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;

use ferrofab::{Capabilities, ErrorKind};
use ferrofab_services::published::{FrameReader, FrameWriter, Publisher, Subscriber};

use crate::{pattern, providers};

#[test]
fn subscribers_pull_all_or_part_until_the_publisher_closes() {
    for (hints, host) in providers() {
        let bytes = pattern(1_000_003);
        let publisher = Publisher::new(&host, &hints, bytes.clone()).unwrap();
        let address = publisher.address().to_string();
        let mut subscribers = [(); 4].map(|()| Subscriber::connect(&address, &hints).unwrap());
        publisher.window().write(0, b"new").unwrap();
        for subscriber in &mut subscribers {
            assert_eq!((subscriber.size(), subscriber.is_writable()), (1_000_003, false));
            assert!(subscriber.read(3, 1_000_000).unwrap() == bytes[3..]);
            assert_eq!(subscriber.read(0, 3).unwrap(), b"new");
            assert_eq!(subscriber.read(1, usize::MAX).unwrap_err().kind(), ErrorKind::OutOfRange);
            assert_eq!(subscriber.write(vec![1], 0).unwrap_err().kind(), ErrorKind::AccessDenied);
            let domain = subscriber.domain();
            let one_sided = domain
                .info()
                .capabilities
                .intersects(Capabilities::ONE_SIDED | Capabilities::LOCAL_ONE_SIDED);
            assert_eq!(domain.statistics().get("one_sided_operations"), Some(if one_sided { 2 } else { 0 }));
        }
        assert_eq!(publisher.close().unwrap().len(), bytes.len());
        assert!(subscribers.iter_mut().all(|subscriber| subscriber.read(0, 1).is_err()));
        assert_eq!(Subscriber::connect(&address, &hints).err().unwrap().kind(), ErrorKind::Unreachable);
    }
}

#[test]
fn writing_must_be_asked_for() {
    for (hints, host) in providers() {
        let publisher = Publisher::writable(&host, &hints, vec![0; 4]).unwrap();
        let address = publisher.address().to_string();
        Subscriber::connect(&address, &hints).unwrap().write(vec![7, 8], 1).unwrap();
        assert!(
            FrameReader::connect(&address, &hints, 9)
                .err()
                .unwrap()
                .message()
                .contains("only published memory")
        );
        assert_eq!(publisher.close().unwrap().as_slice().unwrap(), [0, 7, 8, 0]);
    }
}

#[test]
fn a_reader_is_told_what_it_missed() {
    for (hints, host) in providers() {
        assert_eq!(FrameWriter::new(&host, &hints, 5, 1).err().unwrap().kind(), ErrorKind::InvalidArgument);
        let mut writer = FrameWriter::new(&host, &hints, 5, 2).unwrap();
        let address = writer.address().to_string();
        assert_eq!(FrameReader::connect(&address, &hints, 4).err().unwrap().kind(), ErrorKind::TooLarge);
        let mut reader = FrameReader::connect(&address, &hints, 5).unwrap();
        assert_eq!(writer.push(b"longer").unwrap_err().kind(), ErrorKind::TooLarge);
        for (frames, number, missed) in [(&["a"][..], 1, 0), (&["b", "c", "d", "whole"], 5, 3), (&[""], 6, 0)]
        {
            assert_eq!(reader.latest().unwrap(), None);
            frames.iter().for_each(|frame| _ = writer.push(frame.as_bytes()).unwrap());
            let frame = reader.latest().unwrap().unwrap();
            assert_eq!(
                (frame.number, frame.missed, frame.bytes),
                (number, missed, frames.last().unwrap().as_bytes())
            );
        }
        drop(writer);
        assert!(reader.latest().is_err());
    }
}

#[test]
fn no_frame_is_torn_while_the_writer_laps_the_ring() {
    const SIZE: usize = 300_000;
    for (hints, host) in providers() {
        // Small chunks let the writer in between the parts of a read where no device does.
        let hints = hints.set("chunk_size", "4k");
        let mut writer = FrameWriter::new(&host, &hints, SIZE, 2).unwrap();
        let mut reader = FrameReader::connect(&writer.address().to_string(), &hints, SIZE).unwrap();
        let (enough, mut accounted) = (AtomicBool::new(false), 0);
        thread::scope(|scope| {
            scope.spawn(|| {
                for number in (1_u64..).take_while(|_| !enough.load(Ordering::Relaxed)) {
                    writer.push(&vec![number as u8; SIZE]).unwrap();
                    // Bursts overtake the reader, and ever longer pauses let it through on any machine.
                    if number % 8 == 0 {
                        thread::sleep(std::time::Duration::from_micros(number * 2));
                    }
                }
            });
            let mut whole = 0;
            let torn = std::iter::repeat_with(|| {
                let frame = reader.latest().map_err(|error| error.to_string())?;
                if let Some(frame) = frame {
                    whole += 1;
                    accounted = accounted + frame.missed + 1;
                    let intact = frame.bytes == vec![frame.number as u8; SIZE] && accounted == frame.number;
                    intact.then_some(()).ok_or(format!("frame {} is torn or miscounted", frame.number))?;
                }
                Ok::<_, String>(whole == 60)
            })
            .find(|outcome| *outcome != Ok(false));
            enough.store(true, Ordering::Relaxed);
            assert_eq!(torn, Some(Ok(true)));
        });
    }
}
