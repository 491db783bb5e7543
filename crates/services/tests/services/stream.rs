//! The stream socket.

use std::io::{BufRead, ErrorKind, Read, Write};
use std::thread;
use std::time::Duration;

use ferrofab::{Access, EndpointConfig, Event, Hints, WindowConfig};
use ferrofab_services::published::Subscriber;
use ferrofab_services::stream::{AsyncListener, AsyncStream, Listener, Options, Stream};
use rustix::event::{PollFd, PollFlags, poll};
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use crate::{pattern, providers};

const SHORT: Option<Duration> = Some(Duration::from_millis(50));

fn join(listener: &mut Listener, options: &Options) -> (Stream, Stream) {
    let address = listener.address().to_string();
    thread::scope(|scope| {
        let client = scope.spawn(|| Stream::connect(&address, options).unwrap());
        let server = listener.accept().unwrap();
        (client.join().unwrap(), server)
    })
}

fn pairs(adjust: impl Fn(Hints) -> Hints) -> impl Iterator<Item = (Stream, Stream)> {
    providers().into_iter().map(move |(hints, host)| {
        let options = Options::from(adjust(hints));
        join(&mut Listener::bind(&host, &options).unwrap(), &options)
    })
}

#[test]
fn bytes_cross_both_ways_at_once_in_pieces_of_any_size() {
    for (hints, host) in providers() {
        let mut listener = Listener::bind(&host, &Options::from(hints.clone()).buffers(5000, 2)).unwrap();
        let (client, server) = join(&mut listener, &hints.into());
        let bytes = &pattern(700_001);
        thread::scope(|scope| {
            for (mut stream, piece) in [(&client, 333), (&server, 200_000)] {
                scope.spawn(move || {
                    bytes.chunks(piece).for_each(|piece| stream.write_all(piece).unwrap());
                    stream.shutdown().unwrap();
                    assert_eq!(stream.write(b"late").unwrap_err().kind(), ErrorKind::BrokenPipe);
                });
                scope.spawn(move || {
                    let (mut all, mut room) = (Vec::<u8>::new(), vec![0; piece]);
                    while let count @ 1.. = stream.read(&mut room).unwrap() {
                        all.extend(&room[..count]);
                    }
                    assert!(all == *bytes);
                    assert_eq!(stream.read(&mut room).unwrap(), 0);
                });
            }
        });
    }
}

#[test]
fn a_half_closed_stream_still_reads_and_a_drop_is_an_orderly_end() {
    for (client, mut server) in pairs(|hints| hints) {
        client.write_with(|room| Read::read(&mut &b"question"[..], room)).unwrap();
        client.shutdown().unwrap();
        assert_eq!(server.fill_buf().unwrap(), b"question");
        server.consume(8);
        assert_eq!(server.fill_buf().unwrap(), b"");
        client.check().unwrap();
        server.write_all(b"answer").unwrap();
        drop(server);
        let gone = std::iter::repeat_with(|| client.check()).find_map(Result::err).unwrap();
        assert_eq!(gone.kind(), ErrorKind::BrokenPipe);
        assert_eq!(std::io::read_to_string(client).unwrap(), "answer");
    }
}

#[test]
fn a_writer_is_held_back_until_its_reader_reads() {
    let by_bytes: fn(Hints) -> Hints = |hints| hints.set("unexpected_bytes", "256k");
    for (limit, piece) in [(by_bytes, 100_000), (|hints| hints.set("unexpected_messages", 100), 1)] {
        for (mut client, mut server) in pairs(limit) {
            server.set_read_timeout(SHORT);
            assert_eq!(server.read(&mut [0]).unwrap_err().kind(), ErrorKind::TimedOut);
            client.set_write_timeout(SHORT);
            let (bytes, mut written) = (pattern(2000 * piece.min(20_000)), 0);
            let error = loop {
                server.check().unwrap();
                match client.write(&bytes[written..written + piece]) {
                    Ok(count) => written += count,
                    Err(error) => break error,
                }
            };
            assert_eq!(error.kind(), ErrorKind::TimedOut);
            server.set_read_timeout(None);
            client.set_write_timeout(None);
            thread::scope(|scope| {
                scope.spawn(|| client.shutdown().unwrap());
                let mut all = Vec::new();
                server.read_to_end(&mut all).unwrap();
                assert!(all == bytes[..written]);
            });
        }
    }
}

