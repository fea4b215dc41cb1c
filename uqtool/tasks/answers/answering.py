"""One greedy answer for each prompt, with how sure the model was and the states that wrote it."""

import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize

from uqtool.backbones.feature_cache import Columns
from uqtool.backbones.generator import Generator
from uqtool.backbones.precision import without_tf32
from uqtool.backbones.stages import first_tensor
from uqtool.backbones.units import log_odds
from uqtool.errors import InputError
from uqtool.tasks.answers.grading import REASONING_ENDS, REASONING_STARTS
from uqtool.tasks.answers.prompts import Prompt, Prompter

STATISTICS = 11  # the first is the answer's log-probability, and the last its log-odds
LETTER_MASS = 3  # for choices, the statistic that holds the letters' total log-probability
BYTES_A_TOKEN = 48  # in the cache, whose columns have one width
SUREST = -1e-6  # log-probability


@dataclass
class Draft:
    """An answer as it is written. `start`, `spelt` and `text` leave out finished reasoning."""

    tokens: list[int] = field(default_factory=list)
    start: int = 0  # among the tokens
    spelt: str = ""  # with special tokens
    text: str = ""
    is_done: bool = False


class Answerer:
    def __init__(self, generator: Generator, prompter: Prompter) -> None:
        self.generator = generator
        self.network, self.is_causal = generator.network, generator.is_causal
        self.prompter, self.tokenizer = prompter, prompter.tokenizer
        decoder = self.network if self.is_causal else self.network.get_decoder()
        stacks = _stacks_that_run(decoder, generator.probe)
        if not stacks:
            raise InputError(f"The layers of {type(self.network).__name__} cannot be found.")
        blocks = max(stacks, key=lambda each: sum(x.numel() for x in each.parameters()))
        # Later layers, and several together, tell less of whether an answer is right.
        self.middle = blocks[max(round(len(blocks) / 2) - 1, 0)]
        ends = self.network.generation_config.eos_token_id
        self.ends = {*(ends if isinstance(ends, list) else [ends]), *prompter.ends}
        self._spelling = cache(self.tokenizer.decode)

    @torch.no_grad()
    def __call__(self, prompts: Sequence[Prompt]) -> Columns:
        columns = self.read(prompts) | {"cut": torch.tensor([each.is_cut for each in prompts])}
        return {name: values.cpu() for name, values in columns.items()}

    @without_tf32()
    def read(self, prompts: Sequence[Prompt]) -> Columns:
        if prompts[0].choices:
            return self._choose(prompts)
        return self._judge(prompts) if prompts[0].answer else self._write(prompts)

    def _write(self, prompts: Sequence[Prompt]) -> Columns:
        batch = self.generator.pad([each.tokens for each in prompts], generating=True)
        limit = self.prompter.new_tokens
        drafts = [Draft(spelt=self.prompter.forced_start) for _ in prompts]
        steps: list[Tensor] = []
        states: list[Tensor] = []
        logits: list[Tensor] = []

        def after_step(tokens: Tensor, _: object, **__: object) -> Tensor:
            steps.append(_token_statistics(logits.pop(), tokens[:, -1]))
            states.append(seen[self.middle][:, -1].float().clone())
            if len(steps) == 1:
                pooled.append(self._pooled(seen, batch["attention_mask"]))
            for draft, token in zip(drafts, tokens[:, -1].tolist(), strict=True):
                if not draft.is_done:
                    self._extend(draft, token)
            return torch.tensor([each.is_done for each in drafts], device=tokens.device)

        pooled: list[Tensor] = []
        keep = self.network.register_forward_hook(lambda *x: logits.append(x[2].logits[:, -1]))
        with keep, self._watching() as seen:
            self.generator.write(batch, max_new_tokens=limit, stopping_criteria=[after_step])
        counts = torch.tensor([len(each.tokens) for each in drafts], device=steps[0].device)
        is_real = torch.arange(len(steps), device=counts.device) < counts[:, None]
        lines = [self._final_text(each).encode(errors="replace") for each in drafts]
        size = BYTES_A_TOKEN * limit
        return {
            "last": pooled[0],
            **_summary(torch.stack(steps, dim=1), torch.stack(states, dim=1), is_real),
            "text": torch.tensor(
                [list(x[:size].ljust(size, b"\0")) for x in lines], dtype=torch.uint8
            ),
            "truncated": torch.tensor([not each.is_done for each in drafts]),
        }

    def _extend(self, draft: Draft, token: int) -> None:
        draft.tokens.append(token)
        draft.spelt += self._spelling(token)
        draft.text += self._spelling(token, skip_special_tokens=True)
        if REASONING_ENDS.search(draft.spelt):
            draft.start, draft.spelt, draft.text = len(draft.tokens), "", ""
        has_a_line = "\n" in draft.text.lstrip() and not REASONING_STARTS.search(draft.spelt)
        draft.is_done = token in self.ends or (has_a_line and self.prompter.stops_at_a_line)

    def _final_text(self, draft: Draft) -> str:
        """Reasoning that never ended leaves only its opening tag."""
        if reasoning := REASONING_STARTS.search(draft.spelt):
            return reasoning[0]
        tokens = draft.tokens[draft.start : -1 if draft.tokens[-1] in self.prompter.ends else None]
        text = self.tokenizer.decode(tokens, skip_special_tokens=True).strip()
        return text.partition("\n")[0].strip() if self.prompter.stops_at_a_line else text

    def _judge(self, prompts: Sequence[Prompt]) -> Columns:
        logits, states, is_real, pooled = self._forced(prompts)
        tokens = torch.tensor([x for each in prompts for x in each.answer], device=logits.device)
        steps = states.new_zeros(*is_real.shape, 3)
        steps[is_real] = _token_statistics(logits, tokens)
        return {"last": pooled, **_summary(steps, states, is_real)}

    def _choose(self, prompts: Sequence[Prompt]) -> Columns:
        logits, states, _, pooled = self._forced(prompts)
        counts = torch.tensor([each.choices for each in prompts], device=logits.device)
        every, letters = logits.float().log_softmax(dim=1), self.prompter.letters(int(counts.max()))
        scores = torch.stack([every[:, each].logsumexp(dim=1) for each in letters], dim=1)
        is_absent = torch.arange(len(letters), device=counts.device) >= counts[:, None]
        scores.masked_fill_(is_absent, -1e4)
        log_probs = scores.log_softmax(dim=1)
        (top, second), choice = log_probs.topk(2).values.T, log_probs.argmax(dim=1)
        statistics = top.new_zeros(len(top), STATISTICS)
        statistics[:, 0], statistics[:, 1] = top, top - second
        statistics[:, 2] = -(log_probs.exp() * log_probs).sum(dim=1)
        statistics[:, LETTER_MASS], statistics[:, -1] = scores.logsumexp(dim=1), log_odds(top)
        depths = normalize(states[:, 0]).repeat(1, 2)
        return {"last": pooled, "statistics": statistics, "depths": depths, "choice": choice}

    def _forced(self, prompts: Sequence[Prompt]) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Return the logits and states that predict each given token, or else the next."""
        lengths = [max(len(each.answer), 1) for each in prompts]
        if self.is_causal:
            batch = self.generator.pad([x.tokens + x.answer[:-1] for x in prompts])
            starts = [len(each.tokens) - 1 for each in prompts]
        else:
            batch, starts = self.generator.pad([x.tokens for x in prompts]), [0] * len(prompts)
            first = self.network.generation_config.decoder_start_token_id
            given = self.generator.pad([[first, *x.answer[:-1]] for x in prompts])
            batch["decoder_input_ids"] = given["input_ids"]
        device = batch["input_ids"].device
        start = torch.tensor(starts, device=device)
        offsets = torch.arange(max(lengths), device=device)
        is_real = offsets < torch.tensor(lengths, device=device)[:, None]
        rows = torch.arange(len(prompts), device=device)[:, None]
        where = rows, (start[:, None] + offsets) * is_real

        # Only these places need the whole vocabulary's logits.
        head = self.network.get_output_embeddings()
        narrowed = head.register_forward_pre_hook(lambda _, x: x[0][where][is_real][None])
        accepted = inspect.signature(self.network.forward).parameters
        uncached = {"use_cache": False} if "use_cache" in accepted else {}
        with narrowed, self._watching() as seen:
            logits = self.network(**batch, **uncached).logits[0]
        states = seen[self.middle][where].float()
        mask = batch["attention_mask"]
        if self.is_causal:
            mask = torch.arange(mask.shape[1], device=device) <= start[:, None]
        return logits, states, is_real, self._pooled(seen, mask)

    @contextmanager
    def _watching(self) -> Iterator[dict[nn.Module, Tensor]]:
        """Yield the latest output of the middle block, and of the encoder."""
        seen: dict[nn.Module, Any] = {}
        encoder = [] if self.is_causal else [self.network.get_encoder()]

        def keep(module: nn.Module, _: object, output: Any) -> None:
            seen[module] = output[0] if module in encoder else first_tensor(output)

        with ExitStack() as hooks:
            for module in (self.middle, *encoder):
                hooks.enter_context(module.register_forward_hook(keep))
            yield seen

    def _pooled(self, seen: dict[nn.Module, Tensor], mask: Tensor) -> Tensor:
        """The prompt's mean token, from which outliers are told."""
        tokens = seen[self.middle if self.is_causal else self.network.get_encoder()]
        total = normalize(tokens.float(), dim=2).where(mask[..., None] > 0, 0).sum(dim=1)
        return total / mask.sum(dim=1, keepdim=True)


