//! Typed messages, scopes and requests.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use ferrofab::{Error, ErrorKind, Memory, Result};
use ferrofab_services::job::{Column, Job, Request, Strided};

use crate::collectives::{jobs, jobs_with};

#[test]
fn borrowed_slices_go_round_a_ring_at_any_length() {
    jobs(3, |job| {
        let (world, rank) = (job.world(), job.rank());
        for len in [0, 1, 1000, 300_000] {
            let of = |rank: usize| (0..len).map(|index| [rank as f32, index as f32]).collect::<Vec<_>>();
            let (mine, mut theirs) = (of(rank), vec![[0.0; 2]; len + 1]);
            let status = world.scope(|scope| {
                scope.send(&mine, (rank + 1) % 3, 7)?;
                Ok(scope.recv(&mut theirs, None, None)?.wait()?.1)
            })?;
            assert_eq!((status.rank, status.tag, status.len), ((rank + 2) % 3, 7, len));
            assert!(theirs[..len] == of(status.rank));
        }
        Ok(())
    });
}

#[test]
fn owners_come_back_as_they_went_in() {
    jobs(2, |job| {
        let world = job.world();
        if job.rank() == 0 {
            let (values, shared) = (vec![1.5_f64; 50_000], Arc::<[u8]>::from(*b"shared"));
            let place = values.as_ptr();
            let back = world.send(values, 1, 0)?;
            assert_eq!(back.as_ptr(), place);
            let back = world.send(Memory::from_owner(Arc::clone(&shared)), 1, 1)?;
            assert!(Arc::ptr_eq(&back.into_owner().unwrap(), &shared));
        } else {
            let room = Vec::<f64>::with_capacity(60_000);
            let place = room.as_ptr();
            let (values, _) = world.recv(room, 0, 0)?;
            assert!(values.as_ptr() == place && values == [1.5; 50_000]);
            assert_eq!(world.recv(&mut [0_u8; 6], 0, 1)?.0, b"shared");
        }
        Ok(())
    });
}

#[test]
fn columns_of_one_matrix_go_both_ways_and_pages_in_any_order() {
    const ROWS: usize = 1000;
    jobs(2, |job| {
        let (world, rank, other) = (job.world(), job.rank(), 1 - job.rank());
        let cell = |rank: usize, index: usize| (rank * 10_000 + index) as u32;
        let mut matrix: Vec<_> = (0..4 * ROWS).map(|index| cell(rank, index)).collect();
        let [halo, edge] = Column::split(&mut matrix, 4, [0, 1])?;
        world
            .scope(|scope| scope.recv(halo, other, 0).map(drop).and(scope.send(edge, other, 0).map(drop)))?;
        let expected = |index| if index % 4 == 0 { cell(other, index + 1) } else { cell(rank, index) };
        assert!(matrix.iter().copied().eq((0..4 * ROWS).map(expected)));

        let pages = Strided::blocks(vec![0_u32; 6], 2, [4, 0])?;
        let pages = world.scope(|scope| {
            scope.send(Strided::new(&matrix[2..], 2, 2, 4)?, other, 1)?;
            scope.recv(pages, other, 1)?.wait()
        })?;
        assert_eq!(
            pages.0.into_inner(),
            [cell(other, 6), cell(other, 7), 0, 0, cell(other, 2), cell(other, 3)]
        );

        assert!(
            Strided::new(&matrix, ROWS + 1, 1, 4).is_err()
                && Strided::new(&matrix, 2, 1, usize::MAX).is_err()
        );
        for (width, columns) in [(4, [1, 1]), (4, [0, 4]), (3, [0, 1]), (0, [0, 1])] {
            assert_eq!(
                Column::split(&mut matrix, width, columns).unwrap_err().kind(),
                ErrorKind::InvalidArgument
            );
        }
        Ok(())
    });
}

#[test]
fn far_more_posts_than_there_is_room_for_keep_their_order() {
    jobs_with(2, &[("transmit_depth", "4"), ("receive_depth", "8")], |job| {
        let (world, other) = (job.world(), 1 - job.rank());
        let (sent, mut got) = (Vec::from_iter(0..3000_u32), vec![0_u32; 3000]);
        world.scope(|scope| {
            sent.chunks(1).try_for_each(|one| scope.send(one, other, 0).map(drop))?;
            got.chunks_mut(1).try_for_each(|one| scope.recv(one, other, 0).map(drop))
        })?;
        assert!(got == sent);
        Ok(())
    });
}

