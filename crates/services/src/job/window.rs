//! Typed memory that every rank of a group can reach.

use std::fmt;
use std::marker::PhantomData;
use std::sync::Arc;

use ferrofab::{Access, Error, ErrorKind, Memory, Pod, Result, RmaOptions, WindowConfig, WindowDescriptor};

use super::data::{bytes, elements};
use super::group::Group;

/// The room for a descriptor, after a byte with its length. A rank that has none gives zeros.
const CELL: usize = 64;

/// An array on each rank of a group, which all of them reach by [`at`](Self::at).
///
/// A peer may write at any moment, so the owner has copies of its own array, and no slice. Over tcp, peers are served
/// while the owner is in a call of the job that waits, or by a [progress thread](super::Options::domain).
///
/// Dropping it closes this rank's array at once, where [`close`](Self::close) waits for the others.
pub struct Window<T> {
    group: Group,
    own: Arc<dyn ferrofab::Window>,
    descriptors: Vec<WindowDescriptor>,
    element: PhantomData<fn(T) -> T>,
}

/// A place in a [`Window`], for a put, a get or an atomic operation.
pub struct Target<'window, T> {
    window: &'window Window<T>,
    rank: usize,
    offset: usize,
    stride: Option<(usize, usize)>,
}

impl Group {
    /// Opens `values` to the group, with these rights. It is collective, and ranks' lengths may differ.
    ///
    /// An RDMA device can serve it alone unless it has [`Access::ATOMIC`].
    pub fn window<T: Pod>(&self, values: Vec<T>, access: Access) -> Result<Window<T>> {
        let own = self.hub().domain.window(Memory::from_vec(values), &WindowConfig::new(access));
        // A rank that could not open its array takes part all the same, and fails every rank.
        let mut cell = own.as_ref().map(|own| own.descriptor().to_bytes()).unwrap_or_default();
        cell.insert(0, cell.len() as u8);
        cell.resize(CELL, 0);
        let mut cells = vec![0; CELL * self.size()];
        self.all_gather(&cell, &mut cells)?;
        let own = own?;
        let descriptor = |(rank, cell): (usize, &[u8])| match cell[1..].get(..cell[0].into()) {
            Some(bytes @ [_, ..]) => WindowDescriptor::from_bytes(bytes),
            _ => Err(Error::new(
                ErrorKind::Rejected,
                format!("rank {rank} could not open its part of the window"),
            )),
        };
        let descriptors = cells.chunks_exact(CELL).enumerate().map(descriptor).collect::<Result<_>>()?;
        Ok(Window { group: self.clone(), own, descriptors, element: PhantomData })
    }
}

impl<T: Pod> Window<T> {
    /// The elements from `offset` in the array of `rank`. An operation checks both. The rank is of the window's group, whichever
    /// group posts.
    #[inline]
    pub fn at(&self, rank: usize, offset: usize) -> Target<'_, T> {
        Target { window: self, rank, offset, stride: None }
    }

    /// The length of the array of `rank`, if there is such a rank.
    pub fn len_of(&self, rank: usize) -> Option<usize> {
        self.descriptors.get(rank).map(|descriptor| elements::<T>(descriptor.len as usize))
    }

    /// Copies out of this rank's array. It may see part of a put that is still arriving.
    pub fn read(&self, offset: usize, into: &mut [T]) -> Result<()> {
        Ok(self.own.read(bytes::<T>(offset), bytemuck::cast_slice_mut(into))?)
    }

    /// Copies into this rank's array.
    pub fn write(&self, offset: usize, values: &[T]) -> Result<()> {
        Ok(self.own.write(bytes::<T>(offset), bytemuck::cast_slice(values))?)
    }

    /// Waits until every rank has called it, and gives this rank's array back. It is collective.
    ///
    /// If a rank is lost it fails, and drops the array. To keep that, [`read`](Self::read) it first.
    pub fn close(self) -> Result<Vec<T>> {
        self.group.barrier()?;
        let foreign =
            |_| Error::new(ErrorKind::Protocol, "the provider did not give back the window's memory");
        self.own.close()?.into_vec().map_err(foreign)
    }
}

impl<T> Target<'_, T> {
    /// Spreads a put or a get over blocks of `block` elements, of which one starts every `stride` elements.
    /// The provider `ofi` refuses that.
    #[must_use]
    pub fn stride(self, block: usize, stride: usize) -> Self {
        Self { stride: Some((block, stride)), ..self }
    }

    /// The job's rank, and the options but for the peer.
    #[inline]
    pub(super) fn resolve(self, from: &Group) -> Result<(usize, RmaOptions)> {
        let Window { group, descriptors, .. } = self.window;
        if !Arc::ptr_eq(group.hub(), from.hub()) {
            return Err(Error::new(ErrorKind::InvalidArgument, "the window belongs to another job"));
        }
        let rank = group.in_job(self.rank)?;
        let options = RmaOptions::at(&descriptors[self.rank], bytes::<T>(self.offset) as u64);
        Ok((
            rank,
            self.stride
                .map_or(options, |(block, stride)| options.stride(bytes::<T>(block), bytes::<T>(stride))),
        ))
    }
}

impl<T> Clone for Target<'_, T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T> Copy for Target<'_, T> {}

impl<T> fmt::Debug for Window<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Window").field("group", &self.group).field("own", &self.own.descriptor()).finish()
    }
}

impl<T> fmt::Debug for Target<'_, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { rank, offset, stride, .. } = self;
        f.debug_struct("Target").field("rank", rank).field("offset", offset).field("stride", stride).finish()
    }
}
