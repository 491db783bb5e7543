//! Awaiting counters.

use super::*;

#[test]
fn each_task_is_woken_at_its_own_threshold_of_writes_that_make_no_completion() {
    on_each(
        |hints| hints,
        |[near, far]| async move {
            let counter = near.domain().counter().unwrap();
            let peers = near.domain().address_vector().unwrap();
            let writer = near.endpoint(&near.rdm(&peers).counter(Counted::WRITE, &counter)).unwrap();
            let (target, _) = rdm(&far);
            let peer = peers.insert(&target.raw().address().unwrap()).unwrap();
            let window = far.domain().window(vec![0].into(), &WindowConfig::new(Access::WRITE)).unwrap();
            let at = RmaOptions::at(&window.descriptor(), 0).peer(peer).silent();

            let tasks = [1, 2, 3].map(|threshold| {
                let near = near.clone();
                let counter = Arc::clone(&counter);
                tokio::spawn(async move { near.reached(&counter, threshold).await.unwrap() })
            });
            for (threshold, task) in (1..).zip(tasks) {
                assert!(future::poll_once(near.reached(&counter, threshold)).await.is_none());
                writer.raw().write(SharedBuffer::from(vec![1]).into(), &at).unwrap();
                assert_eq!(task.await.unwrap(), threshold);
            }
        },
    );
}

#[test]
fn the_programs_own_counts_wake_a_driver_that_has_no_timer_running() {
    for fabric in fabrics(|hints| hints) {
        let driver = Driver::manual(&fabric).unwrap();
        let counter = driver.domain().counter().unwrap();
        let wait_through = |threshold, change: &dyn Fn()| {
            let woken = Arc::new(Flag(false.into()));
            let waker = Arc::clone(&woken).into();
            let mut context = std::task::Context::from_waker(&waker);
            let mut task = std::pin::pin!(driver.reached(&counter, threshold));
            assert!(task.as_mut().poll(&mut context).is_pending());
            while !driver.turn().unwrap() {}
            assert!(!becomes_readable(&driver, 50));
            change();
            assert!(becomes_readable(&driver, PATIENCE.as_millis() as i32));
            driver.turn().unwrap();
            assert!(woken.0.load(std::sync::atomic::Ordering::SeqCst));
            future::block_on(task).map_err(|error| error.kind())
        };
        assert_eq!(wait_through(2, &|| counter.add(2)), Ok(2));
        assert_eq!(wait_through(3, &|| counter.add_errors(1)), Err(ErrorKind::CountedError));
        assert_eq!(counter.errors(), 1);

        // A wait that was dropped leaves nothing behind, in the driver or in the domain.
        assert!(future::block_on(future::poll_once(driver.reached(&counter, 3))).is_none());
        drop(counter);
        while !driver.turn().unwrap() {}
        assert!(!becomes_readable(&driver, 0));
    }
}

fn becomes_readable(driver: &Driver, milliseconds: i32) -> bool {
    let watch =
        |fd| libc::pollfd { fd: std::os::fd::AsRawFd::as_raw_fd(fd), events: libc::POLLIN, revents: 0 };
    let descriptors = driver.descriptors().unwrap();
    let mut watched: Vec<_> = descriptors.iter().map(watch).collect();
    // SAFETY: the pointer and the count are the vector's.
    unsafe { libc::poll(watched.as_mut_ptr(), watched.len() as _, milliseconds) > 0 }
}
