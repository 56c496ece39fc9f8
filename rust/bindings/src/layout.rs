//! A cache's layout, as `kvtide._layout` describes it.

use kvtide_core::{Cache, Eviction, Group, LayerKind, Layout, Retention, Settings, Window};
use pyo3::prelude::*;

use crate::arguments::Count;
use crate::errors::{InvalidArgumentError, OrRaise};

/// Read from the attributes of a `kvtide._layout.Layout`.
#[derive(FromPyObject)]
pub struct LayoutArgument {
    num_blocks: Count,
    groups: Vec<GroupArgument>,
    hash_size: Count,
    hash_lookahead: Count,
    hits_inside_blocks: bool,
    junctions_inside_blocks: bool,
    retention_interval: Option<Count>,
    min_last_chunk: Count,
    max_steps_in_flight: Count,
    eviction: String,
    detached_checkpoints: bool,
}

#[derive(FromPyObject)]
struct GroupArgument {
    kind: String,
    sizes: Vec<Count>,
    block_size: Count,
    is_cached: bool,
    is_zeroed: bool,
    max_held: Option<Count>,
    same_step_hits: bool,
}

impl LayoutArgument {
    pub fn build(self) -> PyResult<Cache> {
        let eviction = match self.eviction.as_str() {
            "lru" => Eviction::Lru,
            "adaptive" => Eviction::Adaptive,
            other => {
                let message = format!("eviction is \"adaptive\" or \"lru\", not {other:?}");
                return Err(InvalidArgumentError::new_err(message));
            }
        };
        let settings = Settings {
            hash_size: self.hash_size.0,
            hash_lookahead: self.hash_lookahead.0,
            hits_inside_blocks: self.hits_inside_blocks,
            junctions_inside_blocks: self.junctions_inside_blocks,
            retention: match self.retention_interval {
                None => Retention::All,
                Some(Count(0)) => Retention::Landmarks,
                Some(Count(interval)) => Retention::Every(interval),
            },
            min_last_chunk: self.min_last_chunk.0,
            max_steps_in_flight: self.max_steps_in_flight.0,
            detached_checkpoints: self.detached_checkpoints,
        };
        let groups: PyResult<_> = self.groups.into_iter().map(GroupArgument::build).collect();
        let layout = Layout::new(self.num_blocks.0, groups?, settings).or_raise()?;
        Ok(Cache::with_history(layout, eviction))
    }
}

impl GroupArgument {
    fn build(self) -> PyResult<Group> {
        let sizes: Vec<_> = self.sizes.iter().map(|size| size.0).collect();
        let kind = match (self.kind.as_str(), &sizes[..]) {
            ("full attention", []) => LayerKind::FullAttention,
            ("prompt and window", &[window]) => LayerKind::PromptAndWindow { window },
            ("sliding window", &[reach, margin]) => {
                LayerKind::SlidingWindow(Window { reach, margin })
            }
            ("draft window", &[reach, margin, tail]) => LayerKind::DraftWindow {
                window: Window { reach, margin },
                tail,
            },
            ("chunked local", &[chunk]) => LayerKind::ChunkedLocal { chunk },
            ("cross attention", []) => LayerKind::CrossAttention,
            ("fixed", &[num_blocks]) => LayerKind::Fixed { num_blocks },
            ("state", &[num_scratch, stride]) => LayerKind::State {
                num_scratch,
                checkpoint_stride: (stride > 0).then_some(stride),
            },
            (kind, sizes) => {
                let message = format!("no kind of layer is {kind:?} with sizes {sizes:?}");
                return Err(InvalidArgumentError::new_err(message));
            }
        };
        Ok(Group {
            kind,
            block_size: self.block_size.0,
            is_cached: self.is_cached,
            is_zeroed: self.is_zeroed,
            max_held: self.max_held.map(|count| count.0),
            same_step_hits: self.same_step_hits,
        })
    }
}
