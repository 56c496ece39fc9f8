"""The engine to simulate: a recording's own, or a model's on a named GPU."""

from dataclasses import replace
from typing import NamedTuple

from kvtide._core.layout import Group, State
from kvtide._sizes import cdiv, format_size
from kvtide.replay._geometry import Geometry
from kvtide.replay._requests import TOKENS_PER_ID, Recorded
from kvtide.simulate._engine import MAX_NUM_SEQS, Engine
from kvtide.simulate._fit import MIN_STEPS, fit_costs
from kvtide.simulate._gpus import GPUS, Shape

# What activations, CUDA graphs and the like are taken to need on each GPU.
_OVERHEAD_BYTES = 8 << 30
# Longer blocks are used only while a mean prompt has this many, so they cost it under 1% of hits.
_MIN_BLOCKS_IN_A_PROMPT = 64


class Plan(NamedTuple):
    engine: Engine
    summary: str
    assumptions: list[str]


def recorded_plan(recorded: Recorded) -> Plan:
    steps, geometry = recorded.steps, recorded.geometry
    if len(steps) < MIN_STEPS or geometry.block_bytes is None:
        raise ValueError(
            f"the recording has timed {len(steps)} steps, and step costs need {MIN_STEPS}. Record "
            "for longer with this release of kvtide, or give --model and --gpu"
        )
    costs, error = fit_costs(steps)
    if not costs.per_token:
        raise ValueError(
            "the recording's steps do not show what a prompt's tokens cost. Record some longer "
            "prompts, or give --model and --gpu"
        )
    max_num_seqs = recorded.max_num_seqs or MAX_NUM_SEQS
    engine = Engine(costs, geometry, geometry.template.num_blocks, max_num_seqs=max_num_seqs)
    assumptions = [
        f"Step costs are fitted to {len(steps):,} of the engine's steps, with a median error of "
        f"{error:.0%}. Those had at most {max(step.num_requests for step in steps):,} requests and "
        f"{max(step.num_tokens for step in steps):,} tokens. Larger steps are extrapolated.",
        "Sizes in bytes are those of one device.",
    ]
    if recorded.num_draft_tokens:
        assumptions.append(
            "The engine used speculative decoding, which is not simulated. Here a step gives each "
            "answer one token, so the real engine decodes faster."
        )
    return Plan(engine, "the recorded engine", assumptions)


def modelled_plan(
    shape: Shape, geometry: Geometry, gpu_name: str, num_gpus: int, num_ranks: int
) -> Plan:
    """Each rank has `num_gpus`, and its pool is what the weights leave of their memory."""
    assert geometry.block_bytes is not None, "this geometry is a model's"
    shape = shape.spread_over(num_ranks)
    gpu, num_copies = GPUS[gpu_name].times(num_gpus), max(num_gpus // shape.num_kv_heads, 1)
    gpu = gpu._replace(kv_bandwidth=gpu.kv_bandwidth / num_copies)
    room = gpu.memory_bytes - shape.weight_bytes - num_gpus * _OVERHEAD_BYTES
    weights = format_size(round(shape.weight_bytes))
    if (num_blocks := int(room / num_copies / geometry.block_bytes)) < 2:
        raise ValueError(
            f"weights of {weights} leave no room for a pool on {num_gpus} {gpu_name}. Choose "
            "another --gpu, --tensor-parallel-size or --weight-bits"
        )
    engine = Engine(gpu.costs(shape), geometry, num_blocks, gpu.link_bandwidth / num_copies)
    rates = "measured rates" if gpu_name == "H100" else "data sheet, scaled as an H100's rates are"
    assumptions = [
        f"Step costs follow from the {gpu_name}'s {rates}, with no time for the CPU or for "
        "communication. A real server is slower, so prefer its recording.",
        f"A rank's weights take {weights}, and other things {format_size(_OVERHEAD_BYTES)} of each "
        "GPU. The rest is the pool, unless --pool is given.",
    ]
    if shape.has_sparse_attention:
        assumptions.append("Sparse attention is costed as dense, so long contexts are too slow.")
    return Plan(engine, gpu_name if num_gpus == 1 else f"{num_gpus} {gpu_name}s", assumptions)


def with_longer_blocks(engine: Engine, mean_prompt_tokens: float) -> Engine:
    """The same memory in fewer blocks, since a step must be run whenever a block fills."""
    geometry, factor = engine.geometry, 1
    longest = min(TOKENS_PER_ID, mean_prompt_tokens / _MIN_BLOCKS_IN_A_PROMPT)
    while 2 * factor * geometry.block_size <= longest:
        factor *= 2
    # A state has one block however long that is, so its memory would not stay the same.
    if factor == 1 or any(isinstance(group.kind, State) for group in geometry.groups):
        return engine

    def lengthened(group: Group) -> Group:
        most = group.max_blocks_per_request and cdiv(group.max_blocks_per_request, factor) + 1
        return replace(group, block_size=factor * group.block_size, max_blocks_per_request=most)

    groups = list(map(lengthened, geometry.groups))
    layout = replace(geometry.template, groups=groups, hash_block_size=factor * geometry.hash_size)
    geometry = replace(geometry, template=layout, block_bytes=factor * engine.block_bytes)
    return replace(engine, geometry=geometry, num_blocks=engine.num_blocks // factor)
