"""`turnout calibrate`: a decider's folder with new temperatures, thresholds and guards."""

from collections.abc import Sequence
from pathlib import Path
from shutil import copyfile
from typing import Any

from turnout.engine import Decider
from turnout.heads.calibration.calibrator import Calibration
from turnout.heads.calibration.limits import Limits
from turnout.heads.calibration.repertoire import Repertoire
from turnout.heads.cases import Case
from turnout.heads.checkpoint import folder
from turnout.heads.checkpoint.recognise import Checkpoint
from turnout.heads.errors import TurnoutError
from turnout.training.calibrating.asked_limits import AskedLimits
from turnout.training.calibrating.findings import Finding
from turnout.training.calibrating.fits import fit
from turnout.training.calibrating.guards import Guards
from turnout.training.calibrating.policy_thresholds import with_policy_thresholds
from turnout.training.cases.corrections import with_corrections
from turnout.training.cases.images import with_copies_grouped
from turnout.training.cases.masking import masked, were_masked
from turnout.training.cases.seen import read_seen, unseen
from turnout.training.cases.state_settings import commonest_settings, describe_change, describe_mixture
from turnout.training.cases.table_settings import with_table_settings
from turnout.training.cases.titles import Titles
from turnout.training.cases.truth import stands_for_traffic, truths
from turnout.training.fitting.learned import repertoire_of
from turnout.training.judging.policy import Policy
from turnout.training.judging.predictions import Local, Prediction, predict
from turnout.training.output.card import write_card
from turnout.training.output.workspace import Workspace, building, check_output


def calibrate(
    model: str,
    cases: Sequence[Case],
    output: Path,
    asked: AskedLimits | float,
    overwrite: bool,
    policy: Policy | None = None,
    **settings: Any,
) -> list[str]:
    """Write `output`: the decider with a new calibration. Returns the lines of the report.

    A number for `asked` is one `max_error`. With a `policy`, that limit is on its actions.
    """
    asked = asked if isinstance(asked, AskedLimits) else AskedLimits(asked)
    check_output(output, overwrite)
    work = Workspace(output.resolve(), "calibrate")
    with Decider(model, calibrated=False, **settings) as decider:
        found = decider.default.checkpoint
        quantisation = decider.default.quantisation
        earlier, repertoire = (
            folder.read_calibration(found.source.path, found.manifest, quantisation) if found.manifest else (None, None)
        )
        masks_secrets = were_masked(cases) or bool(found.manifest and found.manifest.masks_secrets)
        cases = with_corrections([masked(case) if masks_secrets else case for case in cases])
        real = list(filter(stands_for_traffic, cases))
        if not real:
            raise TurnoutError(
                "These cases were all made up, or picked by `turnout review`, so they are no fair sample."
            )
        limits, lines = asked.on(real, earlier.limits if earlier else None)
        usable = unseen(real, read_seen(found))
        if not usable:
            raise TurnoutError(
                f"{model} was trained on all of these cases. A threshold fitted to them would not hold. "
                f"For another error rate on the same cases, run: turnout train --from {model} --max-error RATE -o DIR"
            )
        if left_out := len(cases) - len(usable):
            lines.append(
                f"Left out {left_out:,} cases that it was trained on, or that were made up or picked for training."
            )
        usable, grouping_lines = with_copies_grouped(usable)
        lines += grouping_lines
        earlier_agent_state = found.manifest.agent_state if found.manifest else None
        # The new thresholds hold for states like these cases', so their settings come before the decider's own.
        agent_state = commonest_settings(usable) or earlier_agent_state
        lines += describe_mixture(usable) + describe_change(earlier_agent_state, agent_state)
        with building(work, overwrite):
            _copy_trained_files(found, work.staged)
            titles = Titles(real)
            may_be_joint = {name for case in usable for name in truths(case)} if policy else set()
            predictions, refusals = predict(Local(decider), usable, titles, also_ask=may_be_joint)
            calibration, findings = write_calibration(
                found.digest,
                quantisation,
                predictions,
                refusals,
                Guards(real, titles),
                limits,
                work.staged,
                earlier,
                policy,
            )
            lines += map(str, findings)
            lines += _limits_displaced(calibration, asked)
            manifest = folder.Manifest.on(
                found.base,
                found.base_rules,
                head=found.head,
                depth=found.depth,
                wording=found.wording,
                files=list(found.files),
                repertoire=repertoire and _widened(repertoire, real, calibration, found.head == "match"),
                masks_secrets=masks_secrets,
                agent_state=agent_state,
                quantisation=quantisation,
            )
            manifest = with_table_settings(manifest, real, earlier=found.manifest)
            folder.write_json(work.staged / folder.MANIFEST, manifest)
            lines += _never_learned(manifest.repertoire, usable)
            write_card(work.staged, manifest, {"Calibration": lines})
    return lines


