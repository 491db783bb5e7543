use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use ferrofab_core::{Access, WindowDescriptor};
use ferrofab_engine::SharedWindow;

use super::*;
use crate::loans;
use crate::segment::Segment;

const LEN: u64 = 100_000;

struct Pair {
    heap: Arc<Heap>,
    owner: Arc<Segment>,
    visitor: Arc<Segment>,
    view: View,
}

fn pair(limit: usize) -> Pair {
    let (heap, (owner, file)) = (Heap::create(limit).unwrap(), Segment::create().unwrap());
    heap.add_visitor(&owner);
    let windows: OwnedFd = heap.file().try_clone_to_owned().unwrap();
    Pair { heap, owner, visitor: Segment::open(&file).unwrap(), view: View::open(&windows).unwrap() }
}

fn open(heap: &Arc<Heap>, key: u64) -> Option<Box<dyn SharedWindow>> {
    let mut window = heap.place(&WindowDescriptor::new(key, LEN, Access::WRITE))?;
    // SAFETY: it has that length.
    unsafe { window.as_ptr().write_bytes(0, LEN as usize) };
    window.open();
    Some(window)
}

fn mark(start: *mut u8) -> bool {
    // SAFETY: every window here has a first byte.
    unsafe { start.write(7) };
    true
}

fn is_marked(window: &dyn SharedWindow) -> bool {
    // SAFETY: as in `mark`.
    unsafe { window.as_ptr().read() == 7 }
}

#[test]
fn a_visit_reaches_its_own_window_while_that_and_the_link_are_open() {
    let Pair { heap, owner, visitor, mut view } = pair(usize::MAX);
    let [mut first, second] = [5, 5 + SLOTS as u64].map(|key| open(&heap, key).unwrap());
    let mut write =
        |key| view.visit(&visitor, key, true, &mut |window, start| window.len == LEN && mark(start));
    assert!(write(5) && !write(6) && !write(0));
    assert!(is_marked(&*first) && !is_marked(&*second));
    first.close();
    assert!(!write(5) && write(5 + SLOTS as u64));
    loans::recall(&owner, true);
    assert!(!write(5 + SLOTS as u64));
}

#[test]
fn a_visitor_that_resumes_after_the_close_fails_and_harms_no_later_window() {
    for link_closes in [false, true] {
        let Pair { heap, owner, visitor, mut view } = pair(usize::MAX);
        let (mut first, mut later) = (open(&heap, 1), None);
        let mut stopped = |_: &WindowDescriptor, start| {
            if link_closes {
                heap.remove_visitor(&owner);
            }
            first = None;
            later = open(&heap, 2);
            mark(start)
        };
        assert!(!view.visit(&visitor, 1, true, &mut stopped));
        assert!(!is_marked(&*later.unwrap()));
    }
}

#[test]
fn windows_past_the_limit_are_not_shared_and_a_closed_one_makes_room() {
    let Pair { heap, .. } = pair(2 * LEN as usize + 2 * GRAIN);
    let mut windows = Vec::from_iter((1..10).map_while(|key| open(&heap, key)));
    assert!((2..=3).contains(&windows.len()));
    let place = windows.pop().unwrap().as_ptr();
    assert_eq!(open(&heap, 20).unwrap().as_ptr(), place);
}

#[test]
fn an_entry_that_points_outside_the_file_is_not_followed() {
    let Pair { heap, visitor, mut view, .. } = pair(usize::MAX);
    let _window = open(&heap, 1);
    let directory = Mapping::new(&heap.file().try_clone_to_owned().unwrap(), 0, DIRECTORY).unwrap();
    for offset in [FILE_SIZE, u64::MAX - 4095, 1] {
        entry(&directory, 1).offset.store(offset, Relaxed);
        assert!(!view.visit(&visitor, 1, false, &mut |_, _| panic!("it was followed")));
    }
}
