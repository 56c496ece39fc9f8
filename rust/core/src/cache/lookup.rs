//! Before a request starts: looking its prefix up, and its time in the scheduler's queue.

use super::state::Cache;
use crate::chain::Chain;
use crate::error::Result;
use crate::eviction::WaitingRequest;
use crate::index::{Hit, LookupCursor, Path};

impl Cache {
    /// Finds the device's longest prefix of at most `max_tokens` tokens, for a request of `length`.
    pub fn lookup(
        &self,
        chain: &(impl Chain + ?Sized),
        max_tokens: usize,
        length: usize,
    ) -> Result<Hit> {
        Ok(self.path(chain, max_tokens, length)?.hit())
    }

    /// An upper bound on the hit of a request that asks at every step while it waits.
    ///
    /// It takes constant time while the end of the prefix stays as it was. So it can overlook a
    /// block that was lost from the middle.
    pub fn estimate_hit(
        &self,
        chain: &(impl Chain + ?Sized),
        max_tokens: usize,
        cursor: &mut LookupCursor,
    ) -> Result<usize> {
        cursor.advance(&self.layout, self.pool.tree(), chain, max_tokens)
    }

    /// Whether a hit on any of these blocks must wait until the step being built has written it.
    pub fn any_unwritten(&self, ids: &[usize]) -> bool {
        let mut blocks = (ids.iter()).flat_map(|&id| self.pool.blocks().checked_id(id));
        blocks.any(|block| self.step.unwritten.contains(&block))
    }

    /// Whether the eviction policy takes notice of [`Cache::enqueue`] and of hints.
    pub fn heeds_requests(&self) -> bool {
        self.pool.evictor().heeds_requests()
    }

    /// Tells the eviction policy that a request of `length` tokens waits, so that it can protect
    /// the request's hit. For a request that is being preempted, call this before its free.
    pub fn enqueue(
        &mut self,
        request: &str,
        chain: &(impl Chain + ?Sized),
        length: usize,
        priority: i16,
    ) -> Result<()> {
        if !self.heeds_requests() || chain.num_hashes() == 0 {
            return Ok(());
        }
        let table = self.tables.find(request).ok();
        let waiting = WaitingRequest {
            hashes: chain.read(0..chain.num_hashes())?,
            length,
            priority,
            is_preempted: table.is_some(),
        };
        self.forget_wait(request);
        if let (Some(history), Some(table)) = (&mut self.history, table) {
            history.on_preempt(request, table);
        }
        let (evictor, mut context) = self.pool.evictor_mut();
        evictor.on_enqueue(request, waiting, &mut context);
        Ok(())
    }

    /// Records that a request waits no longer, if it did. [`Cache::allocate`] does this too.
    #[inline]
    pub fn dequeue(&mut self, request: &str) {
        if let Some(admission) = &mut self.admission {
            admission.on_dequeue(request);
        }
        if let Some(disk) = &mut self.disk {
            disk.on_dequeue(request);
        }
        self.tiers.loads.release(request, &mut self.pool);
        self.forget_wait(request);
    }

    /// Undoes [`Cache::enqueue`].
    #[inline]
    fn forget_wait(&mut self, request: &str) {
        if let Some(history) = &mut self.history {
            history.on_dequeue(request);
        }
        let (evictor, mut context) = self.pool.evictor_mut();
        evictor.on_dequeue(request, &mut context);
    }

    /// Ends the protection of the prefixes whose [TTL](crate::Hint::ttl_deadline) is due by `now`.
    pub fn expire_ttl_pins(&mut self, now: u64) {
        let (evictor, mut context) = self.pool.evictor_mut();
        evictor.on_time(now, &mut context);
    }

    pub(super) fn path(
        &self,
        chain: &(impl Chain + ?Sized),
        max_tokens: usize,
        length: usize,
    ) -> Result<Path<'_>> {
        Path::find(&self.layout, self.pool.tree(), chain, max_tokens, length)
    }
}
