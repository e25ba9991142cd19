"""A function that collects signals and events through races of every kind. Workers import it."""

from contextlib import suppress

import queuety
from queuety import durable

EVENTS = 15


@queuety.job(max_attempts=50)
def errand():
    pass


@durable.workflow
async def collector(name, signals=(), events=(), winners=()):
    chance, signals, events, winners = durable.random(), [*signals], [*events], set(winners)
    for _ in range(chance.randint(1, 3)):
        racers = {"event": durable.wait_for_event(f"{name}:{len(events)}")}
        # With the event alone, a lost wake-up would leave the run waiting for ever.
        if len(events) == EVENTS or chance.random() < 0.8:
            racers["signal"] = durable.wait_for_signal("number")
            if (kind := chance.choice(["job", "nap", "timeout"])) == "job":
                racers[kind] = errand.call()
            else:
                seconds = chance.uniform(0, 0.1)
                racers[kind] = durable.sleep(seconds) if kind == "nap" else seconds
        winner, data = "timeout", None
        with suppress(durable.TimedOut):
            winner, data = await durable.first(**racers)
        if data == "stop":
            return {"signals": signals, "events": events}
        {"signal": signals, "event": events}.get(winner, []).append(data)
        winners.add(winner)
    return await durable.continue_as_new(name, signals, events, sorted(winners))


follower = queuety.workflow("follower").wait_for_event("key", "got")
