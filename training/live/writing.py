"""The decider that a trial writes: the same weights, with joint thresholds."""

from pathlib import Path
from shutil import copyfile

from turnout.heads.calibration.calibrator import Calibration
from turnout.heads.checkpoint import folder
from turnout.heads.checkpoint.recognise import Checkpoint
from turnout.training.live.plot import as_svg
from turnout.training.live.report import as_json, as_lines
from turnout.training.live.results import TrialResult
from turnout.training.output.card import write_card
from turnout.training.output.workspace import Workspace, building

TRIAL_FIGURES, TRIAL_PLOT = "trial.json", "trial.svg"


def write_decider(
    found: Checkpoint, calibration: Calibration, result: TrialResult, output: Path, overwrite: bool
) -> None:
    """The earlier card and report stay behind, since they describe thresholds that are gone."""
    manifest = found.manifest or folder.Manifest.on(
        found.base, found.base_rules, head=found.head, depth=found.depth, wording=found.wording, files=list(found.files)
    )
    if found.manifest and not manifest.repertoire:  # A calibration of format 1 held it, and the new one does not.
        _, repertoire = folder.read_calibration(found.source.path, found.manifest)
        manifest = manifest.model_copy(update={"repertoire": repertoire})
    manifest = manifest.model_copy(update={"format_version": 5, "quantisation": calibration.quantisation})
    work = Workspace(output.resolve(), "trial")
    with building(work, overwrite):
        for name in [*found.files, folder.SEEN, folder.SOURCES] if found.files else []:
            if (found.source.path / name).exists():
                copyfile(found.source.path / name, work.staged / name)
        folder.write_json(work.staged / folder.MANIFEST, manifest)
        folder.write_json(work.staged / folder.CALIBRATION, calibration)
        (work.staged / TRIAL_FIGURES).write_text(as_json(result), encoding="utf-8")
        (work.staged / TRIAL_PLOT).write_text(as_svg(result), encoding="utf-8")
        write_card(work.staged, manifest, {"Trial": as_lines(result)}, holds_for="episodes like those of its trial")
