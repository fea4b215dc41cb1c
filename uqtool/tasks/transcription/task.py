"""Which words of a transcript to trust, and how wrong each clip's is likely to be."""

import json
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
from scipy.special import expit, logit

from uqtool.backbones.loading.locate import ModelFiles
from uqtool.backbones.units import architecture_of
from uqtool.data.guessing import first_named, only_one, usually_named
from uqtool.data.inputs import Inputs, Items
from uqtool.data.labels import cell_text
from uqtool.data.lists import first_cells
from uqtool.data.names import LABEL_RANKS
from uqtool.data.numbers import read_numbers
from uqtool.data.rows import Rows
from uqtool.data.schema import InputSchema
from uqtool.data.table import Table
from uqtool.decisions.policy import Rules
from uqtool.decisions.selection import RISK, RiskController
from uqtool.errors import InputError
from uqtool.heads.binary.head import fit_logistic
from uqtool.heads.predictions import as_array
from uqtool.messages import listing, note, percent
from uqtool.metrics import ranking
from uqtool.metrics.estimates import Array, Frame, Statistic
from uqtool.metrics.units import mean_over
from uqtool.sampling import numbered
from uqtool.tasks.base import Trait
from uqtool.tasks.columns import ColumnRoles, with_inputs
from uqtool.tasks.results import Facts, Report, Scored, Wording, objects, reworded
from uqtool.tasks.transcription.grading import grade, pieces
from uqtool.tasks.transcription.reader import STATISTICS, WORD_BYTES, SpeechReader
from uqtool.tasks.units import Judged, UnitHead, UnitTask

RECOGNISERS = ("ForCTC", "ForConditionalGeneration", "ForSpeechToText", "SpeechEncoderDecoderModel")
TEXT_RANKS = (("text", "sentence", "transcription", "transcript"), ("normalized text", "reference"))
TEXT_NAMES = tuple(name for rank in TEXT_RANKS for name in rank)
ENGLISH = {
    *("the", "and", "of", "to", "you", "it", "that", "he", "she", "with", "this", "have"),
    *("they", "what", "not", "are"),
}
LEAST_ENGLISH = 0.08  # of the words, of which English has about a fifth among those
WORD = {"text": pa.string(), "start": pa.int64(), "end": pa.int64(), "confidence": pa.float64()}
WORDED = reworded(
    accuracy={"meaning": "The share of the transcripts' words that are right."},
    nll={"meaning": "Surprise at whether each word is right. Lower is better."},
    ece={"meaning": "The gap between a word's confidence and being right, over 15 bins."},
    auroc={"meaning": "How often a right word outranks a wrong one.", "rank": "headline"},
    answered={"meaning": "The share of words that do not abstain."},
    answered_error={"meaning": "The share of those words that are wrong."},
    wer={"label": "WER", "meaning": "Edits for each word of the references.", "rank": "brief"},
    wer_rmse={
        "label": "Error of expected_wer",
        "meaning": "Its RMSE, against a clip's WER up to 1.",
        "rank": "headline",
    },
    clips_answered={"label": "Clips answered", "meaning": "The share that do not abstain."},
    clips_wer={"label": "Their WER", "meaning": "The mean over those clips, of each up to 1."},
)


