//! Plain messages, from each kind of memory.

use ferrofab_core::{Buffer, ErrorKind, Memory, Operation, SharedBuffer};

use super::support::{eager_and_rendezvous, every_path, least, with_raw};
use crate::{Failure, Outcome, Side};

pub fn each_way(side: &Side) -> Outcome {
    let link = side.link()?;
    for (id, size) in (0..).zip(side.sizes()) {
        link.recv(Vec::with_capacity(size), &link.any().context(1))?;
        link.send(side.outgoing(id).bytes(size), &link.to().context(2))?;

        let [received, sent] = link.queue.successes_by_context()?;
        ensure_eq!((sent.context, sent.operation), (2, Operation::Send));
        ensure_eq!((received.context, received.operation, received.len), (1, Operation::Recv, size));
        side.incoming(id).check(received.bytes(), size)?;
        side.outgoing(id).check(sent.bytes(), size)?;
    }
    link.queue.expect_silence()
}

pub fn large_message(side: &Side) -> Outcome {
    const SIZE: usize = (5 << 20) + 3;
    let link = side.link()?;
    link.recv(Vec::with_capacity(SIZE), &link.any().context(0))?;
    link.recv(Vec::with_capacity(SIZE), &link.any().context(1))?;
    link.send(side.outgoing(0).bytes(SIZE), &link.to().context(2))?;
    link.send(side.outgoing(1).bytes(10), &link.to().context(3))?;
    let done = link.queue.numbered(4)?;
    side.incoming(0).check(done[0].bytes(), SIZE)?;
    side.incoming(1).check(done[1].bytes(), 10)
}

pub fn buffer_kinds(side: &Side) -> Outcome {
    let link = side.link()?;
    for size in eager_and_rendezvous(side)? {
        let pool = side.domain.pool(size + 1, 2)?;
        let take = || pool.take().ok_or(Failure::new("the pool is empty"));
        let mut pooled = take()?;
        pooled.extend_from_slice(&side.outgoing(0).bytes(size));
        let shared = SharedBuffer::from(side.outgoing(1).bytes(size));

        let refused = link.endpoint.recv(shared.clone().into(), &link.any());
        ensure_eq!(ensure_err!(refused, ErrorKind::InvalidArgument).memory.len(), size);
        let transfer = |raw: Memory| {
            link.recv(take()?, &link.any().context(0))?;
            link.recv(Vec::with_capacity(size), &link.any().context(1))?;
            link.recv(raw, &link.any().context(2))?;
            link.send(pooled, &link.to().context(3))?;
            link.send(shared.clone(), &link.to().context(4))?;
            link.send(shared.clone(), &link.to().context(5))?;
            let done = link.queue.numbered(6)?;
            ensure_eq!(pool.available(), 0, "the pool, while completions hold its buffers,");
            side.incoming(0).check(done[0].bytes(), size)?;
            side.incoming(1).check(done[1].bytes(), size)
        };
        // SAFETY: the transfer waits for the completion of the raw receive.
        side.incoming(1).check(&unsafe { with_raw(vec![0; size], transfer) }?, size)?;
        ensure_eq!(pool.available(), 2);
    }
    link.carries_on()
}

pub fn inject(side: &Side) -> Outcome {
    let link = side.link()?;
    let longest = least(side, side.info.attributes.max_inject)?;
    let sizes = [0, 1, longest / 2, longest];
    let messages = || (0..40).zip(sizes.into_iter().cycle());
    if side.is_client() {
        let mut bytes = vec![0; side.info.attributes.max_inject + 1];
        ensure_err!(link.endpoint.inject(&bytes, &link.to()), ErrorKind::TooLarge);
        // One array serves them all, so each must have been copied by the time its call returns.
        for (id, size) in messages() {
            side.pattern(id).fill(&mut bytes);
            link.inject(&bytes[..size], &link.to())?;
            bytes.fill(0xee);
        }
    } else {
        for (id, size) in messages() {
            link.collect(id, size, link.any())?;
        }
    }
    link.carries_on()?;

    // Over an idle link, an inject arrives even if its caller never polls again.
    if side.is_client() {
        link.inject(&side.pattern(0).bytes(8), &link.to())?;
        link.inject(&side.pattern(1).bytes(8), &link.to())?;
    } else {
        link.collect(0, 8, link.any())?;
        link.collect(1, 8, link.any())?;
    }
    side.barrier_without_progress()
}

