"""What the benchmarks of queuety alone run. Workers import this too."""

import queuety

State = dict[str, int]


@queuety.job
def tick(n: int) -> None:
    pass


def step(state: State) -> State:
    return {"n": state["n"] + 1}


def fail_once(state: State) -> None:
    if queuety.current().attempt == 1:
        raise ValueError


def fail(state: State) -> None:
    raise ValueError("It was meant to fail")


def double(state: State, item: int, index: int) -> int:
    return item * 2
