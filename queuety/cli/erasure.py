"""The verb that erases a subject's or a tenant's work."""

import sys

from django.apps import apps
from django.core.exceptions import ValidationError
from django.core.management import CommandError
from django.db.models import Model

from queuety.cli.terminal import Terminal
from queuety.cli.verbs import argument, flag, verb
from queuety.control.erasure import erasure_of
from queuety.text import brief


@verb(
    "erase",
    argument("--subject", "Such as auth.user 7.", nargs=2, metavar=("MODEL", "KEY")),
    argument("--tenant", "All of this tenant's work, or only its work on the subject."),
    flag("--dry-run", "Count, and delete nothing."),
    flag("--no-input", "Do not ask first."),
)
def erase(
    terminal: Terminal, subject: list[str] | None, tenant: str | None, dry_run: bool, no_input: bool
) -> None:
    """Delete all the work of a subject or a tenant, and all that is stored about it."""
    erasure = erasure_of(_instance(*subject) if subject else None, tenant)
    counts = erasure.count()
    whose = [" ".join(subject)] if subject else []
    whom = " of ".join(whose + ([f"the tenant {tenant!r}"] if tenant else []))
    if not dry_run:
        if any(counts.values()) and not no_input:
            terminal.warn(
                f"For {whom}, this deletes for good: {_spell(counts)}. Type yes to go on."
            )
            if sys.stdin.readline().strip().lower() != "yes":
                raise CommandError("Nothing was erased. To erase without asking, pass --no-input.")
        with terminal.progress() as bars:
            bar = bars.add_task("Erasing", total=sum(counts.values()))
            counts = erasure.run(lambda total: bars.update(bar, completed=total))
    sentence = f"{'Would erase' if dry_run else 'Erased'}: {_spell(counts)}."
    if not any(counts.values()):  # A mistyped name must not pass for an erasure.
        sentence = f"No work of {whom} was found. Capitals and spaces in a name count."
    terminal.done(sentence, {"dry_run": dry_run, "deleted": counts})


def _instance(label: str, key: str) -> Model:
    """Return an unsaved instance with this key, since the real row may have been deleted."""
    usage = "--subject takes a model and a key, as in auth.user 7."
    try:
        model = apps.get_model(label.strip())
        instance: Model = model(pk=model._meta.pk.to_python(key.strip()))
    except (LookupError, ValueError):
        raise CommandError(f"{usage} No model is named {brief(label)}.") from None
    except ValidationError as error:
        raise CommandError(f"{usage} {error.messages[0]}") from None
    return instance


def _spell(counts: dict[str, int]) -> str:
    found = ((n, kind[:-1] if n == 1 else kind) for kind, n in counts.items() if n)
    return ", ".join(f"{count:,} {kind}" for count, kind in found)