pub fn remote_data(side: &Side) -> Outcome {
    let link = side.link()?;
    let values = [Some(0), None, Some(u64::MAX), Some(side.pattern(0).number())];
    let messages = || (0..).zip(values.into_iter().flat_map(|data| [(data, None), (data, Some(5))]));
    every_path(&link, |size, first| {
        let send = || {
            messages().try_for_each(|(id, (data, tag))| {
                let mut options = link.to();
                options.data = data;
                options.tag = tag;
                link.send_numbered(id, size, options)
            })
        };
        let receive = || {
            messages().try_for_each(|(id, (_, tag))| {
                link.recv_numbered(id, size, tag.map_or(link.any(), |tag| link.any().tag(tag)))
            })
        };
        first.post(&link, send, receive)?;
        let done = link.queue.numbered(messages().count() as u64)?;
        for ((id, (data, tag)), done) in messages().zip(&done).filter(|_| side.is_server()) {
            link.check_numbered(done, id, size)?;
            ensure_eq!((done.data, done.tagged, done.tag), (data, tag.is_some(), tag.unwrap_or(0)));
        }
        Ok(())
    })?;
    if side.is_client() {
        return link.inject(&[], &link.to().data(1 << 63));
    }
    ensure_eq!(link.collect(0, 0, link.any())?.data, Some(1 << 63), "the data of an inject");
    Ok(())
}

/// A list with the contents of `bytes`, cut at these places.
pub(super) fn cut(bytes: &[u8], places: &[usize]) -> Memory {
    let starts = [0].iter().chain(places);
    let ends = places.iter().copied().chain([bytes.len()]);
    starts.zip(ends).map(|(start, end)| bytes[*start..end].to_vec()).collect()
}

/// The contents of a list, or of one buffer.
pub(super) fn joined(memory: &Memory) -> Vec<u8> {
    memory.parts().iter().filter_map(Memory::as_slice).collect::<Vec<_>>().concat()
}

pub fn scatter_gather(side: &Side) -> Outcome {
    let link = side.link()?;
    let most = least(side, side.info.attributes.max_parts)?;
    every_path(&link, |size, first| {
        // Whole, with empty and one-byte parts, and in as many parts as there may be.
        let uneven = [0, size.min(1), size / 3, size / 3, size];
        let even: Vec<usize> = (1..most).map(|part| size * part / most).collect();
        let shapes = [&[][..], &uneven[..uneven.len().min(most - 1)], &even];
        let pairs = || (0..).zip(shapes.into_iter().flat_map(|from| shapes.map(|into| (from, into))));
        let send = || {
            pairs().try_for_each(|(id, (from, _))| {
                link.send(cut(&side.pattern(id).bytes(size), from), &link.to().context(id))
            })
        };
        let receive = || {
            pairs().try_for_each(|(id, (_, into))| {
                link.recv(cut(&vec![0; size + 7], into), &link.any().context(id))
            })
        };
        first.post(&link, send, receive)?;
        for ((id, (from, into)), done) in pairs().zip(link.queue.numbered(9)?) {
            let places = if side.is_client() { from } else { into };
            ensure_eq!((done.len, done.memory.parts().len()), (size, places.len() + 1));
            side.pattern(id).check(&joined(&done.memory), size)?;
        }
        Ok(())
    })?;
    let too_many = || (0..=side.info.attributes.max_parts).map(|_| vec![0]).collect::<Memory>();
    ensure_err!(link.endpoint.send(too_many(), &link.to()), ErrorKind::TooLarge);
    ensure_err!(link.endpoint.recv(too_many(), &link.any()), ErrorKind::TooLarge);
    Ok(())
}

pub fn truncation(side: &Side) -> Outcome {
    const GUARD: usize = 64;
    let link = side.link()?;
    every_path(&link, |size, first| {
        for (id, room) in (0..).zip([0, size / 2, size.saturating_sub(1)]).filter(|(_, room)| *room < size) {
            // The receive is the front of a larger buffer, whose rest must stay as it is.
            let mut guard = Buffer::from(vec![0xa5; room + GUARD]);
            let front = guard.split_to(room);
            let send = || link.send_numbered(id, size, link.to().tag(3).data(4));
            first.post(&link, send, || link.recv(front, &link.any().tag(3).context(id)))?;
            if side.is_client() {
                link.queue.ended(Operation::Send, id)?;
                continue;
            }
            let done = link.queue.failure(ErrorKind::Truncated)?;
            ensure_eq!((done.context, done.len, done.lost), (id, room, size - room));
            ensure_eq!((done.tag, done.data), (3, Some(4)));
            side.pattern(id).check(done.bytes(), room)?;
            ensure_eq!(guard[..], [0xa5; GUARD], "what follows the receive buffer");
        }
        let list = cut(&vec![0; size / 2], &[size / 5]);
        first.post(&link, || link.send_numbered(7, size, link.to()), || link.recv(list, &link.any()))?;
        let done = link.queue.next()?;
        if side.is_client() {
            return Ok(done.status?);
        }
        ensure_eq!((done.len, done.lost), (size / 2, size - size / 2), "(len, lost) of a list");
        side.pattern(7).check(&joined(&done.memory), size / 2)
    })
}
