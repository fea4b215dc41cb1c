"""A recogniser's words, against transformers' own decoding and jiwer."""

import json
import shutil
from pathlib import Path

import jiwer
import numpy as np
import pandas as pd
import pytest
import soundfile
import torch
import transformers
from scipy.signal import resample_poly

import uqtool
from tests.backbones import tiny
from tests.commands.samples import values
from tests.tasks import proposals
from uqtool.data.inputs import items_in_memory
from uqtool.data.sources import Reader
from uqtool.tasks.transcription.grading import grade, pieces
from uqtool.tasks.transcription.reader import STATISTICS, WORD_BYTES, SpeechReader

pytestmark = pytest.mark.usefixtures("cli", "no_page")


@pytest.fixture(scope="module")
def model(given):
    out = given.root / "recogniser"
    with proposals.without_pages():
        uqtool.fit_head(proposals.recogniser(), proposals.clips(150), target_error=0.3, out=out)
    return out


def test_the_edits_are_jiwers():
    generator = np.random.default_rng(0)
    for _ in range(200):
        said, truth = (generator.choice([*"abcd"], generator.integers(1, 9)) for _ in range(2))

        right, edits = grade(said, truth)

        theirs = jiwer.process_words(" ".join(truth), " ".join(said))
        assert edits == theirs.substitutions + theirs.deletions + theirs.insertions
        assert sum(right) == theirs.hits


@pytest.mark.parametrize(
    ("words", "reference", "right"),
    [
        ([" It's", " 3,", " Café."], "ITS THREE CAFE\u0301", [True, True, True]),
        ([" well-known", " x"], "well shown x", [False, True]),
        (["你", "好", "吗"], "你好。", [True, True, False]),
    ],
)
def test_case_punctuation_and_the_spelling_of_small_numbers_do_not_count(words, reference, right):
    assert grade(words, pieces(reference))[0] == right


def test_transcripts_offsets_and_the_error_rate_are_right(model):
    rows = proposals.clips(60, seed=1)

    found, figures = uqtool.load(model).predict(rows), values(uqtool.evaluate(model, rows))

    expected = [proposals.heard(soundfile.read(x, dtype="float32")[0]) for x in rows.audio]
    assert [x.split() for x in found.prediction] == [x.split() for x in expected]
    for text, words in zip(found.prediction, found.words, strict=True):
        assert [text[x["start"] : x["end"]] for x in words] == text.split()
    assert figures["wer"] == pytest.approx(jiwer.wer([*rows.text], [x.lower() for x in expected]))
    assert figures["auroc"] > 0.85 and figures["answered"] > 0.3 > figures["answered_error"]


def write_folder(rows, folder):
    names = [Path(shutil.copy(x, folder)).name for x in rows.audio]
    pd.DataFrame({"file_name": names, "transcription": rows.text}).to_csv(
        folder / "metadata.csv", index=False
    )
    return folder


def write_common_voice(rows, folder):
    (folder / "clips").mkdir()
    names = [Path(shutil.copy(x, folder / "clips")).name for x in rows.audio]
    lines = (
        f"{at}\t{x}\t{y}\t2\ten" for at, (x, y) in enumerate(zip(names, rows.text, strict=True))
    )
    header = "client_id\tpath\tsentence\tup_votes\tlocale"
    (folder / "test.tsv").write_text("\n".join([header, *lines]))
    return folder / "test.tsv"


def write_nemo(rows, folder):
    """Its clips are parts of one recording."""
    samples = np.concatenate([soundfile.read(x)[0] for x in rows.audio])
    soundfile.write(folder / "all.wav", samples, proposals.RATE, "FLOAT")
    lines = (
        json.dumps({"audio_filepath": "all.wav", "offset": 0.3 * at, "duration": 0.3, "text": x})
        for at, x in enumerate(rows.text)
    )
    (folder / "manifest.json").write_text("\n".join(lines))
    return folder / "manifest.json"


def write_ljspeech(rows, folder):
    (folder / "wavs").mkdir()
    names = [Path(shutil.copy(x, folder / "wavs")).stem for x in rows.audio]
    (folder / "metadata.csv").write_text("\n".join(map('{}|"1|{}'.format, names, rows.text)))
    return folder


def write_librispeech(rows, folder):
    for at, (path, text) in enumerate(rows.to_numpy()):
        (chapter := folder / "dev-clean" / str(at) / "7").mkdir(parents=True)
        shutil.copy(path, chapter / f"{at}-7-0000.flac")
        (chapter / f"{at}-7.trans.txt").write_text(f"{at}-7-0000 {text.upper()}\n \n")
    return folder


def write_hub(rows, folder):
    cells = [{"bytes": Path(x).read_bytes(), "path": None} for x in rows.audio]
    rows.assign(audio=cells).to_parquet(folder / "rows.parquet")
    return folder / "rows.parquet"


def clips():
    return proposals.clips(30, seed=1)


@pytest.mark.parametrize(
    "write",
    [write_folder, write_common_voice, write_nemo, write_hub, write_ljspeech, write_librispeech],
)
def test_every_layout_gives_the_same_figures(model, write):
    (folder := Path("data")).mkdir()

    found = uqtool.evaluate(model, write(clips(), folder))

    assert values(found) == pytest.approx(proposals.figures(model, clips), rel=1e-4)


