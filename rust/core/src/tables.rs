//! Each request's block tables, found by the request's name.

use std::hash::BuildHasher;

use hashbrown::{DefaultHashBuilder, HashTable};

use crate::history::Stretch;
use crate::states::States;
use crate::tree::{NodeId, ROOT};
use crate::{BlockId, Error, Group, Hint, Moment, NULL_BLOCK, Prompt, Result, Step};

/// What one request holds.
pub struct Table {
    name: String,
    /// One for each group.
    pub rows: Vec<Row>,
    pub prompt: Prompt,
    /// What [`Layout::is_cramped`](crate::Layout::is_cramped) said at its latest step.
    pub is_cramped: bool,
    /// Leading tokens that came from the cache.
    pub num_reused: usize,
    /// Leading tokens that are in the tree, the reused ones included.
    pub num_published: usize,
    /// The pinned node of the published prefix.
    pub tip: NodeId,
    /// The position of the furthest state that it has published, or 0.
    pub last_state: usize,
    /// The group, position and block of each detached checkpoint. It holds none of them.
    pub checkpoints: Vec<(u16, usize, BlockId)>,
    pub keeps_own_blocks: bool,
    /// Blocks that it published after another copy, oldest first.
    pub duplicates: Vec<Duplicate>,
    /// Duplicates that its rows no longer name, each with the moment that releases it.
    pub replaced: Vec<(Moment, BlockId)>,
    /// What the history made of it at its admission. Empty if there is no history.
    pub stretches: Vec<Stretch>,
    pub hint: Hint,
    /// It is about to wait, and to resume.
    pub is_preempted: bool,
}

pub struct Duplicate {
    pub published: Moment,
    pub group: u16,
    pub column: usize,
}

impl Table {
    pub fn name(&self) -> &str {
        &self.name
    }

    pub fn held(&self) -> impl Iterator<Item = BlockId> {
        let replaced = self.replaced.iter().map(|&(_, block)| block);
        self.rows.iter().flat_map(Row::held).chain(replaced)
    }
}

/// One request's blocks in one group.
#[derive(Default)]
pub struct Row {
    /// By column.
    pub blocks: Vec<BlockId>,
    /// The row's length before the latest allocation.
    pub num_announced: usize,
    /// What was outgrown before this column has been let go.
    pub num_trimmed: usize,
    /// Trailing columns that hold only the states after drafts.
    pub num_scratch: usize,
    pub states: States,
}

impl Row {
    pub fn held(&self) -> impl Iterator<Item = BlockId> {
        let blocks = self.blocks.iter().copied();
        blocks.filter(|&block| block != NULL_BLOCK)
    }

    /// The state block that `step` starts inside of, if any.
    #[inline]
    pub fn state_to_overwrite(&self, group: &Group, step: &Step) -> Option<BlockId> {
        let writes_state = group.is_state() && step.start < step.end;
        writes_state.then(|| self.blocks.get(group.column(step.start)).copied())?
    }

    #[inline]
    fn clear(&mut self) {
        self.blocks.clear();
        (self.num_trimmed, self.num_scratch) = (0, 0);
        self.states.clear();
    }
}

/// Blocks that no running request needs, held back while a step may still touch them.
///
/// [`Cache::release`](crate::Cache::release) consumes it, so it cannot be released twice.
#[must_use = "the blocks stay held until this is released"]
#[derive(Debug)]
pub struct Detached(usize);

impl Detached {
    pub(crate) fn place(&self) -> usize {
        self.0
    }
}

/// A name that no table has, already hashed.
pub struct UnusedName<'a> {
    name: &'a str,
    bucket: u64,
}

impl UnusedName<'_> {
    pub fn as_str(&self) -> &str {
        self.name
    }
}

/// Closed tables are reused with their buffers, so that steady traffic allocates nothing.
pub struct Tables {
    tables: Vec<Table>,
    closed: Vec<usize>,
    by_name: HashTable<usize>,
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

    /// The place of a request's table, for indexing, or else what it takes to open one.
    #[inline]
    pub fn find<'a>(&self, name: &'a str) -> std::result::Result<usize, UnusedName<'a>> {
        let is_match = |&place: &usize| self.tables[place].name == name;
        let bucket = self.name_hasher.hash_one(name);
        let place = self.by_name.find(bucket, is_match);
        place.copied().ok_or(UnusedName { name, bucket })
    }

    pub fn require(&self, name: &str) -> Result<usize> {
        self.find(name).map_err(|_| unknown(name))
    }

    /// Opens an empty table, and returns its place.
    #[inline(always)]
    pub fn open(&mut self, UnusedName { name, bucket }: UnusedName<'_>) -> usize {
        let place = self.closed.pop().unwrap_or_else(|| self.grow());
        name.clone_into(&mut self.tables[place].name);
        let rehash = |&place: &usize| self.name_hasher.hash_one(&self.tables[place].name);
        self.by_name.insert_unique(bucket, place, rehash);
        place
    }

    /// Takes over a reference to each of `blocks`, in a table with no name.
    pub fn hold(&mut self, blocks: impl Iterator<Item = BlockId>) -> Detached {
        let place = self.closed.pop().unwrap_or_else(|| self.grow());
        self.tables[place].rows[0].blocks.extend(blocks);
        Detached(place)
    }

    #[cold]
    fn grow(&mut self) -> usize {
        self.tables.push(Table {
            name: String::new(),
            rows: (0..self.num_groups).map(|_| Row::default()).collect(),
            prompt: Prompt::default(),
            is_cramped: false,
            num_reused: 0,
            num_published: 0,
            tip: ROOT,
            last_state: 0,
            checkpoints: Vec::new(),
            keeps_own_blocks: false,
            duplicates: Vec::new(),
            replaced: Vec::new(),
            stretches: Vec::new(),
            hint: Hint::default(),
            is_preempted: false,
        });
        self.tables.len() - 1
    }

    /// Takes a table's name away, so that the name can open another.
    #[inline]
    pub fn detach(&mut self, name: &str) -> Result<Detached> {
        let is_match = |&place: &usize| self.tables[place].name == name;
        match self
            .by_name
            .find_entry(self.name_hasher.hash_one(name), is_match)
        {
            Ok(entry) => {
                let (place, _) = entry.remove();
                // A remap would go to whoever has the name next.
                self.tables[place].duplicates.clear();
                Ok(Detached(place))
            }
            Err(_) => Err(unknown(name)),
        }
    }

    /// Empties a table, once `give_back` has seen what it held.
    #[inline]
    pub fn close(&mut self, Detached(place): Detached, give_back: impl FnOnce(&Table)) {
        let table = &mut self.tables[place];
        give_back(table);
        table.rows.iter_mut().for_each(Row::clear);
        (table.num_reused, table.num_published, table.last_state) = (0, 0, 0);
        table.tip = ROOT;
        table.checkpoints.clear();
        table.replaced.clear();
        table.stretches.clear();
        (table.hint, table.is_preempted) = (Hint::default(), false);
        self.closed.push(place);
    }

    /// Every table: named, detached, or closed and empty.
    pub fn iter(&self) -> impl Iterator<Item = &Table> {
        self.tables.iter()
    }
}

impl std::ops::Index<usize> for Tables {
    type Output = Table;

    fn index(&self, place: usize) -> &Table {
        &self.tables[place]
    }
}

impl std::ops::IndexMut<usize> for Tables {
    fn index_mut(&mut self, place: usize) -> &mut Table {
        &mut self.tables[place]
    }
}

#[cold]
fn unknown(name: &str) -> Error {
    Error::UnknownRequest(name.to_owned())
}
