//! Serves requests one at a time, with the calls that a scheduler makes.

use kvtide_core::{
    AllocRequest, BlockHash, Cache, Ending, Eviction, Group, Hint, LayerKind, Layout, Prompt,
    Settings, StateRetention, Step, Window,
};

const STEP_TOKENS: usize = 8192;

#[derive(Clone)]
pub struct Request {
    /// The hashes of its prompt and its answer.
    pub chain: Vec<BlockHash>,
    pub num_prompt_tokens: usize,
    pub num_answer_tokens: usize,
    pub priority: i16,
}

#[derive(Debug, Clone, Copy)]
pub enum Model {
    Dense,
    /// One group of full attention, and three of states.
    Hybrid,
    /// One group of full attention, and one with a window of four blocks.
    Window,
    /// One group of full attention, and five with such a window.
    ManyWindows,
}

/// A cache with kvtide's default checkpoints under adaptive eviction, and with stock's under LRU.
pub fn new_cache(model: Model, num_blocks: usize, block_size: usize, eviction: Eviction) -> Cache {
    let state = LayerKind::State {
        num_speculative: 0,
        checkpoint_stride: None,
    };
    let window = LayerKind::SlidingWindow(Window {
        lookback: 4 * block_size - 1,
        extra_retained: 0,
    });
    let kinds = match model {
        Model::Dense => &[LayerKind::FullAttention][..],
        Model::Hybrid => &[LayerKind::FullAttention, state, state, state],
        Model::Window => &[LayerKind::FullAttention, window],
        Model::ManyWindows => &[
            LayerKind::FullAttention,
            window,
            window,
            window,
            window,
            window,
        ],
    };
    let groups = kinds.iter().map(|&kind| Group::new(kind, block_size));
    let settings = Settings {
        retention: match eviction {
            Eviction::Lru => StateRetention::ReplayBoundaries,
            Eviction::Adaptive => StateRetention::AsRoomAllows,
        },
        ..Settings::new(block_size)
    };
    Cache::with_history(
        Layout::new(num_blocks, groups.collect(), settings).unwrap(),
        eviction,
    )
}

/// Serves the requests, and returns the percentage of their prompts' tokens that hit.
pub fn hit_rate(cache: &mut Cache, requests: &[Request]) -> f64 {
    let num_hit: usize = requests.iter().map(|it| serve(cache, it)).sum();
    let num_asked: usize = requests.iter().map(|it| it.num_prompt_tokens).sum();
    100.0 * num_hit as f64 / num_asked as f64
}

/// Serves a request, and returns the length of its hit.
pub fn serve(cache: &mut Cache, request: &Request) -> usize {
    let (chain, length) = (&request.chain, request.num_prompt_tokens);
    let hit = cache.lookup(chain, length - 1, length).unwrap();
    let prompt = Prompt {
        num_tokens: length,
        junction: hit.junction,
        ..Prompt::default()
    };
    let mut start = hit.num_tokens;
    while start < length + request.num_answer_tokens {
        cache.begin_step();
        let step = next_step(cache, &prompt, start, length + request.num_answer_tokens);
        if start == hit.num_tokens {
            let asked = AllocRequest {
                step,
                prompt,
                num_reused: start,
                ..AllocRequest::default()
            };
            cache.allocate("", &asked, chain).unwrap();
        } else {
            cache.advance("", &step).unwrap();
        }
        cache.publish("", step.end, chain).unwrap();
        if let Some(step_id) = cache.step_to_ack() {
            cache.dedup().remap_in_step(|_| start > hit.num_tokens);
            cache.ack(step_id);
        }
        start = step.end;
    }
    let ending = Ending {
        num_confirmed: start,
        is_complete: true,
        session: None,
        hint: Hint {
            priority: request.priority,
            ..Hint::default()
        },
    };
    let deferred = cache.defer_free("", ending).unwrap();
    cache.finish_free(deferred);
    hit.num_tokens
}

/// A chunk of the prompt, or else a decode. A decode takes 64 tokens at once, which is quicker.
fn next_step(cache: &Cache, prompt: &Prompt, start: usize, last: usize) -> Step {
    let step_to = |end| Step {
        end,
        num_slots: end,
        ..Step::prefill(start, prompt.num_tokens.max(start + 1))
    };
    if start >= prompt.num_tokens {
        return step_to(last.min(start + 64));
    }
    let offer = step_to(prompt.num_tokens.min(start + STEP_TOKENS));
    step_to(start + cache.split(&offer, prompt, STEP_TOKENS))
}
