"""Sound checkpoints."""

import numpy as np
import pytest
import torch
import transformers

from tests.backbones import tiny
from tests.backbones.tiny import assert_same
from uqtool.messages import recording

EXTRACTORS = {
    "wav2vec2": transformers.Wav2Vec2FeatureExtractor,
    "whisper": transformers.WhisperFeatureExtractor,
}


def tone(pitch, seconds, rate=16_000):
    time = np.arange(int(seconds * rate)) / rate
    return (np.sin(2 * np.pi * pitch * time) * np.hanning(len(time))).astype(np.float32), rate


SOUNDS = [tone(220, 0.5), tone(1500, 1.2)]


def encode(kind, sound):
    return EXTRACTORS[kind]()(sound[0], sampling_rate=16_000, return_tensors="pt")


@pytest.mark.parametrize("kind", EXTRACTORS)
def test_a_classifiers_features_reproduce_its_logits(folder, kind):
    network = tiny.save(folder, kind, "ForAudioClassification", EXTRACTORS[kind]())
    expected = torch.cat([network(**encode(kind, sound)).logits for sound in SOUNDS])
    assert_same(tiny.logits(tiny.extractor(folder), SOUNDS), expected)


def test_whispers_encoder_is_pooled_over_the_sound_and_not_its_padding(folder):
    network = tiny.save(folder, "whisper", "ForSpeechSeq2Seq", EXTRACTORS["whisper"]())
    frames = [network.model.encoder(**encode("whisper", each))[0][0] for each in SOUNDS]
    expected = torch.stack([frames[0][:25].mean(dim=0), frames[1][:60].mean(dim=0)])  # 50 a second
    assert_same(tiny.features(tiny.extractor(folder), SOUNDS), expected)


def test_sound_is_resampled_to_the_models_rate(folder):
    network = tiny.save(folder, "wav2vec2", "ForCTC", EXTRACTORS["wav2vec2"]())
    found = tiny.features(tiny.extractor(folder), [SOUNDS[0], tone(220, 0.5, 44_100), SOUNDS[1]])

    expected = network.wav2vec2(**encode("wav2vec2", SOUNDS[0])).last_hidden_state.mean(dim=1)
    torch.testing.assert_close(found[:1], expected)
    assert (found[1] - found[0]).norm() < 0.05 * (found[2] - found[0]).norm()


def test_a_click_runs_and_a_long_clip_is_cut_and_counted(folder):
    tiny.save(folder, "wav2vec2", "", EXTRACTORS["wav2vec2"]())
    long, rate = tone(220, 31, 8000)
    with recording(quiet=True) as transcript:
        found = tiny.features(
            tiny.extractor(folder), [tone(900, 0.002), (long, rate), (long[: 30 * rate], rate)]
        )
    assert torch.equal(found[1], found[2])
    assert transcript.notes == ["rows: 1 of 3 rows were cut to 30 seconds."]
