"""What stored work could not go on with this code.

The database groups the rows, so each definition and each kind of job is examined once. Only
durable functions, and jobs whose arguments are typed, have to be examined one by one.
"""

import json
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cache

from queuety import codec
from queuety.builders import registry
from queuety.db import database, unfinished
from queuety.db.records import StepRecord, WorkflowRecord
from queuety.db.tables import WHOLE_JOBS
from queuety.engine.definitions import family_of, read_definition
from queuety.exceptions import QueuetyError
from queuety.handlers import paths, typed
from queuety.handlers.arguments import read as read_arguments
from queuety.jobs import blocking, endpoints, limits
from queuety.jobs.context import Claim
from queuety.jobs.options import read_options
from queuety.reports import schedules
from queuety.schedules import declared, targets
from queuety.worker.functions import running, source
from queuety.worker.functions.execution import find
from queuety.worker.functions.recorded import History
from queuety.worker.running import loading
from queuety.workflows.definition import Definition, JobSpec, read_node, tasks_in
from queuety.workflows.engine_state import first_visit_in
from queuety.workflows.steps.base import Step


@dataclass(slots=True)
class Problem:
    count: int
    #: "workflow", "job", "SLA" or "schedule".
    of: str
    name: str
    #: The newest workflow or job that has it.
    example_id: int | None
    reason: str


@dataclass(slots=True)
class Version:
    name: str
    version: str | None
    digest: str
    unfinished: int
    #: None unless the workflow is registered.
    is_deployed: bool | None


@dataclass(slots=True)
class Patch:
    workflow: str
    name: str
    #: The number of unfinished runs in which it is false. With none, the old code can go.
    false_in: int


