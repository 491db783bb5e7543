//! Counters.

use std::sync::Arc;
use std::time::Duration;

use ferrofab_core::{Access, Atomic, AtomicOp, Counted, EndpointConfig, ErrorKind, WindowConfig};

use super::threads::Sleeper;
use crate::{Outcome, Side};

const NOW: Option<Duration> = Some(Duration::ZERO);

pub fn arithmetic(side: &Side) -> Outcome {
    let (counter, other) = (side.domain.counter()?, side.domain.counter()?);
    ensure_eq!((counter.read(), counter.errors(), counter.wait(0, NOW)?), (0, 0, 0));
    counter.add(5);
    counter.add(1 << 40);
    ensure_eq!(counter.read(), 5 + (1 << 40));
    counter.set(3);
    ensure_eq!([counter.wait(2, NOW)?, counter.wait(3, NOW)?], [3, 3]);
    ensure_err!(counter.wait(4, NOW), ErrorKind::TimedOut);

    counter.add_errors(2);
    for _ in 0..2 {
        ensure_err!(counter.wait(4, NOW), ErrorKind::CountedError);
    }
    ensure_eq!((counter.read(), counter.errors()), (3, 2));
    ensure_err!(counter.wait(4, NOW), ErrorKind::TimedOut);
    counter.set_errors(0);
    ensure_err!(counter.wait(4, NOW), ErrorKind::TimedOut);
    counter.add_errors(1);
    ensure_err!(counter.wait(4, NOW), ErrorKind::CountedError);
    ensure_eq!((counter.errors(), other.read(), other.errors()), (1, 0, 0));

    let config = EndpointConfig::rdm(&side.domain.address_vector()?, &side.queue()?.raw);
    let twice = config.counter(Counted::SEND | Counted::RECV, &counter).counter(Counted::RECV, &other);
    ensure_err!(side.domain.endpoint(&twice), ErrorKind::InvalidArgument);
    Ok(())
}

pub fn thresholds(side: &Side) -> Outcome {
    let counter = side.domain.counter()?;
    let waits = [2, 10, 11].map(|threshold| (Arc::clone(&counter), threshold));
    let sleepers = Sleeper::start_all(side, waits.map(|(counter, at)| move || counter.wait(at, None)))?;
    counter.add(1);
    sleepers[0].expect_asleep()?;
    counter.add(2);
    ensure_eq!(sleepers[0].woken_by(side, "an addition")??, 3);
    sleepers[1].expect_asleep()?;
    counter.set(10);
    ensure_eq!(sleepers[1].woken_by(side, "a new value")??, 10);
    sleepers[2].expect_asleep()?;
    counter.add_errors(1);
    ensure_err!(sleepers[2].woken_by(side, "a failure")?, ErrorKind::CountedError);
    Ok(())
}

pub fn messages(side: &Side) -> Outcome {
    let (sends, receives) = (side.domain.counter()?, side.domain.counter()?);
    let link =
        side.link_with(|config| config.counter(Counted::SEND, &sends).counter(Counted::RECV, &receives))?;
    let sizes = side.sizes();
    let total = sizes.len() as u64 + 1;
    for &size in sizes.iter().chain([&1]) {
        link.recv(Vec::with_capacity(size), &link.any())?;
    }
    for &size in &sizes {
        link.send(side.outgoing(1).bytes(size), &link.to())?;
    }
    link.inject(&side.outgoing(1).bytes(1), &link.to())?;
    ensure_eq!([side.count(&sends, total)?, side.count(&receives, total)?], [total; 2]);
    link.queue.successes(2 * sizes.len() + 1)?;

    link.recv(Vec::with_capacity(1), &link.any().context(7))?;
    ensure!(link.endpoint.cancel(7), "a receive that nothing matched cannot be cancelled");
    link.queue.failure(ErrorKind::Cancelled)?;
    ensure_err!(receives.wait(total + 1, NOW), ErrorKind::CountedError);
    ensure_eq!([sends.read(), sends.errors(), receives.read(), receives.errors()], [total, 0, total, 1]);
    Ok(())
}

pub fn remote_access(side: &Side) -> Outcome {
    let kinds = [Counted::READ, Counted::WRITE, Counted::REMOTE_READ, Counted::REMOTE_WRITE];
    let counters = kinds.iter().map(|_| side.domain.counter()).collect::<Result<Vec<_>, _>>()?;
    let bind = |config: EndpointConfig, (kind, counter): (&Counted, _)| config.counter(*kind, counter);
    let link = side.link_with(|config| kinds.iter().zip(&counters).fold(config, bind))?;
    let changes = side.domain.counter()?;
    let window =
        side.domain.window(vec![0; 64].into(), &WindowConfig::new(Access::all()).counter(&changes))?;
    let at = link.at(&side.swap_window(&window.descriptor())?, 0);

    let expected = if side.is_client() {
        let one = Atomic::new(AtomicOp::Sum, &[1_u64]);
        link.read(Vec::with_capacity(8), 8, &at)?;
        link.fetch_atomic(&one, Vec::with_capacity(8), &at)?;
        link.write(vec![1; 8], &at)?;
        link.inject_write(&[2; 8], &at)?;
        link.atomic(&one, &at)?;
        link.queue.successes(4)?;
        side.count(&counters[1], 3)?;
        ([2, 3, 0, 0], 0)
    } else {
        ([0, 0, 2, 3], 4)
    };
    side.barrier()?;
    let found: [u64; 4] = std::array::from_fn(|index| counters[index].read());
    ensure_eq!((found, changes.read()), expected, "the counts of {kinds:?}, and of the window,");
    Ok(())
}
