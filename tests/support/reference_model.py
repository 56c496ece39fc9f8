"""The right answers: transformers in float32, with no paged cache."""

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from support.chat import HANDBOOK, MODEL


class ReferenceModel:
    def __init__(self, model=MODEL, text=None, tolerance=2e-4):
        """`text` is the tokens that prompts are cut from, for a model with no tokenizer."""
        self._model = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
        self._text = text or AutoTokenizer.from_pretrained(model).encode(HANDBOOK)
        self._tolerance = tolerance

    def prompt(self, start, length):
        """A piece of the text. Prompts with different starts share no block."""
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
        torch.testing.assert_close(logprobs, expected_logprobs, rtol=0, atol=self._tolerance)

    def assert_output_agrees(self, output):
        """The same, for what an `LLM` answers to `greedy_params`."""
        (answer,) = output.outputs
        tokens = list(answer.token_ids)
        steps = zip(answer.logprobs, tokens, strict=True)
        logprobs = [step[token].logprob for step, token in steps]
        self.assert_agrees(output.prompt_token_ids, tokens, logprobs)


def greedy_params(num_tokens):
    from vllm import SamplingParams  # Slow to import, and the serving tests do without it.

    return SamplingParams(temperature=0, max_tokens=num_tokens, ignore_eos=True, logprobs=0)
