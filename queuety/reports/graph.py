"""A definition as a Mermaid flowchart."""

import re
from collections.abc import Sequence

from queuety.reports.workflow import Node
from queuety.workflows.steps.base import END
from queuety.workflows.steps.machine import AwaitEvent


def mermaid(nodes: Sequence[Node]) -> str:
    ids = {node.step.name: f"s{n}" for n, node in enumerate(nodes)} | {END: "done"}
    lines = ["flowchart TD"]
    for node, following in zip(nodes, list(ids.values())[1:], strict=True):
        step, own = node.step, ids[node.step.name]
        label = _escaped(f"{step.name} ({node.status})" if node.status else step.name)
        lines.append(f'    {own}(["{label}"])' if step.waits else f'    {own}["{label}"]')
        if not isinstance(step, AwaitEvent):
            lines.append(f"    {own} --> {following}")
            lines += [f"    {own} -. {step.jumps} .-> {ids[name]}" for name in step.destinations()]
        elif step.final:
            lines.append(f"    {own} --> done")
        else:
            lines += [
                f'    {own} -- "{_escaped(t.event)}" --> {ids[t.target]}' for t in step.transitions
            ]
    return "\n".join([*lines, '    done(("end"))'])


def _escaped(text: str) -> str:
    return re.sub(r"[^\w ().,-]", lambda match: f"#{ord(match[0])};", text)
