"""A regularised classifier's temperature and outlier scores, beside its baselines."""

from uqtool.backbones.extractor import Extractor
from uqtool.decisions.conformal import ConformalScores
from uqtool.decisions.ood import fit_detector
from uqtool.fitting.heads import Baselines, check_own_head, fit_data
from uqtool.heads.base import Fit, Linear
from uqtool.heads.predictions import ClassPrediction
from uqtool.messages import status, transcript
from uqtool.models.heads import Member, Predictor, extract
from uqtool.models.manifest import Manifest
from uqtool.tasks.reader import Rows


def calibrate(
    manifest: Manifest,
    models: dict[str, Extractor],
    rows: Rows,
    own: Linear | None,
    *,
    with_temperature: bool,
) -> Predictor:
    assert rows.targets is not None
    plain, regularised = models.pop("original"), models.pop("fitted")
    device, earlier_warnings = plain.runtime.device, len(transcript().warnings)
    features = [extract(each, rows.inputs, rows.name).to(device) for each in (plain, regularised)]
    before, after = (fit_data(manifest, each, rows.targets, own, device) for each in features)
    own_labels = plain.card.own_head.labels if plain.card.own_head else []
    check_own_head(before, manifest, own_labels, [rows.table])
    with status("Calibrating"):
        old = Baselines.fit(before)
        new = old if regularised is plain else Baselines.fit(after)
        assert new.logits is not None
        unscaled = Fit(
            head=new.original,
            held_out_rows=new.logits[0],
            held_out=ClassPrediction.from_logits(new.logits[1]),
        )
        fit = new.temperature if with_temperature else unscaled
        detector = fit_detector(after, features[1].early, fit, new.logits)
    members = {
        "fitted": Member(regularised, fit.head),
        "original": Member(plain, old.original),
        "temperature": Member(plain, old.temperature.head),
    }
    manifest.heads = {name: member.head.kind for name, member in members.items()}
    manifest.method.details |= fit.details
    manifest.warnings = transcript().warnings[earlier_warnings:]
    if with_temperature and regularised is not plain:
        members["nvib-alone"] = Member(regularised, new.original)
    members |= {precision: Member(each, old.original) for precision, each in models.items()}
    held_out = ConformalScores.of(fit.held_out, after.targets[fit.held_out_rows])
    return Predictor(
        manifest=manifest, members=members, detector=detector, held_out=held_out, device=device
    )
