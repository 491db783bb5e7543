//! A group's blocking collective calls, on the caller's own slices.

use ferrofab::{AtomicOp, Element, Pod, Result};
use ferrofab_collective::{Call, Reduction};

use super::group::Group;
use super::hub::{State, check_lengths, without_unwinding};

/// A reduction is by `Min`, `Max`, `Sum`, `Product`, or a logical or bitwise operation. Integers wrap round. Among floats,
/// any NaN gives NaN, and every rank gets the same bits. Where a slice has a part for each rank, they lie in rank order.
impl Group {
    /// Returns once every rank has called it.
    pub fn barrier(&self) -> Result<()> {
        self.call::<u8>(Call::Barrier, 0, None, &mut [])
    }

    /// Gives every rank the `values` of `root`.
    pub fn broadcast<T: Pod>(&self, values: &mut [T], root: usize) -> Result<()> {
        self.call(Call::Broadcast { root }, values.len(), None, values)
    }

    /// Combines all ranks' `values`, element by element, in those of `root`. The others' stay as they are.
    pub fn reduce<T: Element + Pod>(&self, values: &mut [T], op: AtomicOp, root: usize) -> Result<()> {
        self.call(
            Call::Reduce { root, reduction: Reduction::new(op, T::DATATYPE)? },
            values.len(),
            None,
            values,
        )
    }

    /// Combines all ranks' `values`, element by element, in those of every rank.
    #[inline]
    pub fn all_reduce<T: Element + Pod>(&self, values: &mut [T], op: AtomicOp) -> Result<()> {
        self.call(Call::Allreduce(Reduction::new(op, T::DATATYPE)?), values.len(), None, values)
    }

    /// Puts each rank's `part` in `all` of `root`. Other ranks' `all` is not used, and may be empty.
    pub fn gather<T: Pod>(&self, part: &[T], all: &mut [T], root: usize) -> Result<()> {
        self.call(Call::Gather { root }, part.len(), Some(part), all)
    }

    /// Gives each rank its `part` of `all` of `root`. Other ranks' `all` is not used, and may be empty.
    pub fn scatter<T: Pod>(&self, all: &[T], part: &mut [T], root: usize) -> Result<()> {
        self.call(Call::Scatter { root }, part.len(), Some(all), part)
    }

    /// Puts each rank's `part` in `all` of every rank.
    pub fn all_gather<T: Pod>(&self, part: &[T], all: &mut [T]) -> Result<()> {
        self.call(Call::AllGather, part.len(), Some(part), all)
    }

    /// Combines every rank's `all`, element by element, and gives each rank its `part` of the result.
    pub fn reduce_scatter<T: Element + Pod>(&self, all: &[T], part: &mut [T], op: AtomicOp) -> Result<()> {
        self.call(Call::ReduceScatter(Reduction::new(op, T::DATATYPE)?), part.len(), Some(all), part)
    }

    /// Sends each rank its part of `outgoing`, and fills `incoming` with a part from each.
    pub fn all_to_all<T: Pod>(&self, outgoing: &[T], incoming: &mut [T]) -> Result<()> {
        self.call(Call::AllToAll, outgoing.len() / self.size(), Some(outgoing), incoming)
    }

    /// A block has `len` elements.
    #[inline(always)]
    fn call<T: Pod>(&self, call: Call, len: usize, input: Option<&[T]>, output: &mut [T]) -> Result<()> {
        self.run(
            (call, len * size_of::<T>()),
            input.map(bytemuck::cast_slice),
            bytemuck::cast_slice_mut(output),
        )
    }

    #[inline(always)]
    fn run(&self, call: (Call, usize), input: Option<&[u8]>, output: &mut [u8]) -> Result<()> {
        self.check_usable()?;
        check_lengths(call, (input.map(<[u8]>::len), output.len()), (self.rank(), self.size()))?;
        let output = output.as_mut_ptr();
        let input = input.map_or(output.cast_const(), <[u8]>::as_ptr);
        let mut started = false;
        let step = |State { calls, operations, .. }: &mut State| {
            if !started {
                let seat = calls.free_seat(self.place())?;
                #[allow(unsafe_code)]
                // SAFETY: the lengths are checked, and this does not return or unwind before the call has its outcome.
                let accepted = unsafe { seat.start(operations, call, input, output) };
                if let Err(error) = accepted {
                    return Some(Err(error));
                }
                started = true;
            }
            calls.wait_for(operations, self.place())
        };
        without_unwinding(|| self.hub().wait(step))
    }
}
