//! The list of a topic's partitions.

use std::ops::Index;
use std::sync::Arc;

use imbl::OrdMap;
use imbl::ordmap::{DiffItem, Values};
use imbl::shared_ptr::DefaultSharedPtr;

use super::Partition;
use crate::protocol::ids::PartitionIndex;

type Iter<'a> =
    std::iter::Map<Values<'a, usize, Arc<Partition>, DefaultSharedPtr>, fn(&Arc<Partition>) -> &Partition>;

/// A topic's partitions, by position.
///
/// A clone shares the partitions with the original, so changing one partition of a large topic does not copy the others.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Partitions(OrdMap<usize, Arc<Partition>>);

impl Partitions {
    pub fn len(&self) -> usize {
        self.0.len()
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn get(&self, position: usize) -> Option<&Partition> {
        self.0.get(&position).map(Arc::as_ref)
    }

    pub fn iter(&self) -> Iter<'_> {
        self.0.values().map(Arc::as_ref)
    }

    /// Replaces the partition at `position` and returns the old one, or appends a partition if `position` is the
    /// list's length.
    pub(super) fn set(&mut self, position: usize, partition: Partition) -> Option<Arc<Partition>> {
        assert!(position <= self.len(), "the list has no gaps");
        self.0.insert(position, Arc::new(partition))
    }

    /// Returns the indexes at which the two lists differ, in ascending order. The partitions that the lists share are
    /// not visited.
    pub(super) fn differences_from(&self, other: &Self) -> Vec<PartitionIndex> {
        let positions = other.0.diff(&self.0).map(|difference| match difference {
            DiffItem::Add(position, _) | DiffItem::Remove(position, _) => *position,
            DiffItem::Update { new, .. } => *new.0,
        });
        positions.map(PartitionIndex::at).collect()
    }
}

impl Index<usize> for Partitions {
    type Output = Partition;

    fn index(&self, position: usize) -> &Partition {
        &self.0[&position]
    }
}

impl<'a> IntoIterator for &'a Partitions {
    type Item = &'a Partition;
    type IntoIter = Iter<'a>;

    fn into_iter(self) -> Iter<'a> {
        self.iter()
    }
}

impl FromIterator<Partition> for Partitions {
    fn from_iter<I: IntoIterator<Item = Partition>>(partitions: I) -> Self {
        Self(partitions.into_iter().map(Arc::new).enumerate().collect())
    }
}