def write_calibration(
    weights: str,
    quantisation: str,
    predictions: Sequence[Prediction],
    refusals: Sequence[str],
    guards: Guards,
    limits: Limits,
    directory: Path,
    earlier: Calibration | None = None,
    policy: Policy | None = None,
) -> tuple[Calibration, list[Finding]]:
    """`predictions` are the uncalibrated answers of the checkpoint whose digest is `weights`.

    `refusals` say why any case has none.
    """
    calibration, findings = fit(
        predictions,
        limits,
        weights,
        quantisation=quantisation,
        guards=guards,
        earlier=None if policy else earlier,  # No earlier threshold can be kept under a new kind of promise.
        keep_all_guards=policy is not None,
    )
    if policy:
        calibration, of_policy = with_policy_thresholds(calibration, policy, predictions, guards)
        replaced_titles = {p.title for p in predictions if p.name in _jointly_judged(calibration)}
        findings = [finding for finding in findings if finding.title not in replaced_titles] + of_policy
    folder.write_json(directory / folder.CALIBRATION, calibration)
    if refusals:
        findings.append(
            Finding("", f"{len(refusals):,} cases were refused and are left out. The first was {refusals[0]}")
        )
    return calibration, findings


def _copy_trained_files(checkpoint: Checkpoint, directory: Path) -> None:
    """With the records of what they were trained on. A model with nothing trained has neither."""
    if not checkpoint.files:
        return
    for name in (*checkpoint.files, folder.SEEN, folder.SOURCES):
        if (checkpoint.source.path / name).exists():
            copyfile(checkpoint.source.path / name, directory / name)


def _jointly_judged(calibration: Calibration) -> set[str]:
    return {each.name for each in calibration.joint.questions} if calibration.joint else set()


def _limits_displaced(calibration: Calibration, asked: AskedLimits) -> list[str]:
    """A question that a policy reads keeps no limit of its own. To ask for one in the same command is refused."""
    own_limits = calibration.max_error_by_question.keys() | calibration.max_miss.keys()
    displaced = sorted(own_limits & _jointly_judged(calibration))
    for name in displaced:
        if name in asked.max_error_by_question or any(subject.startswith(f"{name}:") for subject in asked.max_miss):
            raise TurnoutError(
                f"The policy reads {name!r}, so its threshold is chosen for the policy's actions, and it can have no "
                "--max-error or --max-miss of its own. Leave that out, or have the policy defer the cases that matter."
            )
    return [f"{name}: its own limits no longer apply, since the policy's takes their place." for name in displaced]


def _widened(
    repertoire: Repertoire, cases: Sequence[Case], calibration: Calibration, reads_new_options: bool
) -> Repertoire:
    """With the questions that earned a threshold, which shows that the head can answer them, and new examples."""
    earned = {fit.key for fit in calibration.questions if fit.ordinary.threshold is not None}
    shown = [
        learned
        for learned in repertoire_of(cases, reads_new_options).questions
        if learned.key in earned or (learned.example and repertoire.knows(learned.example))
    ]
    rest = [old for old in repertoire.questions if not any(new.includes(old) for new in shown)]
    return repertoire.model_copy(update={"questions": shown + rest})


def _never_learned(repertoire: Repertoire | None, cases: Sequence[Case]) -> list[str]:
    names = {name for case in cases for name in repertoire.unknown_in(case)} if repertoire else set()
    return [f"{name}: the head was not trained on this question, and will refuse it." for name in sorted(names)]
