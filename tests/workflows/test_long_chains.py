"""What makes long chains cheap must not show in their names, digests or arguments."""

import random

import pytest

import queuety
from queuety import codec
from tests.support.driving import all_at_once, flow, state
from tests.support.handlers import count, double, nothing, reached_three, undo
from tests.support.jobs import echo


@pytest.mark.any_database
@pytest.mark.parametrize("seed", range(5))
def test_builders_that_share_their_beginning_keep_their_own_steps(seed):
    chance, known = random.Random(seed), [(flow(), [])]
    for _ in range(300):
        built, names = known[-1] if chance.random() < 0.7 else chance.choice(known)
        if chance.random() < 0.7:
            candidates = ("count", *(f"count_{n}" for n in range(2, len(names) + 2)))
            name = next(each for each in candidates if each not in names)
            longer = built.then(count)
        elif (name := f"count_{chance.randrange(30)}") in names:
            with pytest.raises(queuety.InvalidDefinition, match="already has a step"):
                built.then(nothing, name)
            continue
        else:
            longer = built.then(nothing, name).compensate_with(undo).max_attempts(2)
        known.append((longer, [*names, name]))
    for built, names in known:
        assert [step.name for step in built.draft.steps] == names


@pytest.mark.any_database
@pytest.mark.django_db
def test_threads_can_build_on_one_builder():
    shared = flow(count)
    built = all_at_once(8, lambda n: shared.then(count).then(count))
    assert {tuple(each.draft.positions) for each in built} == {("count", "count_2", "count_3")}


@pytest.mark.any_database
def test_a_definition_keeps_the_digest_that_earlier_releases_gave_it():
    built = (
        flow(count, count)
        .then(count, when=reached_three)
        .compensate_with(undo)
        .then(count, when="go")
        .parallel([count, nothing])
        .for_each("xs", double, allow_failures=True)
        .for_each("xs", double)
        .repeat_until("count", "done")
        .delay(5)
        .wait_for_approval()
        .run_workflow(flow(count))
        .must_complete_within(60)
    )
    group = (
        queuety.batch([echo.call(1)], allow_failures=True).then(echo.call(2)).always(echo.call())
    )
    digests = [each._definitions[0].digest for each in (built, group.builder)]
    assert digests == ["ad2bdd0abe371e1131c1c4de6aac40f2", "0b207db78e258ded7688f28108ca8734"]


def test_each_call_gets_its_arguments_although_they_look_like_those_of_another(sim):
    values = [{"_call_1": {"args": [n]}, 'x"_call_2': "_call_3" * 500} for n in range(12)]
    run = queuety.chain(map(echo.call, values)).dispatch()
    sim.drain()
    assert list(state(run).values()) == values


@pytest.mark.any_database
@pytest.mark.parametrize("key", ["a", "b", "$c", "é", 'x"a'])
def test_picking_a_value_gives_what_parsing_the_state_would(key):
    whole = {"b": {"a": 1}, 'x"a': [2.5], "a": '"b":3', "$c": {"$d": None}, "é": 10}
    assert codec.decode(codec.pick(codec.encode(whole), key)) == whole[key]
