"""Small data sets in which there is something to learn."""

import numpy as np
import pandas as pd
import pytest
from PIL import Image

from tests.backbones.tiny import WORDS

COLOURS = {"blue": (40, 60, 200), "green": (50, 190, 60), "red": (210, 40, 40)}


def table(rows=300, seed=0):
    generator = np.random.default_rng(seed)
    kind = np.arange(rows) % 3
    x = generator.normal(size=(rows, 3)) + 1.8 * np.eye(3)[kind]
    frame = pd.DataFrame(x.round(4), columns=["a", "b", "c"])
    return frame.assign(
        site=generator.choice(["north", "south"], rows), label=np.array(["ant", "bee", "cat"])[kind]
    )


def numbers(rows=300, seed=0):
    generator = np.random.default_rng(seed)
    frame = pd.DataFrame(generator.normal(size=(rows, 2)), columns=["a", "b"])
    noise = generator.normal(0, 0.5, (2, rows))
    return frame.assign(cost=frame.a - frame.b + noise[0], target=2 * frame.a + noise[1])


def texts(rows=120, seed=0):
    generator = np.random.default_rng(seed)
    labels = np.array(["cat", "dog", "barn"])[np.arange(rows) % 3]
    others = [word for word in WORDS if word not in labels]
    lines = [
        " ".join([each, each, *generator.choice(others, generator.integers(4, 9))])
        for each in labels
    ]
    return pd.DataFrame({"text": lines, "label": labels})


def tagged(rows=120, seed=0):
    """An animal is an entity, and so is a barn with the colours before it."""
    generator, found = np.random.default_rng(seed), []
    phrases = [("cat", "B-PET"), ("dog", "B-PET"), ("red barn", "B-LOC I-LOC"), ("barn", "B-LOC")]
    phrases += [(word, "O") for word in ("the", "sat", "on", "ran", "to", "and")]
    for _ in range(rows):
        chosen = [
            phrases[at] for at in generator.integers(len(phrases), size=generator.integers(4, 9))
        ]
        chosen = [(a, "O " * len(a.split()) if generator.random() < 0.1 else b) for a, b in chosen]
        found.append([" ".join(each).split() for each in zip(*chosen, strict=True)])
    return pd.DataFrame(found, columns=["tokens", "ner_tags"])


def label_sets(rows=300, seed=0):
    generator = np.random.default_rng(seed)
    x = generator.normal(size=(rows, 3))
    truth = generator.random((rows, 3)) < 1 / (1 + np.exp(1 - 3 * x))
    names = np.array(["ant", "bee", "cat"])
    frame = pd.DataFrame(x.round(4), columns=["a", "b", "c"])
    return frame.assign(labels=[names[each].tolist() for each in truth])


def graded(rows=120, seed=0):
    """An answer is mostly right if it is an animal."""
    generator = np.random.default_rng(seed)
    replies = generator.choice(["cat", "dog", "mat", "barn"], rows)
    correct = np.isin(replies, ["cat", "dog"]) ^ (generator.random(rows) < 0.05)
    return pd.DataFrame({"question": texts(rows, seed).text, "reply": replies, "correct": correct})


def questions(rows=120, seed=0):
    """Any word is right for every other question, and none for the rest."""
    references = [WORDS if at % 2 else ["zebra"] for at in range(rows)]
    return pd.DataFrame({"question": texts(rows, seed).text, "references": references})


def corners(rows=90, seed=0):
    """The class is the corner that a bright patch is in."""
    generator = np.random.default_rng(seed)
    labels = np.arange(rows) % 3
    pixels = generator.normal(100, 30, (rows, 16, 16, 3))
    for image, label in zip(pixels, labels, strict=True):
        top, left = [(3, 3), (3, 9), (9, 3)][label]
        image[top : top + 4, left : left + 4] += generator.uniform(0, 110)
    images = [Image.fromarray(each.clip(0, 255).astype(np.uint8)) for each in pixels]
    return {"image": images, "label": [f"corner {each}" for each in labels]}


def write_images(folder, each=24, seed=0):
    generator = np.random.default_rng(seed)
    for name, colour in COLOURS.items():
        (folder / name).mkdir(parents=True)
        for index in range(each):
            pixels = colour + generator.normal(0, 70, 3) + generator.normal(0, 20, (16, 16, 3))
            Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(
                folder / name / f"{index}.png"
            )
    return folder


def write_noise(folder, count=32):
    folder.mkdir()
    for index, pixels in enumerate(np.random.default_rng(1).integers(2, size=(count, 16, 16, 3))):
        Image.fromarray((255 * pixels).astype(np.uint8)).save(folder / f"{index}.png")
    return folder


def write(frame, path):
    """A CSV file holds a list as Python writes it."""
    frame.to_csv(path, index=False)
    return path


def about(value, tolerance):
    if isinstance(value, list):
        return [about(each, tolerance) for each in value]
    if isinstance(value, dict):
        return {key: about(each, tolerance) for key, each in value.items()}
    return pytest.approx(value, rel=1e-3, abs=tolerance) if isinstance(value, float) else value


def values(report):
    """Return the fitted model's figures that could be measured."""
    found = {key: each.get("value") for key, each in report["models"]["fitted"].items()}
    return {key: value for key, value in found.items() if value is not None}


def clustered(rows=600, seed=0):
    """Many weak columns, so that a few labels leave much for the pool to tell."""
    means = 0.5 * np.random.default_rng(9).normal(size=(6, 40))
    kind = np.arange(rows) % 6
    x = means[kind] + np.random.default_rng(seed).normal(size=(rows, 40))
    frame = pd.DataFrame(x.round(7)).add_prefix("x")
    return frame.assign(
        id=[f"zanzibar{seed}x{at}" for at in range(rows)], label=[*"abcdef"] * (rows // 6)
    )


def visits(rows=400, seed=0):
    """A count that steps with the hour, the weekend and the shop, and has gaps in its price."""
    generator = np.random.default_rng(seed)
    when = pd.Timestamp(2024, 1, 1) + pd.to_timedelta(generator.integers(24 * 60, size=rows), "h")
    shop, price = generator.integers(4, size=rows), generator.normal(size=rows).round(3)
    busy = 1.0 * (when.hour % 12 > 5) + 2 * (when.day_of_week > 4) + (shop == 2) + np.sign(price)
    return pd.DataFrame(
        {
            "when": when.strftime("%d/%m/%Y %H:%M"),
            "shop": np.array(["a", "b", "c", "d"])[shop],
            "price": np.where(generator.random(rows) < 0.05, np.nan, price),
            "target": (busy + generator.normal(0, 0.2, rows) - 2).round(4),
        }
    )
