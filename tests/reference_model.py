"""The right answers: transformers in float32, with no paged cache."""

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from demo import HANDBOOK, MODEL


class ReferenceModel:
    def __init__(self):
        self._model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
        self._text = AutoTokenizer.from_pretrained(MODEL).encode(HANDBOOK)

    def prompt(self, start, length):
        """Real text. Prompts with different starts share no block."""
        assert start + length <= len(self._text)
        return self._text[start : start + length]

    def greedy(self, prompt, num_tokens):
        """The tokens that follow, past any end-of-text, and the logprob of each."""
        tokens, logprobs, cache, fed = [], [], None, prompt
        for _ in range(num_tokens):
            with torch.no_grad():
                output = self._model(torch.tensor([fed]), cache=cache, use_cache=True)
            logprob, token = output.logits[0, -1].log_softmax(-1).max(-1)
            cache, fed = output.past_key_values, [int(token)]
            tokens += fed
            logprobs.append(float(logprob))
        return tokens, logprobs

    def assert_agrees(self, prompt, tokens, logprobs):
        """Logprobs too, since a few wrong keys often leave the likeliest token as it was."""
        expected_tokens, expected_logprobs = self.greedy(prompt, len(tokens))
        assert tokens == expected_tokens
        torch.testing.assert_close(logprobs, expected_logprobs, rtol=0, atol=2e-4)
