import io
from decimal import Decimal

import pytest
from asgiref.sync import async_to_sync
from django.contrib.auth.models import Permission
from django.core.files.storage import storages
from django.db import connection
from django.test.utils import CaptureQueriesContext

import queuety
from queuety.models import Artifact, Workflow
from tests.admin.pages import WORKFLOWS
from tests.support import handlers, jobs
from tests.support.driving import error, flow, prune, state


@pytest.fixture
def files(settings, tmp_path):
    settings.BASE_DIR, settings.MEDIA_ROOT = tmp_path / "project", tmp_path / "media"
    return lambda: [path for path in settings.BASE_DIR.rglob("*") if path.is_file()]


@pytest.fixture
def put(sim, script, files):
    def put(*pairs, then=()):
        script(lambda state: [queuety.current().put_artifact(*pair) for pair in pairs] and None)
        run = flow(handlers.scripted, *then, max_attempts=1).dispatch()
        sim.drain()
        return run

    return put


@pytest.mark.parametrize("content", [b"\xff\0", b"", "text", {"rows": [Decimal(1)]}, None])
def test_an_artifact_comes_back_as_it_was_put_and_stays_out_of_the_state(put, content):
    run = put(("report", content))
    assert (repr(queuety.get_artifact(run, "report")), state(run)) == (repr(content), {})


def test_a_file_goes_to_private_storage_under_a_name_of_our_own(put, files, settings):
    run = put(("../../etc/report.csv", io.BytesIO(b"a,b")), ("text", io.StringIO("é")))
    with queuety.get_artifact(run, "../../etc/report.csv") as file:
        assert file.read() == b"a,b"
    assert {path.parent for path in files()} == {settings.BASE_DIR / "queuety_artifacts" / str(run)}
    assert ([path.stat().st_mode & 0o007 for path in files()], settings.MEDIA_ROOT.exists()) == (
        [0, 0],
        False,
    )


def test_a_projects_own_storage_is_used(put, files, settings):
    memory = {"BACKEND": "django.core.files.storage.InMemoryStorage"}
    settings.STORAGES = settings.STORAGES | {"queuety": memory}
    run = put(("report", b"data"))
    assert (files(), queuety.get_artifact(run, "report")) == ([], b"data")
    storages["queuety"].delete(Artifact.objects.get().path)
    with pytest.raises(queuety.ArtifactNotFound, match="not in this host's storage"):
        queuety.get_artifact(run, "report")


@pytest.mark.parametrize("remove", [prune, lambda: Workflow.objects.all().delete()])
def test_files_go_when_they_are_replaced_or_their_workflow_goes(
    put, files, sim, remove, django_capture_on_commit_callbacks
):
    with django_capture_on_commit_callbacks(execute=True):
        run = put(("report", b"first"), ("report", b"second"))
    assert (queuety.get_artifact(run, "report"), len(files())) == (b"second", 1)
    sim.advance(days=2)
    with django_capture_on_commit_callbacks(execute=True):
        remove()
    assert (files(), Artifact.objects.count()) == ([], 0)


def test_a_step_that_was_rewound_past_overwrites_nothing(sim, script, files):
    @script
    def put_too_late(state):
        run = queuety.current()
        queuety.rewind_workflow(run.workflow_id, "count")
        queuety.pause_workflow(run.workflow_id)
        async_to_sync(run.aput_artifact)("report", b"stale")

    flow(handlers.count, handlers.scripted).dispatch()
    sim.drain()
    assert (files(), Artifact.objects.count()) == ([], 0)


def test_an_atomic_step_that_is_rolled_back_leaves_no_file_and_spares_the_last(sim, script, files):
    @script
    def put_and_fail_the_second_time(state):
        queuety.current().put_artifact("report", queuety.current().step_name.encode())
        assert queuety.current().step_name == "scripted"

    run = flow(handlers.scripted, handlers.scripted, atomic=True, max_attempts=1).dispatch()
    sim.drain()
    assert (queuety.get_artifact(run, "report"), len(files())) == (b"scripted", 1)


def test_mistakes_are_explained(put, sim):
    run = put(("report", {1}))
    assert "of type set" in error(run)
    with pytest.raises(queuety.ArtifactNotFound, match="no artifact 'report'"):
        queuety.get_artifact(run, "report")
    job = jobs.scripted.using(max_attempts=1).dispatch({})
    sim.drain()
    assert "Only a workflow has artifacts" in queuety.job_status(job).error_message


def test_the_admin_offers_a_download_to_those_who_may_have_it(
    put, admin_client, client, django_user_model
):
    run = put(('<b>"page".html', b"<script>"), ("_private", b"x"), ("rows", [Decimal(1)]))
    url = f"{WORKFLOWS}{run}/artifact/"
    page = admin_client.get(f"{WORKFLOWS}{run}/change/").text
    assert ("&lt;b&gt;" in page, "<b>" in page, "_private" in page) == (True, False, False)
    response = admin_client.get(url, {"key": '<b>"page".html'})
    assert (response.getvalue(), response["content-type"]) == (
        b"<script>",
        "application/octet-stream",
    )
    assert response["content-disposition"].startswith("attachment")
    assert admin_client.get(url, {"key": "rows"}).getvalue() == b'["1"]'
    assert [admin_client.get(url, {"key": key}).status_code for key in ("_private", "")] == [
        403,
        404,
    ]
    viewer = django_user_model.objects.create(username="viewer", is_staff=True)
    viewer.user_permissions.add(Permission.objects.get(codename="view_workflow"))
    client.force_login(viewer)
    assert client.get(url, {"key": "rows"}).status_code == 403


def test_a_fork_has_copies_of_its_own(put, files, django_capture_on_commit_callbacks):
    run = put(("bytes", b"data"), ("value", [1]), then=[handlers.count])
    with pytest.raises(queuety.InvalidValue):
        queuety.fork_workflow(run, "no such step")
    copy = queuety.fork_workflow(run, "scripted")
    with django_capture_on_commit_callbacks(execute=True):
        Workflow.objects.filter(pk=run).delete()
    assert [queuety.get_artifact(copy, key) for key in ("bytes", "value")] == [b"data", [1]]
    assert len(files()) == 1


def test_only_the_first_file_of_a_process_asks_which_installation_it_belongs_to(put):
    put(("first", b"1"))
    with CaptureQueriesContext(connection) as queries:
        run = put(("second", b"2"))
    assert queuety.get_artifact(run, "second") == b"2"
    assert not [query for query in queries if "django_migrations" in query["sql"]]
