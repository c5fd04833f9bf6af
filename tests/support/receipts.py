"""Delegating, and reading what came of a task or a session."""

import json


def settled(person, *names):
    """Their receipts, once they have ended. `wait` must fail unless all are done."""
    result = person.cli("wait", *names, "--json")
    boxes = json.loads(result.out)
    assert result.status == any(box["status"] != "done" for box in boxes)
    return boxes


def delegated(person, *words, **extra):
    (name,) = person.cli("delegate", *words, **extra).ok().split()
    return settled(person, name)[0]


def lines(person, box):
    return [event["data"] for event in person.json("log", box)["events"]]


def story(page):
    """Who said what, in order."""
    told = []
    for event in (json.loads(event["data"]) for event in page["events"]):
        if event["type"] == "user" and isinstance(event["message"]["content"], str):
            told.append(("user", event["message"]["content"]))
        elif event["type"] in ("result", "hopd_error"):
            told.append((event["type"], event.get("result") or event.get("message")))
    return told


COST = (100 * 2 + 20 * 10) / 1e6
"""Of one request to the fake API."""
