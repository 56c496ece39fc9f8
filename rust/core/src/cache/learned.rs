//! What eviction and admission have learned, for the next start of the engine.
//!
//! That is the history with its reuse hazards, the policy's sense of what is usual, the cost of a
//! prefill, and whether holds pay. None of it names a block or depends on the weights, so at worst
//! it is a poor guess. The pool may have another size, and either side may lack a policy.

use super::state::Cache;
use crate::admission::SavedAdmission;
use crate::error::{Result, ensure};
use crate::eviction::{Evictor, SavedPolicy};
use crate::history::History;
use crate::saved::{Reader, Writer};

impl Cache {
    /// What has been learned so far. The oldest of the history is left out to keep within
    /// `max_bytes`. The rest always takes about 14 KB.
    ///
    /// ```
    /// # use kvtide_core::{Cache, Eviction, Layout};
    /// let start = |size| Ok(Cache::with_history(Layout::dense(size, 16)?, Eviction::Adaptive));
    /// let mut learned = start(100)?.export_learned(1 << 20);
    /// assert!(start(120)?.import_learned(&learned).is_ok());
    /// learned[100] ^= 1;
    /// assert!(start(120)?.import_learned(&learned).is_err());
    /// # Ok::<(), kvtide_core::Error>(())
    /// ```
    pub fn export_learned(&self, max_bytes: usize) -> Vec<u8> {
        let mut writer = Writer::new(max_bytes);
        writer.put_flag(self.admission.is_some());
        if let Some(admission) = &self.admission {
            admission.save(&mut writer);
        }
        writer.put_flag(matches!(self.pool.evictor(), Evictor::Adaptive(_)));
        if let Evictor::Adaptive(policy) = self.pool.evictor() {
            policy.save(&mut writer);
        }
        writer.put_flag(self.history.is_some());
        if let Some(history) = &self.history {
            history.ghosts.save(&mut writer);
        }
        writer.finish()
    }

    /// Goes on from what another cache had learned. Call it before the first request starts, and
    /// after [`enable_admission`](Self::enable_admission).
    pub fn import_learned(&mut self, bytes: &[u8]) -> Result<()> {
        ensure!(
            (self.history.iter()).all(|history| history.ghosts.now() == 0),
            InvalidArgument,
            "the cache has a history of its own already"
        );
        let mut reader = Reader::new(bytes)?;
        let admission = (reader.get_flag()?).then(|| SavedAdmission::read(&mut reader));
        let admission = admission.transpose()?;
        let policy = (reader.get_flag()?).then(|| SavedPolicy::read(&mut reader));
        let policy = policy.transpose()?;
        let mut history = History::new(&self.layout);
        if reader.get_flag()? {
            history.ghosts.restore(&mut reader)?;
        }
        reader.finish()?;

        if let Some((state, saved)) = self.admission.as_mut().zip(admission) {
            state.restore(saved);
        }
        if let (Evictor::Adaptive(adaptive), _) = self.pool.evictor_mut() {
            adaptive.restore(policy.unwrap_or_default(), &history);
        }
        if let Some(own) = &mut self.history {
            *own = history;
        }
        Ok(())
    }
}
