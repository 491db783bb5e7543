//! Datagram endpoints. A few datagrams at a time are not lost on a quiet network, which these cases rely on.

use ferrofab_core::{CompletionLevel, ErrorKind, Peek, WindowDescriptor};

use crate::{Outcome, Side};

fn count(side: &Side, name: &str) -> u64 {
    side.domain.statistics().get(name).unwrap_or(0)
}

pub fn each_way(side: &Side) -> Outcome {
    let link = side.link()?;
    let own = side.info.attributes.max_datagram;
    let longest = own.min(side.swap_number(own as u64)? as usize);
    for (tag, size) in (0..).zip([0, 1, 100, longest - 1, longest]) {
        let wanted = link.any().tag(tag).peer(link.peer).context(1);
        let early = tag % 2 == 0;
        if early {
            link.recv(Vec::with_capacity(size), &wanted)?;
        }
        side.barrier()?;
        link.send(side.outgoing(tag).bytes(size), &link.to().tag(tag).data(!tag))?;
        if !early {
            side.until("the datagram", || Ok(link.endpoint.peek(&wanted, Peek::Look)?))?;
            link.recv(Vec::with_capacity(size), &wanted)?;
        }
        let [sent, received] = link.queue.successes_by_context()?;
        ensure_eq!(
            (sent.len, received.tag, received.data, received.peer),
            (size, tag, Some(!tag), link.peer)
        );
        side.incoming(tag).check(received.bytes(), size)?;
    }
    link.recv(Vec::with_capacity(2), &link.any())?;
    link.inject(b"four", &link.to())?;
    let cut = link.queue.failure(ErrorKind::Truncated)?;
    ensure_eq!((cut.bytes(), cut.lost), (&b"fo"[..], 2));
    Ok(())
}

pub fn limits(side: &Side) -> Outcome {
    const SENT: u64 = 200;
    let link = side.link()?;
    let refusal =
        |len, options| link.endpoint.send(vec![0; len].into(), &options).err().map(|it| it.fault.kind());
    ensure_eq!(refusal(side.info.attributes.max_datagram + 1, link.to()), Some(ErrorKind::TooLarge));
    ensure_eq!(refusal(1, link.to().level(CompletionLevel::Delivered)), Some(ErrorKind::Unsupported));
    let write = link.endpoint.inject_write(b"x", &link.at(&WindowDescriptor::from_key(1), 0));
    ensure_eq!(write.map_err(|fault| fault.kind()), Err(ErrorKind::Unsupported));
    for sent in 1..=SENT {
        link.inject(&[sent as u8], &link.to())?;
        let arrived = || count(side, "datagrams_received") >= sent || count(side, "datagrams_dropped") > 0;
        side.until("a datagram", || Ok(arrived().then_some(())))?;
        if side.swap_number(count(side, "datagrams_dropped"))? > 0 {
            break;
        }
    }
    side.until("a datagram to be dropped", || Ok((count(side, "datagrams_dropped") > 0).then_some(())))?;
    link.recv(Vec::with_capacity(1), &link.any())?;
    ensure_eq!(link.queue.success()?.bytes(), [1]);
    Ok(())
}

pub fn foreign(side: &Side) -> Outcome {
    let keyed = side.reopen(&[("job_key", if side.is_client() { "one" } else { "another" })])?;
    let link = keyed.link()?;
    link.recv(Vec::with_capacity(8), &link.any())?;
    link.inject(b"hello", &link.to())?;
    keyed.until("the junk", || Ok((count(&keyed, "junk_datagrams") == 1).then_some(())))?;
    link.queue.expect_silence()?;
    keyed.barrier()
}
