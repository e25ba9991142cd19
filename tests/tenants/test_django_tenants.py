"""The real django-tenants, with the middleware and the settings that the manual gives."""

import json
import os

from django.db import connection

from tests.release.installation import empty_database
from tests.support.driving import only_on
from tests.support.processes import ROOT, Workers, database_settings
from tests.test_docs import examples

SHARED = ["django_tenants", "tests.tenants.project", "queuety"]
PER_TENANT = ["django.contrib.contenttypes", "django.contrib.auth"]


def documented_project(folder):
    """Write the manual's module into the folder, and return the options that start its project."""
    *_, module, documented = examples(ROOT / "docs/how-to/tenants.md")
    (folder / "shop").mkdir()
    (folder / "shop/tenancy.py").write_text(module)
    settings = {
        "DATABASES": {"default": database_settings(ENGINE="django_tenants.postgresql_backend")},
        "DATABASE_ROUTERS": ["django_tenants.routers.TenantSyncRouter"],
        "INSTALLED_APPS": SHARED + PER_TENANT,
        "SHARED_APPS": SHARED + PER_TENANT,
        "TENANT_APPS": PER_TENANT,
        "TENANT_MODEL": "project.Account",
        "TENANT_DOMAIN_MODEL": "project.Domain",
        "ROOT_URLCONF": "tests.tenants.project.urls",
        "ALLOWED_HOSTS": [".test"],
    }
    exec(documented, {}, settings)
    return {"settings": settings, "env": {"PYTHONPATH": f"{folder}{os.pathsep}{ROOT}"}}


def groups_in(schema):
    with connection.cursor() as cursor:
        cursor.execute(f"SELECT name FROM {schema}.auth_group")
        return {name for (name,) in cursor.fetchall()}


@only_on("postgresql")
def test_two_tenants_with_equal_keys_each_get_their_own_work(django_db_blocker, tmp_path):
    workers = Workers()
    with django_db_blocker.unblock(), empty_database(tmp_path):
        try:
            project = documented_project(tmp_path)
            visit = workers.command(script=ROOT / "tests/tenants/project/visit.py", **project)
            assert visit.wait() == 0, visit.output
            workers.drain(**project)
        finally:
            workers.end_all()
        ids = json.loads(visit.output.splitlines()[-1])
        assert [first == second for first, second in ids.values()] == [True, True]
        assert all(a != b for a, b in zip(ids["acme"][0], ids["globex"][0], strict=True))
        writers = ("atomic", "timed", "async", "child", "hook's job", "unique", "last")
        for name in ids:
            assert groups_in(name) == {f"{what} for {name}" for what in writers}
        assert groups_in("public") == {"job for None"}
