"""One durable function in memory: giving it the results of steps, and reading its next request."""

import gc
import os
import random
import sys
import time
import traceback
from asyncio import CancelledError
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from datetime import datetime
from types import BuiltinFunctionType, CodeType, FrameType, FunctionType, ModuleType
from typing import Any, NoReturn

from queuety import codec
from queuety.builders import awaited
from queuety.builders.awaitable import Awaitable, Mistake, Scope, Undos
from queuety.builders.dispatchable import Dispatchable
from queuety.builders.functions import DurableWorkflow
from queuety.builders.jobs import JobCall, JobFunction
from queuety.builders.slas import with_final_hooks
from queuety.db.records import JobRecord
from queuety.exceptions import HandlerNotFound, InvalidContext, Mismatch, StepFailed, TimedOut
from queuety.handlers import paths, typed
from queuety.jobs import large_values
from queuety.jobs.lifecycle import RetryLater
from queuety.jobs.lifecycle import describe as describe_error
from queuety.jobs.requests import Request
from queuety.worker.functions import source, stalls
from queuety.worker.functions.guards import OTHER_AWAIT, Guard, Surroundings
from queuety.worker.functions.recorded import Comparison, Recorded, describe, signature_of
from queuety.workflows import slas
from queuety.workflows.definition import write_node
from queuety.workflows.history import EXACT, Signature
from queuety.workflows.steps.function import FunctionInput

#: If a function takes this long between two steps, its later results are recorded before it runs.
SLOW_SECONDS = 0.2
#: Each job that a function awaits as it unwinds costs a replay.
MAX_AWAITS_TO_UNWIND = 1000

_FAILED_VISIT = "_queuety_visit"
#: A function's size is estimated from this many objects, and leaves out what functions share.
_OBJECTS_MEASURED = 400
_MEASURED_AFTER_STEPS = {0, 10, 100, 1000, 10_000}
_SHARED = (type, ModuleType, FunctionType, BuiltinFunctionType, CodeType)
_NOT_MEASURED = (*_SHARED, JobFunction, Scope, DurableWorkflow, Dispatchable)

# Asking the system for each token would give up the GIL at every step.
_tokens = random.Random()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_tokens.seed)