@torch.no_grad()
def _stacks_that_run(decoder: nn.Module, run: Callable[[], object]) -> list[nn.ModuleList]:
    """Text never reaches a vision tower, which may be the largest stack."""
    stacks, ran = [x for x in decoder.modules() if isinstance(x, nn.ModuleList) and len(x)], set()
    with ExitStack() as hooks:
        for stack in stacks:
            hooks.enter_context(stack[0].register_forward_pre_hook(lambda x, _: ran.add(x)))
        run()
    return [stack for stack in stacks if stack[0] in ran]


def _token_statistics(logits: Tensor, tokens: Tensor) -> Tensor:  # (tokens, 3)
    """Return each token's log-probability, the entropy, and its lead over the best other token."""
    log_probs = logits.float().log_softmax(dim=1).clamp_min(-1e4)
    own = log_probs.gather(1, tokens[:, None])[:, 0]
    entropy = -torch.linalg.vecdot(log_probs.exp(), log_probs)
    rival = log_probs.scatter(1, tokens[:, None], -1e4).amax(dim=1)
    return torch.stack([own, entropy, own - rival], dim=1)


def sequence_statistics(
    steps: Tensor, is_real: Tensor
) -> Tensor:  # (rows, tokens, 3), (rows, tokens)
    count = is_real.sum(dim=1)
    own, entropy, lead = steps.where(is_real[..., None], 0).unbind(dim=2)
    total = own.sum(dim=1)
    statistics = [
        *(total, total / count, own.amin(dim=1), own[:, 0], (-total.clamp_max(SUREST)).log()),
        *(entropy.sum(dim=1) / count, entropy.amax(dim=1), entropy[:, 0]),
        *(lead.where(is_real, torch.inf).amin(dim=1), count.float().log(), log_odds(total)),
    ]
    return torch.stack(statistics, dim=1)


def _summary(steps: Tensor, states: Tensor, is_real: Tensor) -> Columns:
    """`states` is (rows, tokens, width)."""
    mean = states.where(is_real[..., None], 0).sum(dim=1)
    final = states[torch.arange(len(states), device=states.device), is_real.sum(dim=1) - 1]
    depths = torch.cat([normalize(mean), normalize(final)], dim=1)
    return {"statistics": sequence_statistics(steps, is_real), "depths": depths}