#[test]
fn a_descriptor_tells_a_nonblocking_reader_when_to_try_again() {
    for (mut client, mut server) in pairs(|hints| hints) {
        server.set_nonblocking(true);
        assert_eq!(server.read(&mut [0]).unwrap_err().kind(), ErrorKind::WouldBlock);
        client.write_all(b"x").unwrap();
        let descriptor = server.read_descriptor().unwrap();
        let patience = Duration::from_secs(60).try_into().unwrap();
        loop {
            assert_eq!(poll(&mut [PollFd::new(&descriptor, PollFlags::IN)], Some(&patience)), Ok(1));
            if let Ok(count) = (&server).read(&mut [0; 2]) {
                break assert_eq!(count, 1);
            }
        }
    }
}

#[test]
fn windows_are_read_and_written_beside_the_stream() {
    for (mut client, mut server) in pairs(|hints| hints) {
        let window = server
            .domain()
            .window(vec![0; 300_000].into(), &WindowConfig::new(Access::READ | Access::WRITE))
            .unwrap();
        let descriptor = window.descriptor();
        thread::scope(|scope| {
            scope.spawn(|| server.read_exact(&mut [0]).unwrap());
            let mut buffer = client.domain().pool(300_000, 1).unwrap().take().unwrap();
            buffer.extend_from_slice(&pattern(299_999));
            let buffer = client.write_remote(buffer, &descriptor, 1).unwrap();
            assert_eq!(client.read_remote(buffer, 3, &descriptor, 0).unwrap().as_slice().unwrap(), [0, 0, 1]);
            assert_eq!(
                client.write_remote(vec![1], &descriptor, 300_000).unwrap_err().kind(),
                ErrorKind::InvalidInput
            );
            client.write_all(b"!").unwrap();
        });
        assert!(window.close().unwrap().as_slice().unwrap()[1..] == pattern(299_999));
    }
}

#[test]
fn strangers_are_told_why_and_one_that_stalls_holds_up_nobody() {
    for (hints, host) in providers() {
        let options = Options::from(hints.clone().set("job_key", "secret"));
        let mut listener = Listener::bind(&host, &options).unwrap();
        let address = listener.address();
        let late = Stream::connect(&address.to_string(), &options.clone().connect_timeout(SHORT.unwrap()));
        assert_eq!(late.unwrap_err().kind(), ErrorKind::TimedOut);

        let server = thread::spawn(move || std::io::read_to_string(listener.accept().unwrap()).unwrap());
        let error = Subscriber::connect(&address.to_string(), &hints).err().unwrap();
        assert!(error.message().ends_with("it says: this speaks only ferrofab streams"), "{error}");
        let keyless = Stream::connect(&address.to_string(), &hints.clone().into());
        assert_eq!(keyless.unwrap_err().kind(), ErrorKind::PermissionDenied);

        let fabric = ferrofab::open(&hints.source(&host)).unwrap();
        let (domain, events) = (fabric.domain().unwrap(), fabric.event_queue().unwrap());
        let config = EndpointConfig::msg(&events, &domain.completion_queue().unwrap());
        let [future, stalled] = [(); 2].map(|()| domain.endpoint(&config).unwrap());
        future.connect(&address, b"FFST\x02").unwrap();
        let event = events.wait(None).unwrap();
        assert!(
            matches!(&event, Some(Event::Failed { data, .. }) if data.ends_with(b"version 1")),
            "{event:?}"
        );
        stalled.connect(&address, b"FFST\x01\x00\x10\x00\x00").unwrap();
        domain.progress();

        let mut client =
            Stream::connect(&address.to_string(), &options.bind(&host).type_of_service(0x28)).unwrap();
        assert_eq!(client.local_address().unwrap().socket().unwrap().ip().to_string(), host);
        client.write_all(b"member").unwrap();
        drop(client);
        assert_eq!(server.join().unwrap(), "member");
    }
}

