"""Make two tenants, and send two requests to each. This runs as a script."""

import json

import django
import pytest
from django.core.management import call_command
from django.test import Client

import queuety


def main():
    django.setup()
    from tests.tenants.project.models import Account
    from tests.tenants.project.urls import note

    call_command("migrate_schemas", "--shared", "--run-syncdb", verbosity=0)
    note.dispatch("job")
    ids = {}
    for name in ("acme", "globex"):
        (account := Account(schema_name=name)).save(verbosity=0)
        account.domains.create(domain=f"{name}.test")
    for name in ("acme", "globex"):
        client = Client(headers={"host": f"{name}.test"})
        ids[name] = [client.get("/order/", {"edit": n}).json()["ids"] for n in ("first", "last")]
    erase_a_group_that_both_tenants_have(note)
    print(json.dumps(ids))


def erase_a_group_that_both_tenants_have(note):
    from django.contrib.auth.models import Group

    for name in (None, "acme", "globex"):
        with queuety.tenant(name):
            note.using(subject=Group(pk=7)).dispatch("erased job")
    with pytest.raises(queuety.InvalidValue, match="group 7, so name the tenant"):
        queuety.erase(subject=Group(pk=7))
    for name in ("", "acme"):
        assert queuety.erase(subject=Group(pk=7), tenant=name)["jobs"] == 1
    with queuety.tenant("globex"):
        assert queuety.erase(subject=Group(pk=7))["jobs"] == 1


if __name__ == "__main__":
    main()
