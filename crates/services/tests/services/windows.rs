//! Typed windows across a job.

use ferrofab::{Access, AtomicOp, ErrorKind};
use ferrofab_services::job::Strided;

use crate::collectives::jobs;

#[test]
fn puts_and_gets_reach_their_elements_with_a_stride_on_either_side() {
    const ROWS: usize = 1000;
    jobs(3, |job| {
        let (world, rank) = (job.world(), job.rank());
        let window = world.window(vec![0.0_f64; 3 * ROWS + rank], Access::READ | Access::WRITE)?;
        assert_eq!([2, 3].map(|rank| window.len_of(rank)), [Some(3 * ROWS + 2), None]);
        let own: Vec<_> = (0..ROWS).map(|row| (3 * row + rank) as f64).collect();
        world.scope(|scope| {
            (0..3).try_for_each(|to| scope.put(&own, window.at(to, rank).stride(1, 3)).map(drop))
        })?;
        world.barrier()?;

        let next = (rank + 1) % 3;
        assert_eq!(world.get(vec![0.0; 2], window.at(next, 7))?, [7.0, 8.0]);
        let mut spread = [0.0; 5];
        world.get(Strided::new(&mut spread, 3, 1, 2)?, window.at(next, 10).stride(1, 100))?;
        assert_eq!(spread, [10.0, 0.0, 110.0, 0.0, 210.0]);
        window.read(5, &mut spread[..1])?;
        assert_eq!(spread[0], 5.0);
        assert!(window.close()?[..3 * ROWS].iter().copied().eq((0..3 * ROWS).map(|index| index as f64)));
        Ok(())
    });
}

#[test]
fn atomics_from_every_rank_lose_nothing() {
    jobs(4, |job| {
        let (world, rank) = (job.world(), job.rank() as u64);
        let window = world.window(vec![0_u64; 4], Access::ATOMIC)?;
        window.write(3, &[40])?;
        world.barrier()?;
        let tickets = world.scope(|scope| {
            let requests: Vec<_> =
                (0..50).map(|_| scope.fetch_atomic(AtomicOp::Sum, 1, window.at(0, 0))).collect();
            requests.into_iter().map(|request| request?.wait()).collect::<Result<Vec<_>, _>>()
        })?;
        let mut all = vec![0; 200];
        world.all_gather(&tickets, &mut all)?;
        all.sort_unstable();
        assert!(all.into_iter().eq(0..200));

        let mut winners = [u8::from(world.compare_swap(0, 9, window.at(0, 1))? == 0)];
        world.all_reduce(&mut winners, AtomicOp::Sum)?;
        world.atomic(AtomicOp::Max, &[rank, rank], window.at(0, 2))?;
        assert_eq!(
            (winners, window.close()?),
            ([1], if rank == 0 { vec![200, 9, 3, 40] } else { vec![0, 0, 0, 40] })
        );
        Ok(())
    });
}

#[test]
fn a_place_that_the_window_lacks_is_refused() {
    jobs(2, |job| {
        let world = job.world();
        let window = world.window(vec![0_u16; 4 * job.rank()], Access::READ)?;
        for (at, kind) in [
            (window.at(0, 0), ErrorKind::OutOfRange),
            (window.at(1, 3), ErrorKind::OutOfRange),
            (window.at(1, usize::MAX), ErrorKind::OutOfRange),
            (window.at(1, 0).stride(1, 4), ErrorKind::OutOfRange),
            (window.at(2, 0), ErrorKind::InvalidArgument),
        ] {
            assert_eq!(world.get(&mut [0; 2], at).unwrap_err().kind(), kind, "{at:?}");
        }
        let unsized_vec = world.get(Vec::with_capacity(2), window.at(1, 0));
        assert!(unsized_vec.unwrap_err().message().contains("fills the length"));
        assert_eq!(world.put(&[1], window.at(1, 0)).unwrap_err().kind(), ErrorKind::AccessDenied);
        window.close().map(drop)
    });
}
