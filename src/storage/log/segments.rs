//! The list of a log's segments, like Kafka's `LogSegments`.

use std::cell::{Ref, RefCell};
use std::ops::Range;
use std::rc::Rc;

use super::Position;
use super::segment::Segment;
use crate::protocol::ids::Offset;
use crate::runtime::env::Disk;

pub(super) struct Segments<D: Disk> {
    /// The segments in offset order. The list is never empty, and its last segment is the active one.
    list: RefCell<Vec<Rc<Segment<D>>>>,
}

impl<D: Disk> Segments<D> {
    pub fn new(list: Vec<Rc<Segment<D>>>) -> Self {
        Self { list: list.into() }
    }

    pub fn all(&self) -> Ref<'_, [Rc<Segment<D>>]> {
        Ref::map(self.list.borrow(), Vec::as_slice)
    }

    pub fn first_base(&self) -> Offset {
        self.all()[0].base
    }

    pub fn size_bytes(&self) -> u64 {
        self.all().iter().map(|segment| segment.size_bytes()).sum()
    }

    /// Returns the index in the list of the segment that holds `offset`, or 0 if `offset` precedes all segments.
    pub fn index_of(&self, offset: Offset) -> usize {
        let segments = self.all();
        match segments.last() {
            Some(active) if active.base <= offset => segments.len() - 1,
            _ => segments
                .partition_point(|segment| segment.base <= offset)
                .saturating_sub(1),
        }
    }

    /// Returns the segment that holds `offset`.
    pub fn at(&self, offset: Offset) -> Rc<Segment<D>> {
        self.all()[self.index_of(offset)].clone()
    }

    /// Returns the segment that holds `offset`, and all later ones.
    pub fn from(&self, offset: Offset) -> Vec<Rc<Segment<D>>> {
        self.all()[self.index_of(offset)..].to_vec()
    }

    /// Returns the segment that holds `offset` and how far it may be read, which is to its end or to `limit`. `offset`
    /// must be below `limit`.
    pub fn within(&self, offset: Offset, limit: Position) -> (Rc<Segment<D>>, Position) {
        let segments = self.all();
        let index = self.index_of(offset);
        let segment = segments[index].clone();
        let end = match segments.get(index + 1) {
            Some(next) if segment.base != limit.segment => Position {
                offset: next.base,
                segment: segment.base,
                byte: segment.size_bytes(),
            },
            _ => limit,
        };
        (segment, end)
    }

    pub fn push(&self, active: Rc<Segment<D>>) {
        self.list.borrow_mut().push(active);
    }

    /// Removes inactive segments, and puts a compacted one in their place if there is one.
    pub fn replace(&self, indexes: Range<usize>, replacement: Option<Rc<Segment<D>>>) {
        self.list.borrow_mut().splice(indexes, replacement);
    }
}
