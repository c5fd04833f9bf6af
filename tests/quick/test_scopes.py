"""Every operation of the fleet checks its caller's scope, so no door has to."""

import inspect
from dataclasses import fields, replace

import pytest

from hopd.core.errors import NotFoundError, RefusedError
from hopd.fleet.accounts.principal import Action, Operations, Principal, Scope, attach_scope
from hopd.fleet.fleet import Fleet

PARTS = {
    it.name: it.type for it in fields(Fleet) if it.name not in ("info", "auth", "sandbox_keys", "audit", "background")
}
OPERATIONS = [
    (part, name) for part, kind in PARTS.items() for name, _ in inspect.getmembers(kind, callable) if name[0] != "_"
]


def allowed(scope):
    return {f"{part}.{name}" for part, name in OPERATIONS if scope.actions >= set(getattr(PARTS[part], name).actions)}


def test_doors_are_given_only_checked_operations(daemon):
    for part, kind in PARTS.items():
        assert issubclass(kind, Operations)
        assert [name for name in vars(getattr(daemon.fleet, part)) if name[0] != "_"] == []


def test_an_operation_with_no_check_cannot_be_defined():
    with pytest.raises(TypeError, match=r"Careless\.wipe needs @operation"):

        class Careless(Operations):
            async def wipe(self, who):
                pass


def test_each_operation_is_refused_to_a_scope_that_lacks_any_of_its_actions(alice, daemon):
    who = alice.principal
    for part, name in OPERATIONS:
        method = getattr(getattr(daemon.fleet, part), name)
        for action in method.actions:
            with pytest.raises(RefusedError):
                method(replace(who, scope=Scope(frozenset(Action) - {action})))


def test_no_operation_takes_a_box_outside_the_scope(alice, newcomer, daemon):
    mine, other = (daemon.run(daemon.fleet.boxes.find(alice.principal, alice.json("new", it)["id"])) for it in "ab")
    everything = frozenset(Action)
    outsiders = (
        replace(newcomer.principal, scope=Scope(everything)),
        replace(alice.principal, scope=Scope(everything, other.id)),
    )
    for part, name in OPERATIONS:
        for who in outsiders:
            for argument in (mine, [mine]):
                with pytest.raises(NotFoundError):
                    getattr(getattr(daemon.fleet, part), name)(who, argument)


def test_an_attach_token_and_a_box_can_do_only_these():
    assert allowed(attach_scope("box")) == {
        *("boxes.find", "boxes.select", "boxes.preview", "boxes.connect", "boxes.execute", "work.check_can_run"),
        *("ports.find", "ports.urls", "ports.connect", "ports.wait_until_unexposed"),
        *("sandboxes.find", "sandboxes.keys", "sandboxes.ensure_running", "sandboxes.call", "sandboxes.write_out"),
    }
    guest = Principal.of_box(type("Box", (), {"id": "box", "user_id": 1, "name": "box"}))
    assert {it for it in allowed(guest.scope) if not it.startswith("guest.")} == {
        f"surfaces.{name}" for name in ("publish", "find", "remove", "events")
    }


def test_a_scope_of_one_box_lists_and_names_no_other(me, daemon):
    for name in ("mine", "other"):
        me.ssh(f"{name}:claude", "true").ok()
        me.cli("session start", name, f"box-guest ask {name}").ok()
        me.run_in(name, op="surface", name="page", kind="html", content="aGk=")
    hidden, fleet = me.await_ask("other"), daemon.fleet
    me.await_ask("mine")
    who = replace(me.principal, scope=Scope(frozenset(Action), me.box("mine")["id"]))
    assert [it.name for it in daemon.run(fleet.reports.overview(who, {}))] == ["mine"]
    assert [it.name for it in daemon.run(fleet.reports.most_urgent(who, "", 9, 0))[0]] == ["mine"]
    assert [it.question for it in daemon.run(fleet.inbox.open(who))] == ["mine"]
    assert [it.box for it in daemon.run(fleet.reports.sessions(who)) + daemon.run(fleet.surfaces.all(who))] == [
        "mine"
    ] * 2
    for attempt in (
        lambda: fleet.boxes.find(who, "other"),
        lambda: fleet.boxes.select(who, [me.box("other")["id"]], {}),
        lambda: fleet.inbox.answer(who, hidden["id"], "yes"),
        lambda: fleet.sessions.stop(who, me.json("session ls")[1]["session"]),
        lambda: fleet.surfaces.with_id(who, me.json("surfaces")[0]["id"]),
    ):
        with pytest.raises(NotFoundError) as refusal:
            daemon.run(attempt())
        assert "other" not in refusal.value.hint


def test_a_token_has_its_users_scope_and_an_attach_token_its_boxs(alice, daemon):
    box = alice.json("new box")
    whole, attached = (
        daemon.run(daemon.fleet.auth.with_token(alice.json(it)["token"])) for it in ("token new ci", "attach box")
    )
    assert whole == alice.principal and attached == replace(whole, scope=attach_scope(box["id"]))


@pytest.mark.parametrize("command", ["user ls", "user rm alice", "user quota alice --boxes 9", "user add bob", "audit"])
def test_only_an_admin_administers(alice, command):
    alice.cli(command).refused(4, "only an admin")


@pytest.mark.parametrize(
    "command",
    [
        *("show", "log", "diff", "wait", "stop", "continue", "rm", "suspend", "resume", "restart", "attach"),
        *("egress show", "session start", "extend --always-on", "delegate --fork {} true", "fork {} copy"),
        *("snapshot save {} copy", "expose {} 80", "egress set {} open"),
    ],
)
def test_another_users_box_is_not_found_by_name_or_id(alice, newcomer, command):
    box = alice.json("new box")
    for reference in (box["name"], box["id"]):
        newcomer.cli(command.format(reference) if "{}" in command else f"{command} {reference}").refused(3, "no box")
    assert alice.box("box") == box
