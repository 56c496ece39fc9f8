"""The blocks of streamed sessions, which vLLM keeps from one turn to the next."""

from typing import Any
from weakref import WeakSet

from vllm.v1.request import Request, RequestStatus

from kvtide._core.layout import Rswa


class Sessions:
    def __init__(self, scheduler: Any) -> None:
        self._scheduler = scheduler
        self._with_blocks = WeakSet[Request]()
        self.to_preempt: Request | None = None
        """The session to preempt as the next step begins, so that this step tells the workers."""

    def end_turn(self, session: Request) -> None:
        """Lets a session keep its blocks for its next turn, if they will be right for that."""
        # vLLM queues `None` for a session that its client has closed.
        if session.streaming_queue and session.streaming_queue[0] is None:
            return
        if self._can_resume_in_place(session):
            self._with_blocks.add(session)
        else:
            self._free_blocks(session)

    def forget_blocks(self, session: Request) -> None:
        self._with_blocks.discard(session)

    def free_between_turns(self, session: Request) -> None:
        """Frees the blocks that a session has kept while it waits for its next turn."""
        self._scheduler.kv_holding_waiting.remove_request(session)
        self._free_blocks(session)
        self._scheduler._enqueue_waiting_request(session)

    def choose_one_to_preempt(self) -> None:
        """Picks the last queued session that has both blocks and its next turn, if nothing runs.

        vLLM preempts only running requests, so such sessions could wait for each other for ever.
        """
        scheduler = self._scheduler
        for request in () if scheduler.running else scheduler.kv_holding_waiting:
            if request.status == RequestStatus.WAITING and request in self._with_blocks:
                self.to_preempt = request
                # vLLM can skip the steps after an empty one, until something else happens.
                scheduler._idle_step = None

    def preempt(self, session: Request) -> None:
        self.to_preempt = None
        if not session.is_finished():
            self._scheduler.kv_holding_waiting.remove_request(session)
            session.status = RequestStatus.RUNNING
            self._scheduler.preempt_between_steps(session)

    def _can_resume_in_place(self, session: Request) -> bool:
        """The next turn drops this one's last token, and takes the other outputs as its prompt."""
        scheduler = self._scheduler
        # A recurrent state cannot go back over a step in flight or a draft.
        is_ahead = session.num_in_flight_tokens or scheduler.num_spec_tokens
        if scheduler.has_mamba_layers and is_ahead:
            return False
        # A drafter that reads ahead has put the dropped token into its last slots.
        if scheduler.num_hash_lookahead_tokens:
            return False
        # R-SWA has freed the blocks of output tokens that it would now read as prompt.
        groups = scheduler.kv_cache_manager.layout.groups
        return not any(isinstance(group.kind, Rswa) for group in groups)

    def _free_blocks(self, session: Request) -> None:
        """Makes a session's next turn start from a prefix hit, as a preempted request does."""
        scheduler = self._scheduler
        if scheduler.aux_output_connector is not None:
            scheduler.aux_output_connector.request_finished(session)
        scheduler._free_request_blocks(session)
        self.forget_blocks(session)
        session.num_computed_tokens = session.num_output_placeholders = 0
        # Workers and connectors learn from this set that the block ids are stale.
        scheduler.reset_preempted_req_ids.add(session.request_id)
