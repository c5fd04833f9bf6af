"""The login grammar, a box's lifecycle, and the bounds on what a sender can cost."""

import json

import anyio
import pytest
from hypothesis import given
from hypothesis import strategies as st

from hopd.api.vocabulary import State
from hopd.core.errors import UsageError
from hopd.core.limits import MAX_DEPTH, TokenBucket, json_excess
from hopd.core.sizes import format_size, parse_size
from hopd.fleet.base.names import SIZES, Login, is_box_id, parse_login
from hopd.fleet.machines.states import TRANSITIONS, BoxStates
from hopd.store.database import open_database
from hopd.store.queries import Store
from hopd.store.records import NOBODY, Box

names = st.from_regex(r"[a-zA-Z0-9][a-zA-Z0-9_-]{0,39}", fullmatch=True).filter(lambda name: name.lower() != "cli")
values = st.recursive(
    st.text('[]{}"\\,a') | st.none(), lambda inner: st.lists(inner) | st.dictionaries(st.text("[\\"), inner)
)


@given(names, st.none() | names, st.none() | names, st.none() | st.sampled_from([*SIZES]), st.sampled_from(":+"))
def test_every_login_that_can_be_spelled_is_read_back(name, workspace, image, size, separator):
    text = separator.join([f"{name}.{workspace}" if workspace else name, image or "", size or ""]).rstrip(separator)
    assert parse_login(text) == Login(*(part and part.lower() for part in (name, workspace, image, size)))


@given(st.text() | st.text("cliCL._:+-/0\n\u212a\uff43", max_size=12))
def test_any_other_login_is_refused_or_has_safe_names(text):
    try:
        login = parse_login(text)
    except UsageError as error:
        assert error.hint
        return
    assert login.name != "cli" and (login.name[0] != "_" or is_box_id(login.name))
    assert set(login.name + (login.workspace or "")) <= set("abcdefghijklmnopqrstuvwxyz0123456789_-")


@given(st.sampled_from(State), st.lists(st.sampled_from(State), max_size=12))
def test_a_box_moves_only_by_the_table_and_leaves_the_archive_only_for_the_queue(tmp_path_factory, start, wishes):
    async def walk():
        async with open_database(tmp_path_factory.mktemp("db") / "db") as database:
            await database.rows("PRAGMA synchronous = OFF")
            words = dict.fromkeys(("id", "name", "workspace", "image", "build", "size", "driver", "egress"), "x")
            await database.insert(box := Box(user_id=NOBODY, state=start, created_at=0, **words))
            states = BoxStates(Store(database), None)
            for wish in wishes:
                await states.move(box, wish)
                before, box = box.state, await database.first(Box, "1")
                assert box.state == (wish if wish in TRANSITIONS[before] else before)
                assert before is not State.ARCHIVED or box.state in (State.ARCHIVED, State.QUEUED)
                assert box.state is not State.RUNNING or before in (State.STARTING, State.RUNNING)

    anyio.run(walk)


@pytest.mark.parametrize("start", State)
def test_every_state_leads_to_the_archive_but_not_while_the_box_runs(start):
    reached = [start]
    for state in reached:
        reached += TRANSITIONS[state] - set(reached)
    assert State.ARCHIVED in reached and (State.QUEUED in TRANSITIONS[start]) == (start is State.ARCHIVED)
    assert start not in (State.STARTING, State.RUNNING) or State.ARCHIVED not in TRANSITIONS[start]


@given(values, st.integers(55, 70))
def test_nesting_is_counted_as_a_decoder_would(value, wraps):
    def depth(it):
        inside = it.values() if isinstance(it, dict) else it
        return 1 + max(map(depth, inside), default=0) if isinstance(it, list | dict) else 0

    for _ in range(wraps):
        value = [value]
    assert bool(json_excess(json.dumps(value).encode())) == (depth(value) > MAX_DEPTH)


def test_a_long_text_full_of_commas_is_not_too_many_parts():
    assert json_excess(json.dumps({"text": "[{," * 2_000_000}).encode()) == ""


def test_a_pace_allows_a_burst_and_then_asks_for_a_wait():
    pace = TokenBucket(rate=0.001, burst=3)
    assert [pace.allows() for _ in range(5)] == [True, True, True, False, False]
    assert 1900 < pace.spend(2) <= 2000


@pytest.mark.parametrize(("text", "size"), [("512M", 512 << 20), ("1.5g", 3 << 29), ("2 GiB", 2 << 30), ("0", 0)])
def test_sizes_are_read_and_written(text, size):
    assert parse_size(text, "--it") == parse_size(format_size(size), "--it") == size