class Execution:
    """A function's coroutine, which always awaits a step, has returned or has raised."""

    def __init__(self, given: FunctionInput, state: str, surroundings: Surroundings) -> None:
        self._workflow = workflow = find(given.path)
        self._defaults = tuple(workflow._builder._defaults.items())
        self.scope = Scope(datetime.fromisoformat(given.began_at), workflow.call)
        self._guard = Guard(self.scope, surroundings)
        self._comparison = Comparison(given.accepts_before)
        self.scope.large_value = large_values.of_input(state, decoded := _decoded(state))
        self._coroutine = workflow.function(**workflow._arguments_in(decoded))
        self._has_started = False
        self._awaited: Awaitable[Any] | None = None
        self._returned: object = None
        self._raised: BaseException | None = None
        self._size = self._bytes_given = 0
        #: The signature of its latest request for a step.
        self.asked: Signature | None = None
        #: The token and the arguments of its latest call with a large value.
        self.latest_call = "", ""
        self.is_slow = False
        #: In the simulator, this starts the function afresh for a trial replay.
        self.make_copy: Callable[[], Execution] | None = None
        self.learn(given)

    @property
    def steps_taken(self) -> int:
        return self._comparison.number - 1

    @property
    def awaited_kind(self) -> str | None:
        return self._awaited._kind if self._awaited and not self._raised else None

    def learn(self, given: FunctionInput) -> None:
        """Take over what has been stored about the run, perhaps by another process."""
        self.given = given
        self.scope.patches.update(dict.fromkeys(given.patches, True))
        self.scope.seed = given.seed or self.scope.seed

    def replay(self, steps: Iterable[Recorded], visit: int) -> None:
        """Give the function these steps, which lead to `visit`. Raise Mismatch if they differ."""
        steps = iter(steps)
        if (step := next(steps, None)) and not step.signature.kind:  # It is the function's start.
            self.scope.undos.visit, step = step.visit, next(steps, None)
        if not self._has_started:
            self._has_started, self.scope.is_replaying = True, bool(step)
            self._apply_restarts(-1, step.visit if step else visit)
            self._resume(self._coroutine.send, None)
        while step:
            if not self._awaited or self._raised:
                self._ended_early(step)
            self._compare(signature_of(self._awaited), step)
            following = next(steps, None)
            self.scope.is_replaying = bool(following)
            if step.output is not None:
                self.give(step, following.visit if following else max(visit, step.visit + 1))
            step = following

    def give(self, step: Recorded, next_visit: int) -> None:
        """Let the function go on from the step that it awaits."""
        assert self._awaited
        scope, awaitable, output = self.scope, self._awaited, step.output or {}
        # Under 0.2.0 time could go back, and the steps that it recorded keep their times.
        is_exact = step.signature.arguments.startswith(EXACT)
        scope.now = max(scope.now, step.ended_at) if is_exact else step.ended_at
        scope.undos, scope.released = Undos(step.visit), []
        self._apply_restarts(step.visit, next_visit)
        self._forget_sla_calls(step.visit, next_visit)
        self._bytes_given += step.size
        self._comparison.number += 1
        if failure := _failure_in(awaitable, output):
            self._resume(self._coroutine.throw, _of_visit(failure, step.visit))
        else:
            self._resume(self._coroutine.send, _result_in(awaitable, output, step.visit))

    def _forget_sla_calls(self, last_visit: int, next_visit: int) -> None:
        """Drop the calls that earlier requests reported. A new fork keeps those of open clocks."""
        scope, own = self.scope, self.given.accepts_before
        scope.sla_errors = {}
        if last_visit >= own or all(each[0] != own for each in self.given.restarts):
            scope.sla_calls = []
        elif next_visit >= own:
            scope.sla_calls = slas.still_open(scope.sla_calls)

    def _apply_restarts(self, last_visit: int, next_visit: int) -> None:
        for visit, at, salt, *end in self.given.restarts:
            if last_visit < visit <= next_visit <= min(end, default=next_visit):
                self.scope.restart(datetime.fromisoformat(at), salt)

    def _resume(self, method: Callable[[Any], Any], value: object) -> None:
        scope, began, self._awaited = self.scope, time.monotonic(), None
        try:
            yielded = self._guard.run(method, value)
            if isinstance(yielded, Awaitable):
                self._awaited = yielded
            else:
                scope.mistake = scope.mistake or Mistake(OTHER_AWAIT)
                self._guard.run(self._coroutine.throw, scope.mistake)  # This gives it a traceback.
        except StopIteration as end:
            self._returned = end.value
            scope.note_all_unused()
        except (Exception, Mistake, SystemExit, GeneratorExit, CancelledError) as error:
            self._raised = error
            while (entry := error.__traceback__) and _package_of(entry.tb_frame) == __package__:
                error.__traceback__ = entry.tb_next
            if isinstance(error, Mistake) or _needs_a_task(error):
                scope.mistake = scope.mistake or Mistake(OTHER_AWAIT)
                scope.mistake.__traceback__ = error.__traceback__
        if isinstance(mistake := scope.mistake, stalls.MustGiveWay):
            raise RetryLater(stalls.MAX_SECONDS * _tokens.uniform(0.5, 1))
        # An exception may have skipped the code that would have used a call.
        if mistake and (mistake.__traceback__ or not self._raised):
            self._raised = InvalidContext(*mistake.args).with_traceback(mistake.__traceback__)
        self.is_slow |= time.monotonic() - began > SLOW_SECONDS

    def _compare(self, asked: Signature, recorded: Recorded | None) -> None:
        if difference := self._comparison.difference(asked, recorded):
            raise self._mismatch(f"{difference} ({self.scope.location})")
        if recorded and not self._comparison.admits(asked, recorded):
            name, step = self._workflow.name, f"step {self._comparison.number}, {describe(asked)}"
            raise Mismatch(
                f"{name} does not repeat its history: at {step}, its arguments differ from the "
                f"recorded ones ({self.scope.location}). Get times and random values from "
                "durable.now(), durable.uuid() and durable.random(), and read all else in a job. "
                "Put a change behind durable.patched(), or accept a harmless one with "
                f"`queuety workflow upgrade --all {name}`."
            )

    def _ended_early(self, step: Recorded) -> NoReturn:
        does = f"raises {describe_error(self._raised)}" if self._raised else "returns"
        was = f"step {self._comparison.number} was {describe(step.signature)}"
        raise self._mismatch(f"{was}, and the function now {does} before it") from self._raised

    def _mismatch(self, difference: str) -> Mismatch:
        return Mismatch(
            f"{self._workflow.name} does not repeat its history: {difference}. It must decide the "
            "same way each time. Put a change behind durable.patched(), and a function that has "
            "moved in QUEUETY['RENAMED']."
        )

    def request(self) -> Request:
        """Return what the function asks for now, or raise what it has raised."""
        request = self.choices()
        if self._raised is not None:
            if (visit := vars(self._raised).get(_FAILED_VISIT)) is None:
                raise self._raised
            request.failed_visit, request.value = visit, str(self._raised)
        elif self._awaited:
            asked = signature_of(self._awaited)
            self._compare(asked, None)
            request.step, request.value = awaited.step_for(self._awaited, self._defaults)
            self.asked = Signature(*asked[:-1], f"{_tokens.getrandbits(48):x}")
            request.signature, request.location = self.asked.written(), self.scope.location
            if (large := self.scope.large_value) and large.text and asked.kind == "job":
                request.large_value = large.place_in(request.value)
                self.latest_call = self.asked.token, request.value
        else:
            result = typed.stored_result(self._workflow.function, self._returned)
            request.value = codec.encode(result, f"the result of {self._workflow.name}")
        self.scope.state = codec.EMPTY
        return request

    def choices(self) -> Request:
        """Return a request with no step: what the function has decided since its latest one."""
        scope = self.scope
        request = Request(last_visit=scope.undos.visit, seed=scope.seed, state=scope.state)
        request.now = "" if self.awaited_kind == "job" else scope.now.isoformat()
        request.patches = [name for name, is_on in scope.patches.items() if is_on]
        # A retry goes on inside the blocks that a failure has left, so their clocks stay open.
        failures = (self._raised, scope.mistake)
        last = next((n for n, error in scope.sla_errors.items() if error in failures), None)
        request.sla_calls = list(map(with_final_hooks, scope.sla_calls[:last]))
        request.steps_taken = self.steps_taken
        request.compensations = self._calls_in(scope.undos)
        earlier = (each for each in scope.released if each is not scope.undos)
        request.released = [[u.visit, self._calls_in(u)] for u in earlier if u.visit is not None]
        request.accepted, self._comparison.accepted = self._comparison.accepted, []
        return request

    def _calls_in(self, undos: Undos) -> list[list[str]]:
        calls = []
        for index, each in enumerate(undos.members):
            spec, arguments = self._written(each._call)
            mark = ["unwinding"] if index >= undos.unwinds_from else []
            calls.append([spec, "" if each._is_released else arguments, *mark])
        return calls

    def _written(self, call: Awaitable[Any]) -> tuple[str, str]:
        assert isinstance(call, JobCall)
        return write_node(awaited.task_for(call.function, self._defaults)), call._encoded

    def unwind(self, since: datetime, finished: list[JobRecord]) -> tuple[Request, str]:
        """Cancel the function, and give it the results of the jobs that it has awaited since.

        Return a request for the next such job if there is one, and what it has done wrong.
        """
        scope, left, problem, is_cancelled = self.scope, finished[::-1], "", False
        scope.now, scope.is_silent, had_raised = max(scope.now, since), False, self._raised
        scope.undos.unwinds_from = len(scope.undos.members)
        for _ in range(MAX_AWAITS_TO_UNWIND):
            if not (awaitable := self._awaited):
                break
            calls = awaitable.calls if isinstance(awaitable, awaited.Gathering) else [awaitable]
            if not (all(isinstance(call, JobCall) for call in calls) and self._is_cleaning_up()):
                if is_cancelled and not problem:
                    problem = (
                        f"The await at {scope.location} was cancelled too. A function that has "
                        "been cancelled can only await jobs, in a finally or except block."
                    )
                is_cancelled, scope.is_replaying = True, bool(left)
                self._resume(self._coroutine.throw, CancelledError())
                continue
            results = []
            for call in calls:
                if not left:
                    request = self.choices()
                    request.step, request.value = self._written(call)
                    return request, ""
                job = left.pop()
                if [paths.renamed(job.handler), job.arguments] != [*call._names, call._encoded]:
                    raise self._mismatch(f"it unwinds by another call ({scope.location})")
                scope.now = max(scope.now, job.finished_at or since)
                results.append(call._load(codec.decode(job.result or "null")))
            scope.is_replaying = bool(left)
            is_gather = isinstance(awaitable, awaited.Gathering)
            self._resume(self._coroutine.send, results if is_gather else results[0])
        else:
            problem = problem or f"It has not unwound after {MAX_AWAITS_TO_UNWIND:,} awaits."
        raised = self._raised if is_cancelled and not had_raised else None
        if raised and not isinstance(raised, CancelledError):
            problem = f"As it unwound, the function raised {describe_error(raised)}"
        return self.choices(), problem

    def _is_cleaning_up(self) -> bool:
        """Return whether the open `await` handles the cancellation, or is in a `finally` block."""
        error = self.scope.handled
        while error and not isinstance(error, CancelledError):
            error = error.__context__
        return bool(error) or any(source.is_cleanup(*each) for each in self.scope.stack or ())

    def size(self, *, afresh: bool = False) -> int:
        """Estimate the bytes that its variables hold. Measure again if they may have grown."""
        if afresh or self.steps_taken in _MEASURED_AFTER_STEPS or self._bytes_given > self._size:
            self._size, self._bytes_given = _size_of(self._coroutine), 0
        large = self.scope.large_value
        return self._size + (len(large.pickled) + 2 * len(large.text) if large else 0)

    def close(self) -> None:
        """Drop the function. Its `finally` blocks run, but nothing that they await does."""
        self.scope.is_dropped = self.scope.is_silent = True
        self._awaited = self._raised = self._returned = self.scope.mistake = None
        if getattr(self._coroutine, "cr_frame", True):
            with suppress(Exception, Mistake, SystemExit, CancelledError):
                self._guard.run(self._coroutine.close)


