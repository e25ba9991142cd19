"""A definition as a Mermaid flowchart."""

import re
from collections.abc import Iterator, Mapping, Sequence

from queuety.reports.workflow import Node
from queuety.workflows.steps.base import END, Edge


def mermaid(nodes: Sequence[Node]) -> str:
    ids = {node.step.name: f"s{n}" for n, node in enumerate(nodes)} | {END: "done"}
    lines = ["flowchart TD"]
    for n, node in enumerate(nodes):
        # A durable function's steps may share a name, so the next one is found by its place.
        step, own = node.step, f"s{n}"
        following = nodes[n + 1].step.name if n + 1 < len(nodes) else END
        ids[following] = "done" if following == END else f"s{n + 1}"
        label = _escaped(f"{step.name} ({node.status})" if node.status else step.name)
        lines.append(f'    {own}(["{label}"])' if step.waits else f'    {own}["{label}"]')
        arrows = _arrows(step.edges(following), node.jumps)
        lines += [f"    {own} {arrow} {ids[target]}" for arrow, target in arrows]
    return "\n".join([*lines, '    done(("end"))'])


def _arrows(edges: Sequence[Edge], jumps: Mapping[str, int]) -> Iterator[tuple[str, str]]:
    """Yield each arrow that leaves a step, with its target. A jump that was taken is thick."""
    drawn = set()
    for edge in edges:
        # The history does not say which of two edges to one target was taken.
        if edge.target in jumps and sum(each.target == edge.target for each in edges) == 1:
            drawn.add(edge.target)
            yield _thick(edge.label, jumps[edge.target]), edge.target
        elif edge.is_jump:
            yield f"-. {edge.label} .->", edge.target
        else:
            yield f'-- "{_escaped(edge.label)}" -->' if edge.label else "-->", edge.target
    for target in sorted(jumps.keys() - drawn):
        yield _thick("jumped", jumps[target]), target


def _thick(label: str, times: int) -> str:
    count = "once" if times == 1 else f"{times:,} times"
    return f'== "{_escaped(label)}, {count}" ==>'


def _escaped(text: str) -> str:
    return re.sub(r"[^\w ().,-]", lambda match: f"#{ord(match[0])};", text)
