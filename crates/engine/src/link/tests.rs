use ferrofab_core::ErrorKind;

use super::*;
use crate::slab::{Id, Slab};
use crate::testing::{Pipe, address, config};
use crate::wire::{Header, Kind};

struct End(Link, Pipe, Agenda);

impl End {
    fn new(key: u8) -> Self {
        let (endpoint, listens) = (Id::new(1).unwrap(), Listens::Rdm);
        let identity = Identity {
            endpoint,
            listens,
            address: None,
            everywhere: false,
            incarnation: 1,
            key: [key; 32],
            card: None,
        };
        let mut links = Slab::default();
        let id = links.insert_with(|weak| Link::new(weak, identity, address(1), [key; 32]));
        Self(links.remove(id), Pipe { gathers: true, ..Pipe::default() }, Agenda::default())
    }

    /// Serves this end, and gives the other what it wrote a byte at a time.
    fn tell(&mut self, Self(link, _, agenda): &mut Self) -> Result<(), Fault> {
        self.0.take_steps(&mut self.1, &config(), &mut self.2);
        self.0.serve_handshake(&mut self.1);
        for byte in self.1.flushed.drain(..) {
            // SAFETY: it is one byte.
            match unsafe { link.hear(&byte, 1, agenda) }?.1 {
                Some(Heard::Hello { .. }) => link.welcome(Header::default(), agenda),
                Some(Heard::Welcome(..)) => link.establish(Some(Header::bare(Kind::Credit)), agenda),
                Some(_) => link.establish(None, agenda),
                None => {}
            }
        }
        Ok(())
    }

    /// Returns how many frames have left so far.
    fn post(&mut self, more: bool, pause: u64) -> usize {
        self.1.now += Duration::from_micros(pause);
        self.0.write_bare(&mut self.1, &[0]);
        self.0.end_post(&mut self.1, more, &mut self.2);
        self.1.flushed.len()
    }
}

fn connect(keys: [u8; 2]) -> Result<End, Fault> {
    let [mut dialler, mut listener] = keys.map(End::new);
    listener.0.expect_greeting(&mut listener.2);
    (0..3).try_for_each(|_| dialler.tell(&mut listener).and_then(|()| listener.tell(&mut dialler)))?;
    assert!(dialler.0.is_writable() && listener.0.is_writable());
    Ok(dialler)
}

#[test]
fn only_the_same_job_key_makes_a_link() {
    assert_eq!(connect([1, 1]).err(), None);
    assert_eq!(connect([1, 2]).err().map(|fault| fault.kind()), Some(ErrorKind::Unauthorised));
}

#[test]
fn only_the_later_posts_of_a_quick_burst_gather() {
    let mut end = connect([1, 1]).unwrap();
    assert_eq!([0, 1000, 1000].map(|pause| end.post(false, pause)), [1, 2, 3]);
    assert_eq!([1, 1].map(|pause| end.post(false, pause)), [3, 3]);
    assert!(end.2.is_gathering());
    end.2.end_epoch(|_, _| ());
    assert_eq!([0, 0].map(|pause| end.post(false, pause)), [6, 6]);
    end.2.end_epoch(|_, _| ());
    assert_eq!([0, 0].map(|pause| end.post(false, pause)), [8, 9], "after a burst of two");
    end.0.path.gathers = false;
    assert_eq!([false, false, true, false].map(|more| end.post(more, 0)), [10, 11, 11, 13]);
}

#[test]
fn only_a_long_payload_that_would_land_just_ahead_of_its_source_is_spaced_out() {
    let block = vec![0; 68 << 10];
    let page = block.as_ptr().addr().wrapping_neg() % 4096;
    for (offset, len, frames) in [(16, 32 << 10, 2), (0, 32 << 10, 1), (32, 32 << 10, 1), (16, 4096, 1)] {
        let End(mut link, mut pipe, _) = connect([1, 1]).unwrap();
        link.path.lingers = true;
        let (before, body) = (link.written(), Body::Still(&block[page + offset..][..len]));
        // SAFETY: the body is not shared.
        let taken = unsafe { link.write(&mut pipe, &[0; 32], body, len) }.unwrap();
        assert_eq!(link.written() - before, (32 * frames + taken) as u64, "{len} bytes at {offset}");
    }
}