class DeployCheck:
    def __init__(self) -> None:
        self._db = db = database()
        self._task_problem = cache(_task_problem)
        self._problems: dict[tuple[str, str, str], Problem] = {}
        self._versions: dict[str, Version] = {}
        self._patches = Counter[tuple[str, str]]()
        for group in unfinished.workflow_groups(db):
            self._check_workflows(group)
        for jobs in unfinished.job_groups(db):
            self._check_jobs(jobs)
        for text, count, workflow_id in unfinished.open_slas(db):
            spec = read_node(text)
            self._add("SLA", spec.name, self._of_tasks(tasks_in(spec)), count, workflow_id)
        self._check_typed_arguments()
        self._check_schedules()
        self.problems = sorted(self._problems.values(), key=lambda each: (-each.count, each.reason))
        self.versions = sorted(self._versions.values(), key=lambda each: (each.name, each.digest))
        self.patches = [Patch(*key, count) for key, count in sorted(self._patches.items())]

    def _add(self, of: str, name: str, reasons: Iterable[str], count: int, id: int | None) -> None:
        for reason in set(reasons):
            known = self._problems.setdefault((of, name, reason), Problem(0, of, name, id, reason))
            known.count += count
            known.example_id = id and max(id, known.example_id or 0)

    def _check_workflows(self, group: unfinished.Workflows) -> None:
        definition = read_definition(self._db, group.digest)
        ahead = [] if group.has_ended else _steps_ahead(definition, group.step_index)
        reasons = list(self._reasons(definition, ahead))
        self._add("workflow", definition.name, reasons, group.count, group.newest)
        if definition.function and not (reasons or group.has_ended):
            self._replay(definition, group.digest, definition.function.handler)
        if group.digest not in self._versions:
            self._check_calls_to_come(definition, group.digest)
            deployed = registry.current_digest(definition.name)
            is_deployed = None if deployed is None else deployed == group.digest
            label = (definition.name, definition.version, group.digest[:8])
            self._versions[group.digest] = Version(*label, 0, is_deployed)
        self._versions[group.digest].unfinished += group.count

    def _replay(self, definition: Definition, digest: str, path: str) -> None:
        db = self._db
        for runs in unfinished.runs_of(db, digest):
            short = unfinished.visits_of(db, [r for r in runs if r.visit <= running.SHORT_HISTORY])
            for run in runs:
                span = range(first_visit_in(run.memo), run.visit + 1)
                history = History(run.id, span, short.get(run.id))
                undos = self._of_undos(history.visits(history.span))
                reasons = [*self._of_run(run, definition, history), *undos]
                self._add("workflow", definition.name, reasons, 1, run.id)
        with suppress(QueuetyError):  # Each run's replay has reported a function that is missing.
            for name in source.patches_in(find(path).function):
                self._patches[definition.name, name] += 0

    def _of_run(
        self, run: WorkflowRecord, definition: Definition, history: History
    ) -> Iterable[str]:
        try:
            with running.replayed(run, definition, history) as execution:
                for name, is_on in execution.scope.patches.items():
                    self._patches[definition.name, name] += not is_on
        except QueuetyError as problem:
            return [str(problem)]
        # The job that it awaits may be stored under a path that has gone.
        return self._of_tasks(tasks_in(definition.current_step(run.step_index, run.memo)))

    def _of_undos(self, visits: Iterable[StepRecord]) -> Iterator[str]:
        calls = (call for each in visits if each.undo_state for call in json.loads(each.undo_state))
        for spec, encoded in {tuple(call[:2]) for call in calls if call[1]}:
            yield from self._of_tasks([task := read_node(spec)])
            yield from _misfit_of(task, encoded)

    def _check_calls_to_come(self, definition: Definition, digest: str) -> None:
        """Check the typed arguments that a chain keeps in its state until their jobs are due."""
        tasks = tasks_in([definition.steps, definition.hooks])
        if any(task.call and _types_at(task.handler) for task in tasks):
            for run in (run for runs in unfinished.runs_of(self._db, digest) for run in runs):
                later = tasks_in([definition.steps[run.step_index + 1 :], definition.hooks])
                calls = ((t, codec.pick(run.whole_state, t.call)) for t in later if t.call)
                reasons = (reason for call in calls for reason in _misfit_of(*call))
                self._add("workflow", definition.name, reasons, 1, run.id)

    def _check_typed_arguments(self) -> None:
        for path in unfinished.handlers_of_calls(self._db):
            for job in unfinished.calls_of(self._db, path) if _types_at(path) else ():
                try:
                    loading.load(Claim(job, read_options(job.options), "{}", None))
                except typed.DoesNotFit as error:
                    self._add("job", path, [str(error)], 1, job.id)
                except QueuetyError:
                    pass  # The other checks report it.

    def _reasons(self, definition: Definition, ahead: list[Step]) -> Iterator[str]:
        digests = (digest for step in ahead for digest in step.children)
        children = [each for digest in digests for each in family_of(self._db, digest)]
        yield from filter(None, (each.problem for each in (definition, *children)))
        compensations = [step.compensation for step in definition.steps]
        yield from self._of_tasks(tasks_in([ahead, compensations, definition.hooks, children]))

    def _of_tasks(self, tasks: Iterable[JobSpec]) -> Iterator[str]:
        for task in tasks:
            parameters = None if task.parameters is None else tuple(task.parameters)
            if problem := self._task_problem(task.handler, parameters, task.options):
                yield problem

    def _check_jobs(self, group: unfinished.Jobs) -> None:
        """The oldest and the newest are loaded, since their arguments are likeliest to differ."""
        reasons = []
        for job in (found := self._db.get(WHOLE_JOBS, {group.oldest, group.newest})):
            if blocking.has_kept_outcome(job.result) or job.is_function:
                continue  # Its handler has run already, or its workflow's check covers it.
            claim = Claim(job, read_options(job.options), job.payload or "{}", None)
            try:
                handler, _, arguments = loading.load(claim)
                loading.key_functions(job, handler)
                if job.handler == endpoints.SENDER:
                    endpoints.find_endpoint(arguments[1]["endpoint"])
                reasons.append(loading.misfit(job, claim.options, handler, arguments))
            except typed.DoesNotFit:
                pass  # Every job with typed arguments is counted by itself.
            except QueuetyError as error:
                reasons.append(str(error))
        if found:
            self._add("job", found[0].handler, filter(None, reasons), group.count, group.newest)

    def _check_schedules(self) -> None:
        for name, each in declared.schedules.items():
            reasons = [each.problem, *self._of_tasks(targets.tasks_of(each.target))]
            self._add("schedule", name, filter(None, reasons), 1, None)
        for name, reason in schedules.stopped().items():
            self._add("schedule", name, [reason], 1, None)
        for group in schedules.stored_groups():
            try:
                target = targets.load(group.target, group.payload)
                found = list(self._of_tasks(targets.tasks_of(target)))
            except QueuetyError as error:
                found = [str(error)]
            self._add("schedule", group.runs, found, group.count, None)


def _types_at(path: str) -> typed.Types | None:
    try:
        return typed.types_of(paths.find(path))
    except QueuetyError:
        return None  # The other checks report a handler that is missing.


def _misfit_of(task: JobSpec, encoded: str) -> Iterator[str]:
    try:
        if types := _types_at(task.handler):
            types.load_arguments(*read_arguments(encoded))
    except typed.DoesNotFit as error:
        yield str(error)


def _steps_ahead(definition: Definition, index: int) -> list[Step]:
    """Return the steps from this one on, and those that a loop or a timeout may go back to."""
    while True:
        ahead = definition.steps[index:]
        jumps = (name for step in ahead for name in step.destinations())
        first = min((definition.positions.get(name, index) for name in jumps), default=index)
        if first >= index:
            return list(ahead)
        index = first


def _task_problem(path: str, parameters: tuple[str, ...] | None, stored: str) -> str | None:
    options = read_options(stored)
    try:
        paths.check_shape(handler := paths.find(path), path, parameters)
        for option, rule in options.rules.items():
            if not limits.has_fixed_key(rule):
                loading.key_function(handler, option, rule)
    except QueuetyError as error:
        return str(error)
    return options.problem