class Transcription(UnitTask):
    traits = frozenset[Trait]({"head", "claims", "speech"})
    reader_type, statistics_width, details_width = SpeechReader, STATISTICS, WORD_BYTES
    unit_name, label_names, fixed_options = "words", TEXT_NAMES, ("language",)

    @classmethod
    def is_made_for(cls, model: ModelFiles | None) -> bool:
        is_audio = model is not None and model.modality == "audio"
        return is_audio and architecture_of(model).endswith(RECOGNISERS)

    @classmethod
    def recognises(cls, table: Table, model: ModelFiles | None, options: Any) -> bool:
        """Its encoder also serves for classes, and a few texts that recur are classes."""
        if model is None or model.modality != "audio":
            return False
        named = options.label_column or usually_named(table, LABEL_RANKS) or TEXT_NAMES
        if (column := first_named(table, named)) is None:
            return False
        texts = [each for each in first_cells(table, column) if isinstance(each, str)]
        is_named = column in map(table.find, TEXT_NAMES) and not options.label_column
        is_prose = 2 * sum(len(pieces(each)) > 1 for each in set(texts)) > max(len(texts), 10)
        return is_prose or (is_named and cls.is_made_for(model))

    @classmethod
    def find_roles(
        cls, name: str, table: Table, model: ModelFiles | None, options: Any
    ) -> ColumnRoles:
        if model is None or not cls.is_made_for(model):
            raise InputError(
                "Transcripts need a speech recogniser as MODEL, such as Whisper or a CTC model. If "
                "the texts are classes, pass --task classification."
            )
        named = options.label_column[:1] or usually_named(table, (*TEXT_RANKS, *LABEL_RANKS))
        found = [table.require(each, "--label-column") for each in named or ["text"]]
        column = only_one(table, found, "the transcripts", "--label-column")
        note(f"Transcripts: {column} (--label-column).")
        roles = with_inputs(table, name, "audio", [column], options)
        language = _language(table, column, model, options.language)
        return replace(roles, prompting={"language": language})

    def refit_options(self, schema: InputSchema, table: Table, options: Any) -> dict[str, Any]:
        return dict(schema.prompting or {})

    def read_inputs(
        self, schema: InputSchema, table: Table, given: Sequence[str], labels: Sequence[str]
    ) -> Inputs:
        """In NeMo's manifests, `offset` and `duration` cut a clip from a longer file."""
        items = schema.read(table, given, labels)
        offset, duration = table.find("offset"), table.find("duration")
        if offset is None or duration is None:
            return items
        assert isinstance(items, Items)
        starts, lengths = read_numbers(table, offset), read_numbers(table, duration)

        def clip(row: int) -> Any:
            if np.isnan(starts[row]):
                return items.raw(row)
            samples, rate = items[row]
            end = None if np.isnan(lengths[row]) else round((starts[row] + lengths[row]) * rate)
            return samples[round(starts[row] * rate) : end], rate

        return replace(items, raw=clip)

    def read_targets(self, table: Table, columns: list[str], label_map: dict[str, str]) -> Array:
        texts = [cell_text(each) or "" for each in table.column(columns[0]).to_pylist()]
        if empty := [at for at, each in enumerate(texts) if not pieces(each)]:
            fix = "has no words, so the clip has no error rate. Transcribe it, or remove the row."
            table.refuse(dict.fromkeys(empty, f"{columns[0]!r} {fix}"))
        return objects(texts)

    def identify(self, targets: Array) -> list[Any]:
        return list(map(pieces, targets))

    def graded(self, prediction: Judged, targets: Array) -> Array:
        return np.array([x for right, _ in _grades(prediction, targets) for x in right], dtype=bool)

    def is_scored(self, prediction: Judged, targets: Array | None) -> Array:
        """A decoder that loops is sure of every word, so those words always abstain."""
        return ~_truncated(prediction)[prediction.row]

    def completed(self, prediction: Judged, targets: Array, groups: Array) -> UnitHead:
        """The words' mean doubt runs low, as it knows nothing of words that were left out."""
        head, like = prediction.head, prediction.chance.logits
        kept = ~_truncated(prediction) & (prediction.features.counts > 0)
        edits, lengths = _edits(prediction, targets)
        errors, doubts = (edits / lengths).clip(max=1)[kept], _doubts(prediction)[kept, None]
        line = fit_logistic(like.new_tensor(doubts), like.new_tensor(errors))
        expected = _expected_wer(replace(prediction, head=UnitHead.of(head.judge, rows=line)))[kept]
        order = expected.argsort()
        table = np.column_stack([expected[order], errors[order], numbered(groups[kept][order])])
        return UnitHead.of(head.judge, rows=line, row_errors=like.new_tensor(table))

    def suspects(self, prediction: Judged, targets: Array) -> dict[str, Any]:
        return self.disputed(prediction, targets, word=[x.strip() for x in _spelt(prediction)])

    def columns(self, prediction: Judged, rules: Rules, outliers: Frame) -> dict[str, Any]:
        spelt, withheld, rows = _spelt(prediction), prediction.withheld(rules), []
        for at, is_truncated in zip(prediction.spans, _truncated(prediction), strict=True):
            text, words = "", []
            for unit in range(at.start, at.stop):
                text, word = (text + spelt[unit]).lstrip(), spelt[unit].strip()
                confidence = 0.0 if is_truncated else prediction.confidence[unit]
                end = len(text.rstrip())
                words.append(dict(zip(WORD, (word, end - len(word), end, confidence), strict=True)))
                if withheld is not None:
                    words[-1]["abstain"] = bool(withheld[unit] or is_truncated)
            rows.append((text.rstrip(), words))
        kind = pa.struct(WORD | ({} if withheld is None else {"abstain": pa.bool_()}))
        return {
            "prediction": [text for text, _ in rows],
            "expected_wer": _expected_wer(prediction),
            "truncated": _truncated(prediction),
            "words": pa.array([words for _, words in rows], pa.list_(kind)),
            **outliers,
            "abstain": _abstains(prediction, rules),
        }

    def row_scores(self, prediction: Judged, targets: Array | None, rules: Rules) -> Frame:
        frame = super().row_scores(prediction, targets, rules)
        if targets is None:
            return frame
        edits, lengths = _edits(prediction, targets)
        errors = (edits / lengths).clip(max=1)
        frame |= {
            "edits": edits,
            "reference_words": lengths,
            "wer_error": _expected_wer(prediction) - errors,
            "truncated": _truncated(prediction),
        }
        if rules.target_error:
            answered = ~_abstains(prediction, rules)
            frame |= {"clip_answered": answered, "answered_wer": errors * answered}
        return frame

    def statistics(self, frame: Frame) -> dict[str, Statistic]:
        found = super().statistics(frame) | {
            "wer": mean_over(frame["edits"], frame["reference_words"]),
            "wer_rmse": Statistic(frame["wer_error"][:, None] ** 2, lambda x: np.sqrt(x[..., 0])),
        }
        if "clip_answered" in frame:
            found["clips_answered"] = Statistic.share(frame["clip_answered"])
            found["clips_wer"] = ranking.ratio(frame["answered_wer"], frame["clip_answered"])
        return found

    def tallies(self, scored: Scored) -> dict[str, Any]:
        return {"truncated": int(scored.frames["fitted"]["truncated"].sum())}

    def decoded(self, prediction: Judged) -> list[str]:
        words = list(zip(_spelt(prediction), prediction.confidence.round(3).tolist(), strict=True))
        return [json.dumps(words[at]) for at in prediction.spans]

    def illustration(self, rows: Rows, scored: Scored, row: int) -> dict[str, Any]:
        return {"words": json.loads(scored.outputs["fitted"][row])}

    def facts(self, rows: Rows, scored: Scored, row: int) -> Facts:
        return [] if rows.targets is None else [("reference", rows.targets[row])]

    @classmethod
    def wording(cls, figures: Report) -> Wording:
        return Wording(WORDED, "words", original="the raw confidence", scaling="Platt scaling")

    @classmethod
    def findings(cls, report: Report) -> Iterator[str]:
        fitted = report["models"]["fitted"]
        if "clips_answered" in fitted:
            wer = fitted["clips_wer"]["value"]
            yield "The target error is of the words written. It says nothing of those left out."
            yield (
                "No whole clip can be promised a WER so low."
                if wer is None
                else f"It answers {percent(fitted['clips_answered']['value'])} of whole clips, "
                f"whose mean WER is {percent(wer)}."
            )
        if count := report["truncated"]:
            yield f"Transcripts that looped: {count:,}. Those abstain, and count only in WER."


