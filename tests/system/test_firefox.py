"""The dashboard's main flow, and a hostile surface, in Firefox."""

import json
from contextlib import ExitStack
from types import SimpleNamespace

import pytest

from tests.support import project
from tests.support.daemon import daemon_at_work
from tests.support.firefox import firefox, geckodriver
from tests.support.internet import own_network
from tests.support.model_api import ModelApi
from tests.support.receipts import settled
from tests.support.web import hostile_surface

pytestmark = pytest.mark.extended


@pytest.fixture(scope="module")
def world():
    program = geckodriver()
    with ExitStack() as stack:
        stack.enter_context(own_network())
        api = stack.enter_context(ModelApi())
        daemon = stack.enter_context(daemon_at_work(api.url, "--driver", "container")).start()
        me, tab = daemon.person("alice"), stack.enter_context(firefox(program))
        tab.driver.get(me.json("login")["url"])
        tab.click("Log in")
        tab.see("No boxes yet")
        yield SimpleNamespace(api=api, daemon=daemon, me=me, tab=tab)


def test_a_task_is_handed_out_reviewed_pushed_and_removed(world):
    me, tab = world.me, world.tab
    project.make_origin(me)
    script = project.fix_and_take_review(world.api)
    tab.driver.get(f"{world.daemon.url}/new")
    for name, text in {"text": str(script), "repo": project.ORIGIN, "name": "fix"}.items():
        tab.type(f"name='{name}'", text)
    tab.click("Start")
    tab.see("done in")
    assert settled(me, "fix")  # Until then the page's head changes, which can move a button from under a click.
    tab.click("Changes")
    tab.click("+RETRIES = 9")
    tab.type("class='comment'", "Three is enough")
    tab.click("Send")
    tab.see("Changed it to three")
    assert f"{project.MODULE}:2" in script.requests[-1].text
    tab.click("Push")
    tab.see("pushed to origin")
    assert settled(me, "fix") and "= 3" in project.pushed_module(me, "fix")
    tab.click("Remove…")
    tab.click("Remove")
    tab.see("All boxes")
    assert me.box("fix") is None


def test_a_hostile_surface_gets_nowhere(world):
    me, tab = world.me, world.tab
    with me.start("hostile", "box-guest ask --approve 'Wipe it?'"):
        html = hostile_surface(world.daemon, f"{world.daemon.url}/asks/{me.await_ask('Wipe it?')['id']}/answer")
        tab.driver.get(url := me.ssh("hostile", "box-guest surface trap", stdin=html).ok().strip())
        (event,) = json.loads(me.ssh("hostile", "box-guest surface trap --events --wait").ok())["events"]
        assert json.loads(event["data"])["data"] == ["harmless"] and tab.driver.current_url == url
        me.ssh("hostile", "box-guest surface trap", stdin="<script>open('http://docs.test/lure')</script>").ok()
        tab.see("http://docs.test/lure")
        assert len(tab.driver.window_handles) == 1
        tab.driver.get(f"{url}/content")
        tab.see("shown only in its viewer")
        assert len(me.json("asks")) == 1
