"""The guarantees of ranking, speech and detection, from whole fits on tiny models.

    python -m benchmarks.unit_promises [--runs 40]

Each fit has a new sample of 120 rows, and is held against the same 600 others.
"""

import argparse

import numpy as np

import uqtool
from benchmarks.promises import quiet_folder
from tests.commands.samples import values
from tests.tasks import proposals

CASES = {
    "ranking": (proposals.reranker, proposals.candidates, {"coverage": 0.9}),
    "transcription": (proposals.recogniser, proposals.clips, {"target_error": 0.3}),
    "whole clips": (proposals.recogniser, proposals.clips, {"target_error": 0.5}),
    "detection": (
        proposals.detector,
        proposals.scenes,
        {"target_error": 0.3, "box_format": "xywh"},
    ),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--runs", type=int, default=40)
    runs = parser.parse_args().runs
    for name, (model, rows, options) in CASES.items():
        found, pool, new = [], rows(1000), rows(600, seed=1)
        for seed in range(runs):
            some = pool.sample(120, random_state=seed)
            with quiet_folder() as out:
                try:
                    report = uqtool.fit_head(
                        model(), some, test_data=new, out=out, quiet=True, **options
                    )
                except uqtool.InputError:
                    continue
            found.append(values(report))
        print(f"{name}: {runs - len(found)} of {runs} fits were refused")
        if recalls := [x["recall"] for x in found if "recall" in x]:
            print(f"  recall {np.mean(recalls):.3f} ± {np.std(recalls) / len(recalls) ** 0.5:.3f}")
        target = options.get("target_error")
        for key in ("answered_error", "clips_wer"):
            if errors := [x[key] for x in found if key in x]:
                broken = sum(each > target for each in errors)
                print(f"  {key} is over {target} in {broken} of {len(errors)}")


if __name__ == "__main__":
    main()