def _language(table: Table, column: str, model: ModelFiles, given: str | None) -> str | None:
    """Left to itself, a model picks a language for each clip, and sometimes a wrong one."""
    known = [each[2:-2] for each in model.json("generation_config.json").get("lang_to_id") or ()]
    if not known:
        if given:
            raise InputError("This model has no choice of language. Leave --language out.")
        return None
    locale = first_named(table, ("locale", "language", "lang"))
    stated = set(map(str, first_cells(table, locale))) if locale else set()
    words = [word for each in first_cells(table, column) for word in pieces(str(each))]
    is_english = sum(each in ENGLISH for each in words) > LEAST_ENGLISH * len(words)
    found = given or (stated.pop() if len(stated) == 1 else "")
    if (code := found.lower().replace("_", "-").partition("-")[0]) not in known:
        code = "en" if is_english and not given and not stated else ""
    if not code:
        raise InputError(
            f"Name the speech's one language with --language: {listing(sorted(known), 120)}."
        )
    note(f"Language: {code} (--language).")
    return code


def _spelt(prediction: Judged) -> list[str]:
    spelt = prediction.details[:, 1:].astype(np.uint8)
    return [each.tobytes().rstrip(b"\0").decode(errors="ignore") for each in spelt]


def _truncated(prediction: Judged) -> Array:
    return as_array(prediction.features.layers["truncated"])


def _grades(prediction: Judged, targets: Array) -> list[tuple[list[bool], int]]:
    words = _spelt(prediction)
    return [grade(words[at], pieces(x)) for at, x in zip(prediction.spans, targets, strict=True)]


def _edits(prediction: Judged, targets: Array) -> tuple[Array, Array]:
    """Return each clip's number of edits, and of words in its reference."""
    edits = [count for _, count in _grades(prediction, targets)]
    return np.array(edits), np.array([len(pieces(each)) for each in targets])


def _doubts(prediction: Judged) -> Array:
    """Return the log-odds of each clip's mean doubt."""
    sums = np.bincount(prediction.row, 1 - prediction.confidence, prediction.rows)
    return logit((sums / prediction.features.counts.clip(min=1)).clip(1e-4, 1 - 1e-4))


def _expected_wer(prediction: Judged) -> Array:
    odds = _doubts(prediction)
    if (line := prediction.head.rows) is not None:
        odds = as_array(line(line.bias.new_tensor(odds[:, None])))[:, 0]
    return np.where(_truncated(prediction) | (prediction.features.counts == 0), 1, expit(odds))


def _abstains(prediction: Judged, rules: Rules) -> Array:
    """An error rate is no coin's toss, so the binomial test gets a part of its risk (Bentkus)."""
    if not rules.target_error or prediction.head.row_errors is None:
        return _truncated(prediction)
    expected, errors, groups = as_array(prediction.head.row_errors).T
    clips = RiskController(-expected, errors, expected, groups.astype(np.int64), RISK / math.e)
    is_safe = -_expected_wer(prediction) >= clips.lowest_safe_score(rules.target_error) - 1e-9
    return ~is_safe | _truncated(prediction) | as_array(rules.flagged)
