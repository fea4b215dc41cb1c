"""An extractive model's likeliest span of its context, with its statistics and states."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import normalize, pad

from uqtool.backbones.feature_cache import Columns
from uqtool.backbones.loading.locate import ModelFiles
from uqtool.backbones.units import ModelReader, architecture_of, log_odds
from uqtool.data.inputs import Items, read_texts
from uqtool.data.nested import only_item
from uqtool.data.table import Table
from uqtool.errors import InputError
from uqtool.tasks.answers.answering import STATISTICS
from uqtool.tasks.answers.rows import Prompting, Question

LONGEST_SPAN, LONGEST_WINDOW, LONGEST_QUESTION = 30, 384, 64  # tokens
RIVALS = 50  # of each window


def extracts(model: ModelFiles | None) -> bool:
    is_text = model is not None and model.modality == "text"
    return is_text and architecture_of(model).endswith("ForQuestionAnswering")


def read_passages(prompting: Prompting, table: Table, given: Sequence[str]) -> Items:
    """A context stays as it was written, so that offsets count its own characters."""
    if len(given) not in (0, 2):
        raise InputError("Give --input-column for the context, and then for the question.")
    context, question = (table.require(x, "--input-column") for x in given or prompting.asking)
    if empty := [at for at, each in enumerate(read_texts(table, context)) if not each]:
        table.refuse(dict.fromkeys(empty, f"{context!r} is empty. Give it some text."))
    cells = table.column(context).to_pylist()
    contexts = (table.as_written(str(only_item(x)), at) for at, x in enumerate(cells))
    rows = list(map(Question, read_texts(table, question), contexts))
    return Items("question", len(table), rows.__getitem__, table.where)


class SpanReader(ModelReader):
    version, auto_class = "spans/2", "AutoModelForQuestionAnswering"

    def read(self, item: Question) -> Columns:
        """Windows overlap by a third. All share one softmax, or each would be sure of something."""
        preprocessor = self.runnable.preprocessor
        tokenizer, size = preprocessor.tokenizer, preprocessor.max_length
        if not tokenizer.is_fast:
            raise InputError("This model's tokenizer gives no offsets. Use another model.")
        size = size if self.extractor.spec.max_length else min(size, LONGEST_WINDOW)
        asked = tokenizer(item.before, add_special_tokens=False, return_offsets_mapping=True)
        ends = [end for _, end in asked["offset_mapping"][: min(LONGEST_QUESTION, size // 4)]]
        windows = tokenizer(
            item.before[: max(ends, default=0)],
            item.context,
            truncation="only_second",
            max_length=size,
            stride=size // 3,
            return_overflowing_tokens=True,
            return_offsets_mapping=True,
        )
        logits, states, offsets = self._tokens(windows)
        if not len(offsets):
            raise InputError(f"The context of {item.before!r} has no words. Give it some text.")
        starts, stops = logits.log_softmax(dim=0).T
        later = pad(stops, (0, LONGEST_SPAN - 1), value=-1e4).unfold(0, LONGEST_SPAN, 1)
        scores, places = (starts[:, None] + later).flatten().topk(min(RIVALS, len(starts)))
        firsts = places // LONGEST_SPAN
        lasts = (firsts + places % LONGEST_SPAN).clamp_max(len(starts) - 1)
        first, last, best = firsts[0], lasts[0], scores[0]
        is_apart = (firsts > last) | (lasts < first)
        rival = scores[is_apart][0] if is_apart.any() else scores[-1]
        # Entropies, the span's length and its likeness to the question only add noise to these.
        statistics = [best, (best - rival).log1p(), logits[first, 0] + logits[last, 1]]
        statistics += [0 * best] * (STATISTICS - 1 - len(statistics)) + [log_odds(best)]
        return {
            "last": states.mean(dim=0),
            "statistics": torch.stack(statistics),
            "depths": normalize(states[torch.stack([first, last])]).flatten(),
            "span": torch.stack([offsets[first, 0], offsets[last, 1]]),
        }

    def _tokens(self, windows: Any) -> tuple[Tensor, Tensor, Tensor]:
        """Return each context token once, from the window in which it has most on both sides."""
        found: dict[tuple[int, int, int], tuple[int, Tensor, Tensor]] = {}
        names = [x for x in self.runnable.preprocessor.tokenizer.model_input_names if x in windows]
        for at, offsets in enumerate(windows["offset_mapping"]):
            batch = {name: torch.tensor([windows[name][at]]) for name in names}
            output = self.network(**self.runnable.placed(batch), output_hidden_states=True)
            logits = torch.stack([output.start_logits[0], output.end_logits[0]], 1).float().cpu()
            last = getattr(output, "hidden_states", None) or output.decoder_hidden_states
            states = last[-1][0].float().cpu()
            own = [place for place, part in enumerate(windows.sequence_ids(at)) if part == 1]
            for place in own:
                room = min(place - own[0], own[-1] - place)
                key = (*offsets[place], windows["input_ids"][at][place])
                if room > found.get(key, (-1,))[0]:
                    found[key] = room, logits[place], states[place]
        if not found:
            return torch.zeros(0), torch.zeros(0), torch.zeros(0)
        keys = sorted(found)
        _, scores, vectors = zip(*(found[key] for key in keys), strict=True)
        return torch.stack(scores), torch.stack(vectors), torch.tensor(keys)[:, :2]
