"""Tenants in the admin."""

import re

import pytest

import queuety
from queuety.reports import search
from tests.admin.pages import HOSTILE, JOBS, WORKFLOWS, in_bulk, listed, words
from tests.support import handlers, jobs
from tests.support.driving import flow, job_state

DISPATCHES = {WORKFLOWS: flow(handlers.count).dispatch, JOBS: jobs.echo.dispatch}
each_list = pytest.mark.parametrize("url", DISPATCHES)


def dispatch_for(name, dispatch, **options):
    with queuety.tenant(name):
        return dispatch(**options)


@each_list
def test_a_project_without_tenants_sees_nothing_of_them(admin_client, url):
    row = DISPATCHES[url]()
    for page in (url, f"{url}{row}/change/"):
        assert "tenant" not in words(admin_client.get(page)).lower()


@each_list
def test_a_list_shows_the_tenant_and_filters_by_its_exact_name(admin_client, url):
    names = ["acme", "Acme", HOSTILE, None, "acme"]
    ids = [dispatch_for(name, DISPATCHES[url]) for name in names]
    assert listed(admin_client, url, tenant="acme") == [ids[4], ids[0]]
    assert listed(admin_client, url, tenant=HOSTILE) == [ids[2]]
    assert listed(admin_client, url, tenant="nobody\0") == []
    assert listed(admin_client, url, tenant="") == ids[::-1]
    for page in (url, f"{url}?tenant={HOSTILE}", f"{url}{ids[2]}/change/"):
        response = admin_client.get(page)
        assert (HOSTILE in words(response), "<script>alert" in response.text) == (True, False)


def test_the_filters_form_keeps_the_other_filters_and_goes_back_to_the_first_page(admin_client):
    response = admin_client.get(JOBS, {"tenant": "acme", "status": "ready", "q": "echo", "p": 1})
    form = re.search(r'class="queuety-tenant">(.*?)</form>', response.text, re.DOTALL)[1]
    fields = dict(re.findall(r'name="(\w+)" value="(.*?)"', form))
    assert fields == {"tenant": "acme", "status": "ready", "q": "echo"}


def test_a_bulk_action_on_a_filtered_list_spares_other_tenants(admin_client):
    ids = [dispatch_for(name, jobs.echo.dispatch) for name in ("acme", "globex")]
    in_bulk(admin_client, "cancel", url=f"{JOBS}?tenant=acme")
    assert list(map(job_state, ids)) == ["buried", "pending"]


def test_a_search_finds_the_keys_and_subjects_of_tenants(admin_client, admin_user, monkeypatch):
    options = {"idempotency_key": "order-7", "subject": admin_user}
    ids = [dispatch_for(name, DISPATCHES[WORKFLOWS], **options) for name in ("a", "b", "c", None)]
    assert listed(admin_client, q="order-7") == ids[::-1]
    assert listed(admin_client, q="ORDER-7") == []
    monkeypatch.setattr(search, "NEWEST_WORKFLOWS", 1)
    monkeypatch.setattr(search, "MAX_FOUND", 1)
    for text in ("order-7", f"user {admin_user.pk}"):
        assert listed(admin_client, q=text, tenant="a") == [ids[0]]