#[test]
fn wait_any_gives_the_request_that_is_done() {
    jobs(2, |job| {
        let world = job.world();
        if job.rank() == 1 {
            for tag in [2, 0, 1] {
                world.recv(&mut [0_u8; 0], 0, 9)?;
                world.send(&[tag], 0, tag)?;
            }
            return Ok(());
        }
        world.scope(|scope| {
            let mut requests =
                (0..3).map(|tag| scope.recv(vec![9_u32], 1, tag)).collect::<Result<Vec<_>>>()?;
            for tag in [2, 0, 1] {
                assert!(!requests.iter().any(Request::is_done));
                scope.send(&[0_u8; 0], 1, 9)?;
                assert_eq!(requests.remove(Request::wait_any(&requests).unwrap()).wait()?.0, [tag]);
            }
            assert_eq!(Request::wait_any(&requests), None);
            let mixed = [scope.recv(vec![0], 0, 0)?.erase(), scope.send(&[1], 0, 0)?.erase()];
            scope.wait_all()?;
            assert!(mixed.iter().all(Request::is_done));
            Ok(())
        })
    });
}

#[test]
fn a_scope_that_panics_or_fails_gives_its_memory_back_though_the_peer_does_nothing() {
    jobs(2, |job| {
        let (world, mut room, long) = (job.world(), [0_u8; 4], vec![0_u8; 4 << 20]);
        if job.rank() == 0 {
            for panics in [true, false] {
                let body = || {
                    world.scope(|scope| {
                        scope.recv(&mut room, 1, 0)?;
                        scope.send(&long, 1, 1)?;
                        if panics {
                            std::panic::resume_unwind(Box::new(()));
                        }
                        Err::<(), _>(Error::new(ErrorKind::Rejected, "the program's own"))
                    })
                };
                let kind = catch_unwind(AssertUnwindSafe(body)).ok().map(|result| result.unwrap_err().kind());
                assert_eq!(kind, (!panics).then_some(ErrorKind::Rejected));
            }
        }
        world.barrier()?;
        if job.rank() == 1 {
            return world.send(&[7_u8; 4], 0, 0).map(drop);
        }
        assert_eq!((world.recv(vec![0_u8; 4], 1, 0)?.0, room), (vec![7; 4], [0; 4]));
        Ok(())
    });
}

#[test]
fn a_cancelled_receive_that_had_matched_never_passes_for_one_that_had_not() {
    let idle = std::sync::Barrier::new(2);
    jobs_with(2, &[("cancel_timeout", "50ms")], |job| {
        let world = job.world();
        world.scope(|scope| {
            let send = (job.rank() == 0).then(|| scope.send(vec![1_u8; 4 << 20], 1, 0)).transpose()?;
            world.barrier()?;
            // From here, the sender does not poll until the receiver has given up.
            idle.wait();
            let ended = (job.rank() == 1).then(|| scope.recv(vec![0_u8; 4 << 20], 0, 0)?.cancel());
            idle.wait();
            match ended {
                Some(Ok(received)) => assert!(received.is_some_and(|(bytes, _)| bytes == vec![1; 4 << 20])),
                Some(Err(error)) => assert_eq!(error.kind(), ErrorKind::TimedOut),
                None => drop(send.map(Request::wait)),
            }
            Ok(())
        })
    });
}

#[test]
fn a_message_that_does_not_fit_is_an_error_that_says_so() {
    jobs(1, |job| {
        let world = job.world();
        for (len, said) in
            [(9, "has 9 bytes, and there is room for 8"), (5, "5 bytes are not whole elements of 4")]
        {
            world.send(vec![0_u8; len], 0, 0)?;
            let mut room = [0_u32; 2];
            let error = world.scope(|scope| scope.recv(&mut room, 0, 0).map(drop)).unwrap_err();
            assert!(
                error.message().starts_with("receiving from rank 0: ") && error.message().ends_with(said),
                "{error}"
            );
        }
        assert_eq!(world.send(&[0], 1, 0).unwrap_err().message(), "a group of 1 has no rank 1");
        Ok(())
    });
}

#[test]
fn a_group_that_outlives_its_job_fails() {
    let job =
        Job::join_by(&crate::providers().remove(0).0.into(), 0, 1, |own| Ok(vec![own.to_vec()])).unwrap();
    let world = job.world().clone();
    std::thread::scope(|threads| {
        let waiting = threads.spawn(|| world.recv(&mut [0], 0, 0).is_err());
        job.finish().unwrap();
        assert!(waiting.join().unwrap() && world.send(&[0], 0, 0).is_err());
    });
}
