"""The verbs of `queuety workflow` that copy a run, or read what steps have produced."""

import json
import os
import shutil
import warnings
from typing import Any, BinaryIO

import queuety
from queuety.cli.operating import perform
from queuety.cli.terminal import Terminal
from queuety.cli.verbs import FOR_TENANT, argument, flag, read_file, read_json, verb
from queuety.cli.workflows import ID
from queuety.control.edits import Change
from queuety.control.exports import MAX_EXPORT_BYTES
from queuety.exceptions import InvalidValue
from queuety.jobs import artifacts
from queuety.operations import workflows
from queuety.reports import values
from queuety.text import brief

OUTPUT = argument("--output", "A new file to write, instead of standard output.", metavar="FILE")


@verb(
    "workflow fork",
    ID,
    argument("--from-step", "The last step to keep.", metavar="STEP"),
    argument("--set", "Such as payees[0].name=Ann.", action="append", metavar="PLACE=VALUE"),
    argument("--remove", "Such as payees[0].", action="append", metavar="PLACE"),
    argument("--state", "Like --set, for each key of a JSON object, @file, or - for input."),
    does=workflows.fork,
)
def fork(terminal: Terminal, id: Any, from_step: str, state: str, **given: list[str]) -> None:
    typed = read_json(state or "{}", "The state")
    if not isinstance(typed, dict) or any(isinstance(v, dict | list) for v in typed.values()):
        raise InvalidValue("--state takes an object of single values. For others, use --set.")
    changes = [Change(k, v if isinstance(v, str) else json.dumps(v)) for k, v in typed.items()]
    changes += [Change(place, None) for place in given["remove"] or ()]
    for each in given["set"] or ():
        if "=" not in each:
            raise InvalidValue(f"--set takes PLACE=VALUE, not {brief(each)}.")
        changes.append(Change(*map(str.strip, each.split("=", 1))))
    perform(terminal, workflows.fork, id, dict, step=from_step, changes=changes)


@verb("workflow export", ID, flag("--include-private", "Keep secrets and private keys."), OUTPUT)
def export(terminal: Terminal, id: Any, include_private: bool, output: str) -> None:
    """Write a workflow and its history as JSON."""
    text = json.dumps(queuety.export_workflow(id, include_private), indent=2) + "\n"
    if not output:
        terminal.write(text)
        return
    with _create(output) as file:
        file.write(text.encode())
    terminal.done(f"Written to {output}.", {"output": output})


@verb(
    "workflow replay",
    argument("file", "An export that you trust, or - for standard input."),
    FOR_TENANT,
)
def replay(terminal: Terminal, file: str, tenant: str) -> None:
    """Make a new run from an export, and print its id. It arrives paused, unless it had ended."""
    with warnings.catch_warnings(record=True) as cautions, queuety.tenant(tenant):
        warnings.simplefilter("always")
        terminal.made(queuety.replay_workflow(read_file(file, MAX_EXPORT_BYTES)))
    for caution in cautions:
        terminal.warn(caution.message)


@verb(
    "workflow stream",
    ID,
    argument("--after", "Skip this many chunks.", default=0, metavar="N"),
    flag("--no-follow", "Print only the chunks so far."),
    flag("--detailed", "Give each chunk's index, step and attempt."),
)
def stream(terminal: Terminal, id: Any, after: Any, no_follow: bool, detailed: bool) -> None:
    """Print each chunk of a workflow's stream as it comes, until the workflow ends."""
    for chunk in queuety.stream(id, after, follow=not no_follow, detailed=True):
        text = chunk.value if isinstance(chunk.value, str) else values.show(chunk.value)
        terminal.json({"chunk": chunk if detailed else chunk.value})
        origin = f"{chunk.index}  {chunk.step}  attempt {chunk.attempt}  "
        terminal.say(origin + text if detailed else text)


@verb("workflow artifacts", ID)
def list_artifacts(terminal: Terminal, id: Any) -> None:
    """List a workflow's artifacts."""
    found = artifacts.of(queuety.workflow_status(id).id).exclude(key__startswith="_")
    terminal.listing(list(found.order_by("key").values("key", "size", "created_at")))


@verb("workflow artifact", ID, argument("key", "Its key."), argument("output", "A new file."))
def save_artifact(terminal: Terminal, id: Any, key: str, output: str) -> None:
    """Save one of a workflow's artifacts to a file."""
    if key.startswith("_"):
        raise InvalidValue("An artifact whose key starts with _ is private.")
    with artifacts.open_file(artifacts.find(id, key)) as source, _create(output) as file:
        shutil.copyfileobj(source, file)
    terminal.done(f"Written to {output}.", {"output": output})


def _create(path: str) -> BinaryIO:
    """Create a file that only its owner can read. Never replace an existing file."""
    try:
        return open(path, "xb", opener=lambda name, flags: os.open(name, flags, 0o600))
    except OSError as error:
        raise InvalidValue(f"Cannot create {path}: {error.strerror}.") from None
