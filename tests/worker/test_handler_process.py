"""What a handler process makes of the messages that it finds waiting."""

from queuety.jobs.lifecycle import new_job
from queuety.worker.config import WorkerConfig
from queuety.worker.processes.handler_process import HandlerProcess
from queuety.worker.processes.ipc import Link, SharedStatus
from queuety.worker.processes.messages import ClaimChanged, Run
from queuety.worker.running.connections import HandlerConnections
from tests.support.driving import HOUR, START, in_thread


def test_a_process_that_starts_slowly_hears_what_has_become_of_its_claim():
    ours, theirs = Link.pair()
    ours.send(ClaimChanged(unwanted=False, stopping=True, deadline_at=None))  # Of an earlier job.
    ours.send(
        Run(new_job("app.handler", "{}", "default", 0, START, "{}"), "{}", START, 0, False, None)
    )
    ours.send(ClaimChanged(unwanted=True, stopping=False, deadline_at=START + HOUR))
    process = HandlerProcess(WorkerConfig(), theirs, theirs, SharedStatus())
    read = in_thread(lambda: process._next_claim(HandlerConnections([], returns_to_pools=False)))
    claim = read.result()
    ours.close()
    theirs.close()
    assert (claim.unwanted, claim.stopping, claim.deadline_at) == (True, False, START + HOUR)
