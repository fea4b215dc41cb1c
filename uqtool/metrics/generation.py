"""Scores of generated text, and of the probabilities of reference tokens."""

import re
import unicodedata
from collections.abc import Iterable, Sequence
from functools import cache
from typing import Any

import numpy as np

from uqtool.metrics.calibration import (
    BINS,
    CONFIDENCE,
    COUNT,
    HITS,
    bin_sums,
    ece_from_sums,
    equal_width_bins,
)
from uqtool.metrics.estimates import Array, Estimate, Frame, Statistic, Z, estimate, undefined

HAN = re.compile("[\u3400-\u9fff\uf900-\ufaff\U00020000-\U0002fa1f]")
# Written without spaces: kana, Thai, Lao, Tibetan, Burmese and Khmer. Korean needs MeCab otherwise.
UNSPACED = re.compile("[\u3040-\u30ff\u0e00-\u109f\u1780-\u17ff\uac00-\ud7af]")
SHARE = 0.1  # of the letters

NGRAMS = 4


def bleu_tokeniser(references: Iterable[str]) -> str:
    text = "".join(references)
    least = SHARE * sum(map(str.isalpha, text))
    if len(UNSPACED.findall(text)) > least:
        return "char"
    return "zh" if len(HAN.findall(text)) > least else "13a"


class AnyScript:
    """A tokeniser for rouge-score, whose own drops every letter outside a to z."""

    def tokenize(self, text: str) -> list[str]:
        stemmer, international, chinese, characters = _tokenisers()
        if text.isascii():
            return stemmer.tokenize(text)
        tokens: list[str] = []
        for word in international(unicodedata.normalize("NFKC", text).casefold()).split():
            divide = characters if UNSPACED.search(word) else chinese if HAN.search(word) else str
            for part in divide(word).split():
                if part.isascii():
                    tokens += stemmer.tokenize(part)
                elif any(unicodedata.category(each)[0] in "LMN" for each in part):
                    tokens.append(part)
        return tokens


@cache
def _tokenisers() -> tuple[Any, ...]:
    from rouge_score.tokenizers import DefaultTokenizer
    from sacrebleu.tokenizers.tokenizer_char import TokenizerChar
    from sacrebleu.tokenizers.tokenizer_intl import TokenizerV14International
    from sacrebleu.tokenizers.tokenizer_zh import TokenizerZh

    stemmer = DefaultTokenizer(use_stemmer=True)
    return stemmer, TokenizerV14International(), TokenizerZh(), TokenizerChar()


def token_scores(nll: Array, confidence: Array, correct: Array) -> Frame:
    """Sum one row's tokens."""
    bins = bin_sums(confidence, correct, equal_width_bins(confidence))
    return {"token_nll": np.array(nll.sum()), "token_bins": bins.ravel()}


def rouge_l(texts: Sequence[str], references: Sequence[str]) -> Array:  # (rows,)
    """Return the F-measure of the longest common subsequence, with stemming."""
    from rouge_score.rouge_scorer import RougeScorer

    scorer = RougeScorer(["rougeL"], tokenizer=AnyScript())
    pairs = zip(references, texts, strict=True)
    return np.array([scorer.score(*pair)["rougeL"].fmeasure for pair in pairs], dtype=np.float64)


def bleu_counts(
    texts: Sequence[str], references: Sequence[str], tokeniser: str = "13a"
) -> Array:  # (rows, 10)
    """Return each row's two lengths, its matching n-grams and all its n-grams."""
    from sacrebleu import BLEU

    scorer = BLEU(effective_order=True, tokenize=tokeniser)
    scores = [scorer.sentence_score(t, [r]) for t, r in zip(texts, references, strict=True)]
    return np.array([[s.sys_len, s.ref_len, *s.counts, *s.totals] for s in scores], np.float64)


def corpus_bleu(counts: Array) -> Array:  # (..., 10) -> (...), from 0 to 1
    """Return BLEU without smoothing. Sums and means of the rows' counts give the same."""
    length, wanted = counts[..., 0].clip(min=1e-12), counts[..., 1]
    precisions = counts[..., 2 : 2 + NGRAMS] / counts[..., 2 + NGRAMS :].clip(min=1e-12)
    return np.exp(np.minimum(0, 1 - wanted / length)) * precisions.prod(axis=-1) ** (1 / NGRAMS)


def statistics(frame: Frame) -> dict[str, Statistic]:
    found = {}
    if "rouge_l" in frame:
        found["rouge_l"] = Statistic.mean(frame["rouge_l"])
    if "bleu_counts" in frame:
        found["bleu"] = Statistic(frame["bleu_counts"], corpus_bleu)
    if "token_nll" in frame:
        bins = frame["token_bins"].reshape(-1, BINS, 5)
        tokens = bins[:, :, COUNT].sum(axis=1)
        totals = np.stack([frame["token_nll"], tokens], axis=1)
        if not found:
            found["perplexity"] = Statistic(totals, lambda m: np.exp(m[..., 0] / m[..., 1]))
        found["nll"] = Statistic(totals, lambda means: means[..., 0] / means[..., 1])
        found["ece"] = pooled_ece(bins, tokens)
    return found


def pooled_ece(bins: Array, tokens: Array) -> Statistic:
    """Of all the rows' tokens together. `bins` is (rows, BINS, 5)."""
    gaps = bins[:, :, HITS] - bins[:, :, CONFIDENCE]

    def interval(inflation: float) -> Estimate:
        if not tokens.any():
            return undefined("there is nothing to measure it on")
        known = ece_from_sums(bins.sum(axis=0), len(bins), inflation)
        if known["value"] is None:
            return known
        # A text's tokens err together, so the spread between rows can be the wider one.
        influence = gaps @ np.sign(gaps.sum(axis=0)) - known["value"] * tokens
        reach = Z * np.sqrt(inflation * np.square(influence).sum()) / tokens.sum()
        low = max(0, min(known["low"], known["value"] - reach))
        high = max(known["high"], known["value"] + reach)
        return known | estimate(known["value"], low, high, len(bins))

    return Statistic(
        np.column_stack([gaps, tokens]),
        lambda means: np.abs(means[..., :-1]).sum(axis=-1) / means[..., -1].clip(min=1e-300),
        interval,
    )
