"""A griffe extension that prepares the source's docstrings for the API reference."""

import griffe

#: Members that only queuety's other modules use. The reference leaves them out.
INTERNAL = {
    "Concurrency": ["as_rule"],
    "Current": ["is_unwanted"],
    "Dispatchable": ["draft"],
    "JobFunction": ["options"],
    "JobGroup": ["builder"],
    "JobSnapshot": ["of"],
    "Rate": ["as_rule"],
}


class PublicApi(griffe.Extension):
    """Hides internal members, and documents the async forms that `make_async` builds."""

    def on_class_members(self, *, cls: griffe.Class, **kwargs: object) -> None:
        for name in INTERNAL.get(cls.name, []):
            cls.del_member(name)

    def on_members(self, *, obj: griffe.Object, **kwargs: object) -> None:
        for member in list(obj.members.values()):
            if isinstance(member, griffe.Attribute) and str(member.value).startswith("make_async("):
                obj.set_member(member.name, _async_form(member))


def _async_form(assignment: griffe.Attribute) -> griffe.Function:
    original = assignment.parent[str(assignment.value.arguments[0])]
    form = griffe.Function(
        assignment.name,
        lineno=assignment.lineno,
        parameters=original.parameters,
        returns=original.returns,
        docstring=griffe.Docstring(f"Do what `{original.name}` does, from async code."),
    )
    form.labels.add("async")
    return form
