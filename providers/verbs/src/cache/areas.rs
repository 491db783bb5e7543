//! Which of the process's mappings are watched.
//!
//! Only private anonymous memory is: the pages of a file can change with no event. A mapping is watched whole, since watching
//! a part would split it, and `mremap` refuses what is split.

use std::ops::Range;

use super::monitor::Monitor;

/// How many of each kind are remembered.
const MOST: usize = 256;

#[derive(Default)]
pub(super) struct Areas {
    watched: Vec<Range<usize>>,
    /// Found unfit lately. A stale one only costs a copy.
    unfit: Vec<Range<usize>>,
}

fn overlap(one: &Range<usize>, other: &Range<usize>) -> bool {
    one.start < other.end && other.start < one.end
}

/// The span of the mappings in `maps` that hold `range`, and whether they are all fit.
fn span(maps: &str, range: &Range<usize>) -> Option<(Range<usize>, bool)> {
    let parse = |line: &str| {
        let mut fields = line.split_ascii_whitespace();
        let (start, end) = fields.next()?.split_once('-')?;
        let area = usize::from_str_radix(start, 16).ok()?..usize::from_str_radix(end, 16).ok()?;
        let private = matches!(fields.next()?.as_bytes(), [b'r', b'w', _, b'p']);
        let anonymous = fields.nth(2)? == "0" || fields.next() == Some("/anon_hugepage");
        Some((area, private && anonymous))
    };
    let holders = maps.lines().filter_map(parse).filter(|(area, _)| overlap(area, range));
    holders.reduce(|(all, fit), (next, also)| (all.start..next.end, fit && also))
}

fn look_up(range: &Range<usize>) -> Option<(Range<usize>, bool)> {
    span(&String::from_utf8_lossy(&std::fs::read("/proc/self/maps").ok()?), range)
}

impl Areas {
    /// Has a range watched that stays mapped during the call. Returns whether it is.
    pub(super) fn watch(&mut self, monitor: &Monitor, range: &Range<usize>) -> bool {
        let holds = |area: &Range<usize>| area.start <= range.start && range.end <= area.end;
        if self.watched.iter().any(holds) {
            return true;
        } else if self.unfit.iter().any(holds) {
            return false;
        }
        let Some((area, fit)) = look_up(range) else { return false };
        // Another thread may have changed the rest of the area meanwhile. What is still one with the range is watched.
        let watched = (fit && monitor.watch(&area)).then(|| look_up(range)).flatten().map(|(area, _)| area);
        let list = if watched.is_some() { &mut self.watched } else { &mut self.unfit };
        list.truncate(MOST - 1);
        list.insert(0, watched.clone().unwrap_or(area));
        watched.is_some()
    }

    pub(super) fn forget(&mut self, unmapped: &Range<usize>) {
        self.watched.retain(|area| !overlap(area, unmapped));
    }

    pub(super) fn forget_unfit(&mut self) {
        self.unfit.clear();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_private_anonymous_writable_memory_is_fit() {
        let maps = "1000-3000 rw-p 00000000 00:00 0 [heap]\n3000-4000 rw-p 00000000 00:00 0\n\
                    4000-5000 rw-p 00000000 fe:01 77 /a file\n5000-6000 rw-s 00000000 00:01 9 /dev/zero (deleted)\n\
                    6000-7000 r--p 00000000 00:00 0\n7000-8000 rw-p 00000000 00:10 5 /anon_hugepage (deleted)\n";
        assert_eq!(span(maps, &(0x2800..0x3001)), Some((0x1000..0x4000, true)));
        assert_eq!(span(maps, &(0x3800..0x4001)), Some((0x3000..0x5000, false)));
        let fit = [0x5000, 0x6000, 0x7000, 0x8000].map(|at| span(maps, &(at..at + 1)).map(|found| found.1));
        assert_eq!(fit, [Some(false), Some(false), Some(true), None]);
    }
}