#[test]
fn a_connection_that_ends_without_a_shutdown_is_an_error_and_not_the_end() {
    for (hints, host) in providers() {
        let mut listener = Listener::bind(&host, &hints.clone().into()).unwrap();
        let fabric = ferrofab::open(&hints.source(host)).unwrap();
        let (domain, events) = (fabric.domain().unwrap(), fabric.event_queue().unwrap());
        let peer =
            domain.endpoint(&EndpointConfig::msg(&events, &domain.completion_queue().unwrap())).unwrap();
        peer.connect(&listener.address(), b"FFST\x01\x00\x10\x00\x00").unwrap();
        let server = thread::spawn(move || listener.accept().unwrap());
        assert!(matches!(events.wait(None).unwrap(), Some(Event::Connected { .. })));
        let mut server = server.join().unwrap();
        drop(peer);
        assert_eq!(server.read(&mut [0]).unwrap_err().kind(), ErrorKind::ConnectionReset);
        assert_eq!(server.flush().and(server.shutdown()).unwrap_err().kind(), ErrorKind::BrokenPipe);
    }
}

#[tokio::test]
async fn tokio_echoes_through_split_halves_on_one_thread() {
    for (hints, host) in providers() {
        let options = Options::from(hints.set("unexpected_bytes", "256k"));
        let mut listener = AsyncListener::bind(&host, &options).unwrap();
        let address = listener.address().to_string();
        assert!(tokio::time::timeout(SHORT.unwrap(), listener.accept()).await.is_err());
        tokio::spawn(async move {
            let (mut from, mut to) = tokio::io::split(listener.accept().await.unwrap());
            tokio::io::copy(&mut from, &mut to).await.unwrap();
            to.shutdown().await.unwrap();
        });
        let (mut from, mut to) = tokio::io::split(AsyncStream::connect(&address, &options).await.unwrap());
        let writer =
            tokio::spawn(async move { to.write_all(&pattern(3_000_000)).await.and(to.shutdown().await) });
        let mut echoed = Vec::new();
        from.read_to_end(&mut echoed).await.unwrap();
        writer.await.unwrap().unwrap();
        assert!(echoed == pattern(3_000_000));
    }
}

#[tokio::test]
async fn dropping_a_tokio_stream_waits_for_no_reader_and_loses_nothing_flushed() {
    for (hints, host) in providers() {
        // The credit outlasts the reader's socket, so some bytes that were flushed are still at the writer.
        let hints =
            hints.set("tcp_socket_buffer", "64k").set("credit_bytes", "4M").set("close_timeout", "60s");
        let options = Options::from(hints);
        let (writer, reader) = join(&mut Listener::bind(&host, &options).unwrap(), &options);
        let mut writer = AsyncStream::new(writer).unwrap();
        let mut flushed = 0;
        while flushed < 1 << 20 {
            let write = async { writer.write_all(&[7; 1000]).await.and(writer.flush().await) };
            let Ok(written) = tokio::time::timeout(SHORT.unwrap(), write).await else { break };
            written.unwrap();
            flushed += 1000;
        }
        // A drop that waited for the reader would wait in vain, since that is on this thread.
        let start = std::time::Instant::now();
        drop(writer);
        assert!(start.elapsed() < Duration::from_secs(60), "the drop ran into close_timeout");
        AsyncStream::new(reader).unwrap().read_exact(&mut vec![0; flushed]).await.unwrap();
    }
}
