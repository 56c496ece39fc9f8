//! The block tables of all requests, found by the request's name.
//!
//! Engines pass their own request ids. A map from those to integer handles would be a second
//! lookup, and a second piece of state in Python.

use std::hash::BuildHasher;
use std::ops::{Index, IndexMut};

use hashbrown::{DefaultHashBuilder, HashTable};

use super::table::{Row, Table};
use crate::error::{Error, Result};
use crate::ids::BlockId;

/// The index of a table. It is reused once the table has been closed.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct TableId(usize);

/// A name that no table has, already hashed.
pub struct UnusedName<'a> {
    pub name: &'a str,
    bucket: u64,
}

/// Every table. Closed ones are reused with their buffers, so steady traffic allocates nothing.
pub struct Tables {
    tables: Vec<Table>,
    closed: Vec<TableId>,
    by_name: HashTable<TableId>,
    name_hasher: DefaultHashBuilder,
    num_groups: usize,
}

impl Tables {
    pub fn new(num_groups: usize) -> Self {
        Self {
            tables: Vec::new(),
            closed: Vec::new(),
            by_name: HashTable::new(),
            name_hasher: DefaultHashBuilder::default(),
            num_groups,
        }
    }

    /// A request's table, or else what it takes to open one.
    #[inline]
    pub fn find<'a>(&self, name: &'a str) -> std::result::Result<TableId, UnusedName<'a>> {
        let bucket = self.name_hasher.hash_one(name);
        let id = self.by_name.find(bucket, |&id| self[id].name == name);
        id.copied().ok_or(UnusedName { name, bucket })
    }

    pub fn require(&self, name: &str) -> Result<TableId> {
        self.find(name).map_err(|_| unknown(name))
    }

    /// Opens an empty table for a request.
    #[inline(always)]
    pub fn open(&mut self, UnusedName { name, bucket }: UnusedName<'_>) -> TableId {
        let id = self.closed.pop().unwrap_or_else(|| self.grow());
        name.clone_into(&mut self[id].name);
        let rehash = |id: &TableId| self.name_hasher.hash_one(&self.tables[id.0].name);
        self.by_name.insert_unique(bucket, id, rehash);
        id
    }

    /// Opens a table with no name, which takes over a reference to each of `blocks`.
    pub fn open_unnamed(&mut self, blocks: impl Iterator<Item = BlockId>) -> TableId {
        let id = self.closed.pop().unwrap_or_else(|| self.grow());
        self[id].rows[0].blocks.extend(blocks);
        id
    }

    /// Takes a table's name away, so that the name can open another.
    #[inline]
    pub fn remove_name(&mut self, name: &str) -> Result<TableId> {
        let is_match = |id: &TableId| self.tables[id.0].name == name;
        match (self.by_name).find_entry(self.name_hasher.hash_one(name), is_match) {
            Ok(entry) => Ok(entry.remove().0),
            Err(_) => Err(unknown(name)),
        }
    }

    /// Closes a table that has no name. The caller has dropped its references.
    #[inline]
    pub fn close(&mut self, id: TableId) {
        self[id].clear();
        self.closed.push(id);
    }

    /// The number of requests that have blocks.
    pub fn num_named(&self) -> usize {
        self.by_name.len()
    }

    /// The tables of the requests that have blocks, in no order.
    pub fn named(&self) -> impl Iterator<Item = TableId> {
        self.by_name.iter().copied()
    }

    /// Every table, whether it is named, unnamed or closed.
    pub fn iter(&self) -> impl Iterator<Item = &Table> {
        self.tables.iter()
    }

    /// Marks every table that has blocks, since the engine may have evicted one of them.
    pub fn note_eviction_by_id(&mut self) {
        let open = (self.tables.iter_mut()).filter(|table| table.blocks().next().is_some());
        open.for_each(|table| table.has_seen_eviction_by_id = true);
    }

    #[cold]
    fn grow(&mut self) -> TableId {
        self.tables.push(Table {
            rows: (0..self.num_groups).map(|_| Row::default()).collect(),
            ..Table::default()
        });
        TableId(self.tables.len() - 1)
    }
}

impl Index<TableId> for Tables {
    type Output = Table;

    fn index(&self, id: TableId) -> &Table {
        &self.tables[id.0]
    }
}

impl IndexMut<TableId> for Tables {
    fn index_mut(&mut self, id: TableId) -> &mut Table {
        &mut self.tables[id.0]
    }
}

/// A value for each table. A feature keeps its own state in one, and resets it on a free.
#[derive(Default)]
pub struct PerTable<T>(Vec<T>);

impl<T: Default> PerTable<T> {
    #[inline]
    pub fn get(&self, id: TableId) -> Option<&T> {
        self.0.get(id.0)
    }

    /// The table's value, which starts as the default.
    #[inline]
    pub fn entry(&mut self, id: TableId) -> &mut T {
        if self.0.len() <= id.0 {
            self.0.resize_with(id.0 + 1, T::default);
        }
        &mut self.0[id.0]
    }

    pub fn values(&self) -> impl Iterator<Item = &T> {
        self.0.iter()
    }
}

#[cold]
fn unknown(name: &str) -> Error {
    Error::UnknownRequest(name.to_owned())
}
