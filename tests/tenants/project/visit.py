"""Make two tenants, and send two requests to each. This runs as a script."""

import json

import django
from django.core.management import call_command
from django.test import Client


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
    print(json.dumps(ids))


if __name__ == "__main__":
    main()
