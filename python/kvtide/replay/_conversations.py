"""Datasets with a whole conversation in each row: ShareGPT, and chats for fine-tuning."""

from kvtide.replay import _anthropic
from kvtide.replay._fields import first_key, objects, one_of, show
from kvtide.replay._left_out import LeftOut, Place
from kvtide.replay._log import API_KEYS, ID_KEYS
from kvtide.replay._messages import Message, parse_message, system_prompt
from kvtide.replay._reader import Fields, Settings
from kvtide.replay._requests import Row, Trace, root_of
from kvtide.replay._timing import by_clients, turn_by_turn
from kvtide.replay._tokenizer import Answer
from kvtide.replay._tokens import TokenReader

_KEYS = ("conversations", "conversation", "messages")
_SIGNS_OF_A_REQUEST = (*API_KEYS, "timestamp", "choices", "continue_final_message")
_ROLES = {
    **dict.fromkeys(["human", "user"], "user"),
    **dict.fromkeys(["gpt", "chatgpt", "bing", "bard", "assistant", "function_call"], "assistant"),
    **dict.fromkeys(["observation", "tool"], "tool"),
    "system": "system",
}
_ASKING_ROLES = ("user", "tool")


class ConversationReader(TokenReader):
    """Makes a request for each answer, and one for a last question that has no answer."""

    contents = "a whole conversation"

    def __init__(self, settings: Settings, left_out: LeftOut) -> None:
        super().__init__(settings, left_out)
        self._conversations: list[list[Row]] = []

    @classmethod
    def recognizes(cls, fields: Fields) -> bool:
        """Under `messages`, a conversation differs from a request by ending with an answer."""
        if any(isinstance(fields.get(key), list) for key in (*ID_KEYS, "prompt")):
            return False
        if not isinstance(messages := fields.get("messages"), list):
            return any(isinstance(fields.get(key), list) for key in _KEYS)
        last = messages[-1] if messages and isinstance(messages[-1], dict) else {}
        is_answer = str(last.get("role")).strip().lower() == "assistant"
        return is_answer and not first_key(fields, *_SIGNS_OF_A_REQUEST)

    def accepts(self, fields: Fields) -> bool:
        return first_key(fields, *_KEYS) is not None

    def read(self, fields: Fields, place: Place) -> None:
        key = first_key(fields, *_KEYS)
        assert key is not None, "this reader has accepted the row"
        if key == "messages" and _anthropic.is_anthropic(fields):
            fields = _anthropic.as_chat(fields, lambda: self.tokenizer.takes_later_system)
        messages, first = system_prompt(fields), len(self.rows)
        for message in map(_message, objects(key, fields[key])):
            if message["role"] == "assistant" and not any(it["role"] == "user" for it in messages):
                continue  # Conversations that were split by length can start with an answer.
            if message["role"] == "assistant" and messages[-1]["role"] in _ASKING_ROLES:
                self._ask(messages, fields, self.tokenizer.answer(messages, message, fields))
            messages.append(message)
        if messages and messages[-1]["role"] in _ASKING_ROLES:
            self._ask(messages, fields, Answer())
        self._conversations.append(turn_by_turn(self.rows[first:]))

    def _ask(self, messages: list[Message], fields: Fields, answer: Answer) -> None:
        prompt = self.prompt_of(self.tokenizer.prompt(messages, fields), root_of(fields))
        self.add(self.row_of(prompt, answer))

    def finish(self) -> Trace:
        rows, timing = by_clients(self._conversations, self.settings.concurrency)
        return self.trace_of(
            rows, "Each row is a conversation, with a request for each turn.", timing
        )


def _message(turn: Fields) -> Message:
    if "role" in turn and "value" not in turn:
        return parse_message(turn)
    role = _ROLES[one_of("a turn's speaker", turn.get("from", turn.get("role")), _ROLES)]
    if not isinstance(text := turn.get("value", turn.get("content")), str):
        raise ValueError(f"the value of a turn must be a text, got {show(text)}")
    return {"role": role, "content": text}
