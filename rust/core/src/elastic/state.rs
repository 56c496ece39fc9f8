//! What elastic memory remembers between calls.

use std::collections::BTreeMap;

use hashbrown::HashMap;

use crate::blocks::ExtentState::{Draining, Mapped, Retiring};
use crate::blocks::{Blocks, Extents};
use crate::config::Layout;
use crate::error::{Result, ensure};
use crate::ids::{BlockId, GroupId};
use crate::pins::Pins;
use crate::pool::Pool;
use crate::requests::{TableId, Tables};
use crate::steps::{StepCounter, StepId};
use crate::tiers::TierState;

/// The blocks that an engine is able to move.
#[derive(Debug, Default, Clone, Copy, PartialEq, Eq)]
pub enum Movable {
    /// None, so a draining extent loses its cached blocks, and waits for those in use.
    #[default]
    Nothing,
    /// Those that no request uses.
    Cached,
    /// Those that requests use too, since the worker can patch its rows.
    All,
}

/// A column of a row.
pub type Cell = (GroupId, usize);

#[derive(Default)]
pub struct ElasticState {
    pub(super) extents: Extents,
    pub(super) movable: Movable,
    /// The leading extents that drain only when all the others do.
    pub(super) min_extents: usize,
    /// The latest step that has moved a block.
    pub(super) last_move: StepId,
    /// The changes to each request's rows that the worker has not been sent.
    pub(super) unsent: BTreeMap<TableId, BTreeMap<Cell, BlockId>>,
    /// For each retiring extent, the last step that may touch it.
    pub(super) last_steps: HashMap<usize, StepId>,
}

impl ElasticState {
    /// Whether an extent or a move waits for a step to be acknowledged, or to carry a patch.
    pub fn awaits_ack(&self, steps: &StepCounter) -> bool {
        self.extents.count(&[Retiring]) > 0
            || self.last_move > steps.acked()
            || !self.unsent.is_empty()
    }

    /// Drops a request's patches, as it ends or as the worker is about to be sent its whole rows.
    #[inline]
    pub fn forget_patches(&mut self, table: TableId) {
        if !self.unsent.is_empty() {
            self.unsent.remove(&table);
        }
    }

    #[inline]
    pub fn is_draining(&self) -> bool {
        self.extents.count(&[Draining]) > 0
    }

    /// Checks that only mapped extents give blocks, and that no unmapped one has any.
    pub fn check_integrity(&self, blocks: &Blocks) -> Result<()> {
        for (extent, &state) in self.extents.states().iter().enumerate() {
            let mut ids = self.extents.blocks_of(extent);
            ensure!(
                (ids.clone()).all(|block| blocks.is_draining(block) != (state == Mapped))
                    && (matches!(state, Mapped | Draining) || ids.all(|id| blocks.is_unmapped(id))),
                Corrupt,
                "extent {extent} is {state:?}, which disagrees with its blocks"
            );
        }
        Ok(())
    }
}

/// The operations on a cache's extents, from [`Cache::elastic`](crate::Cache::elastic).
///
/// ```
/// # use kvtide_core::{Cache, Layout};
/// let mut cache = Cache::new(Layout::dense(12, 16)?);
/// cache.elastic().enable(4)?;
/// assert_eq!(cache.usage().free(), 3); // The first extent has the null block.
///
/// for map in cache.elastic().grow(2) {
///     cache.elastic().complete(map.number, true)?;
/// }
/// assert_eq!(cache.usage().free(), 11);
///
/// cache.elastic().shrink_to(2);
/// assert_eq!(cache.usage().free(), 7);
/// assert_eq!(cache.elastic().take_unmaps(true)[0].extent, 2);
/// # Ok::<(), kvtide_core::Error>(())
/// ```
pub struct Elastic<'a> {
    pub(crate) state: &'a mut ElasticState,
    pub(crate) layout: &'a Layout,
    pub(crate) pool: &'a mut Pool,
    pub(crate) tables: &'a mut Tables,
    pub(crate) tiers: &'a TierState,
    pub(crate) pins: &'a Pins,
    pub(crate) steps: &'a StepCounter,
}