def _size_of(root: object) -> int:
    found, seen, size = [root], set[int](), 0
    while found and len(seen) < _OBJECTS_MEASURED:
        if id(each := found.pop()) not in seen and not issubclass(type(each), _NOT_MEASURED):
            seen.add(id(each))
            size += sys.getsizeof(each, 0)
            found += gc.get_referents(each)
    return size + size * len(found) // len(seen)


def _needs_a_task(error: BaseException) -> bool:
    """Return whether asyncio has refused to work outside a task, as a `TaskGroup` does."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    return type(error) is RuntimeError and [*map(_package_of, frames[-1:])] == ["asyncio"]


def _package_of(frame: FrameType) -> object:
    return frame.f_globals.get("__package__")


def find(path: str) -> DurableWorkflow[..., Any]:
    try:
        found = paths.find(path)
    except HandlerNotFound as missing:
        raise Mismatch(str(missing)) from missing.__cause__
    if not isinstance(found, DurableWorkflow):
        raise Mismatch(f"{path} must have @durable.workflow as its outermost decorator.")
    return found


def _decoded(state: str) -> codec.State:
    with suppress(ValueError, TypeError):
        return dict(codec.decode(state))
    raise Mismatch("The workflow's state is damaged.")


def _failure_in(awaitable: Awaitable[Any], output: Mapping[str, Any]) -> Exception | None:
    if (error := output.get("error")) is not None:
        timed_out = output.get("timed_out") or awaitable._kind in ("signal", "decision", "event")
        return TimedOut(error) if timed_out else StepFailed(error)
    # The function may have stopped passing `return_exceptions` since the step was recorded.
    is_strict = isinstance(awaitable, awaited.Gathering) and not awaitable.return_exceptions
    return StepFailed(output["errors"][0][1]) if is_strict and "errors" in output else None


def _of_visit(failure: Exception, visit: int) -> Exception:
    """Note which step an exception stands for, in case the function lets it through."""
    vars(failure)[_FAILED_VISIT] = visit
    return failure


def _result_in(awaitable: Awaitable[Any], output: Mapping[str, Any], visit: int) -> object:
    if not isinstance(awaitable, awaited.Gathering):
        return awaitable._load(output.get("result"))
    errors = dict(output.get("errors", ()))
    return [
        _of_visit(StepFailed(errors[index]), visit) if index in errors else call._load(result)
        for index, (call, result) in enumerate(zip(awaitable.calls, output["result"], strict=True))
    ]