@pytest.mark.parametrize(
    "line",
    [
        "{name}|Dr. {at}|{text}",
        "{name}|anna|{text}",
        "{name}|{text}|anna",
        "{name}|{text}|{at}.5",
        "wavs/{name}.wav|{text}|\n||",
    ],
)
def test_a_transcript_is_told_from_the_other_fields_of_its_line(line):
    Path("data/wavs").mkdir(parents=True)
    rows = [{"name": f"LJ{at}", "at": at, "text": f"doctor number {at}"} for at in range(4)]
    for row in rows:
        Path(f"data/wavs/{row['name']}.wav").touch()
    Path("data/metadata.csv").write_text("\n".join(line.format(**row) for row in rows))

    found = Reader().open("data").scored_table().arrow.to_pylist()

    assert found == [{"path": f"data/wavs/{x['name']}.wav", "text": x["text"]} for x in rows]


def test_silence_a_click_stereo_and_a_long_clip_are_heard_whole(model):
    noise = np.random.default_rng(0).normal(0, 0.1, 40 * proposals.RATE)
    sounds = {
        "silence": (np.zeros(8000), 8000),
        "click": (noise[:20], 16_000),
        "mono": (resample_poly(noise[:8000], 3, 1), 48_000),
        "stereo": (np.tile(resample_poly(noise[:8000], 3, 1)[:, None], 2), 48_000),
        "short": (noise[: 10 * proposals.RATE], 16_000),
        "long": (noise, 16_000),
    }
    for name, sound in sounds.items():
        soundfile.write(f"{name}.wav", *sound, "FLOAT")

    found = uqtool.load(model).predict([Path(f"{x}.wav") for x in sounds]).set_axis([*sounds])

    assert (found.prediction["silence"], found.expected_wer["silence"]) == ("", 1)
    assert found.abstain["silence"] and found.prediction["stereo"] == found.prediction["mono"]
    assert len(found.prediction["long"]) == pytest.approx(4 * len(found.prediction["short"]), 0.2)


def test_an_interrupted_pass_resumes(model, monkeypatch):
    rows, read, heard = proposals.clips(30, seed=8), SpeechReader.read, []

    def interrupted(*arguments):
        heard.append(arguments)
        if len(heard) == 21:
            raise KeyboardInterrupt
        return read(*arguments)

    monkeypatch.setattr(SpeechReader, "read", interrupted)
    with pytest.raises(KeyboardInterrupt):
        uqtool.evaluate(model, rows)

    assert uqtool.evaluate(model, rows)["rows"] == 30 and len(heard) == 31


def spelt(features):
    rows = features.units[:, STATISTICS : STATISTICS + WORD_BYTES].byte().numpy()
    return "".join(each.tobytes().rstrip(b"\0").decode() for each in rows)


@pytest.mark.hub
@pytest.mark.slow
def test_whisper_writes_what_its_own_generate_does():
    name, time = "openai/whisper-tiny", np.arange(32_000) / 16_000
    samples = (0.3 * np.sin(2 * np.pi * 200 * time) * np.sin(9 * time) ** 2).astype(np.float32)
    reader = SpeechReader(tiny.extractor(name), {"language": "en"})

    found = reader.features(items_in_memory([(samples, 16_000)], "audio"), "rows")

    processor = transformers.AutoProcessor.from_pretrained(name)
    batch = processor(samples, sampling_rate=16_000, return_tensors="pt")
    ids = reader.network.generate(**batch, language="en", max_new_tokens=22)
    assert spelt(found) == processor.decode(ids[0], skip_special_tokens=True) != ""


def test_a_decoder_that_loops_is_stopped_and_marked(tmp_path):
    processor = transformers.WhisperFeatureExtractor()
    network = tiny.save(tmp_path / "looping", "whisper", "ForSpeechSeq2Seq", processor)
    tiny.tokenizer().save_pretrained(tmp_path / "looping")
    cat = tiny.tokenizer().convert_tokens_to_ids("cat")
    norm, embeddings = network.model.decoder.layer_norm, network.proj_out.weight
    norm.bias.copy_(100 * embeddings[cat])
    network.save_pretrained(tmp_path / "looping")
    sound = np.random.default_rng(0).normal(0, 0.1, 16_000).astype(np.float32), 16_000

    found = SpeechReader(tiny.extractor(tmp_path / "looping")).features(
        items_in_memory([sound], "audio"), "rows"
    )

    assert spelt(found).split() == ["cat"] * 16 and found.layers["truncated"].all()
    assert torch.sigmoid(found.units[:, 0]).min() > 0.99


def test_every_word_of_a_loop_abstains_however_sure(model, monkeypatch):
    read = SpeechReader.read
    monkeypatch.setattr(
        SpeechReader, "read", lambda *x: read(*x) | {"truncated": torch.tensor(True)}
    )

    found = uqtool.load(model).predict(proposals.clips(5, seed=7))

    assert found.abstain.all() and found.truncated.all() and (found.expected_wer == 1).all()
    assert all(word["abstain"] for words in found.words for word in words)
