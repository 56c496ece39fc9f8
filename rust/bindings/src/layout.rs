//! Builds a cache from the dataclasses of `kvtide._core.layout`.

use kvtide_core::{Cache, Group, LayerKind, Layout, Settings, StateRetention, Tier, Window};
use pyo3::prelude::*;

use crate::arguments::Count;
use crate::errors::{InvalidArgumentError, OrRaise};

#[derive(FromPyObject)]
pub struct LayoutArgument {
    num_blocks: Count,
    groups: Vec<GroupArgument>,
    hash_block_size: Count,
    hash_lookahead: Count,
    partial_hash_hits: bool,
    shared_prefix_checkpoint: bool,
    retention_interval: Option<Count>,
    extra_checkpoints: bool,
    min_last_chunk: Count,
    max_steps_in_flight: Count,
    eviction: String,
    detached_checkpoints: bool,
    num_host_blocks: Count,
}

#[derive(FromPyObject)]
struct GroupArgument {
    #[pyo3(from_py_with = layer_kind)]
    kind: LayerKind,
    block_size: Count,
    is_cached: bool,
    is_zeroed: bool,
    max_blocks_per_request: Option<Count>,
    same_step_hits: bool,
}

impl LayoutArgument {
    pub fn build(self) -> PyResult<Cache> {
        let eviction = self.eviction.parse().or_raise()?;
        let settings = Settings {
            hash_block_size: self.hash_block_size.0,
            hash_lookahead: self.hash_lookahead.0,
            partial_hash_hits: self.partial_hash_hits,
            shared_prefix_checkpoint: self.shared_prefix_checkpoint,
            retention: match self.retention_interval {
                None => StateRetention::All,
                Some(Count(0)) if self.extra_checkpoints => StateRetention::AsRoomAllows,
                Some(Count(0)) => StateRetention::ReplayBoundaries,
                Some(Count(interval)) => StateRetention::Every(interval),
            },
            min_last_chunk: self.min_last_chunk.0,
            max_steps_in_flight: self.max_steps_in_flight.0,
            detached_checkpoints: self.detached_checkpoints,
        };
        let groups = self.groups.into_iter().map(|it| Group {
            kind: it.kind,
            block_size: it.block_size.0,
            is_cached: it.is_cached,
            is_zeroed: it.is_zeroed,
            max_blocks_per_request: it.max_blocks_per_request.map(|count| count.0),
            same_step_hits: it.same_step_hits,
        });
        let layout = Layout::new(self.num_blocks.0, groups.collect(), settings).or_raise()?;
        let layout = (layout.with_tier(Tier::Host, self.num_host_blocks.0)).or_raise()?;
        Ok(Cache::with_history(layout, eviction))
    }
}

/// Each dataclass has the name and the fields of a variant of [`LayerKind`].
fn layer_kind(kind: &Bound<'_, PyAny>) -> PyResult<LayerKind> {
    let optional = |name| kind.getattr(name)?.extract::<Option<Count>>();
    let field = |name| PyResult::Ok(kind.getattr(name)?.extract::<Count>()?.0);
    let window = || {
        PyResult::Ok(Window {
            lookback: field("lookback")?,
            extra_retained: field("extra_retained")?,
        })
    };
    Ok(match kind.get_type().name()?.to_str()? {
        "FullAttention" => LayerKind::FullAttention,
        "Rswa" => LayerKind::Rswa {
            window: field("window")?,
        },
        "SlidingWindow" => LayerKind::SlidingWindow(window()?),
        "DraftWindow" => LayerKind::DraftWindow {
            window: window()?,
            tail: field("tail")?,
        },
        "ChunkedLocal" => LayerKind::ChunkedLocal {
            chunk: field("chunk")?,
        },
        "CrossAttention" => LayerKind::CrossAttention,
        "Fixed" => LayerKind::Fixed {
            num_blocks: field("num_blocks")?,
        },
        "State" => LayerKind::State {
            num_speculative: field("num_speculative")?,
            checkpoint_stride: optional("checkpoint_stride")?.map(|count| count.0),
        },
        other => {
            let message = format!("{other} is not a kind of layer");
            return Err(InvalidArgumentError::new_err(message));
        }
    })
}
