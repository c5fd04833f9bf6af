"""The daemon's half of each `box-guest` command. Any of them may be repeated after a lost link."""

import time
from dataclasses import dataclass
from importlib.metadata import version

from box_guest.streams import Message, Stream
from hopd.doors import narration, rendering
from hopd.doors.guest import requests
from hopd.fleet.asks import Question
from hopd.fleet.fleet import Fleet
from hopd.fleet.names import CONTROL_LOGIN
from hopd.fleet.recorder import LOST
from hopd.fleet.runs import RunRequest
from hopd.fleet.views import view_events
from hopd.settings import Address
from hopd.store.records import Box, Options, Status

_PRINT_SIZE = 256 * 1024
_EVENT_PAUSE = 0.25


@dataclass
class Calls:
    fleet: Fleet
    address: Address
    box: Box
    stream: Stream

    async def answer(self, call: requests.Call) -> Message:
        match call:
            case requests.StartAgent():
                return await self._start_agent(call)
            case requests.FollowAgent():
                return await self._follow_agent(call)
            case requests.Ask():
                return await self._ask(call)
            case requests.StartSession():
                options = Options(cwd=call.cwd, model=call.model, effort=call.effort)
                return {"session": (await self.fleet.sessions.start(self.box, options, call.prompt, call.key)).id}
            case requests.Publish():
                surfaces, box = self.fleet.surfaces, self.box
                published = await surfaces.publish(box.user_id, box, call.name, call.content, call.kind, call.caption)
                return {"url": surfaces.url(published)}
            case requests.Explain():
                contact = await self.fleet.network.last_contact(self.box, call.host)
                return contact.model_dump(include={"outcome", "reason"}) if contact else {}
            case requests.ReadEvents():
                await self._read_events(call)
            case requests.StopAgent():
                await self.fleet.runs.stop(self.box, call.run)
            case requests.Collect():
                await self.fleet.asks.collect(self.box, call.id)
            case requests.SetStatus():
                await self.fleet.reports.note_status(self.box, Status(call.status), call.message)
            case requests.Info():
                await self._info(call)
        return {}

    async def _start_agent(self, call: requests.StartAgent) -> Message:
        options = Options(**call.model_dump(include=set(Options.model_fields)))
        request = RunRequest(call.key, call.task, options, call.instructions, env=call.env, out=call.out)
        run = await self.fleet.runs.start(self.box, request)
        control, name = self.address.ssh(CONTROL_LOGIN), self.box.name
        ways = f"Follow: {control} log {name} --follow  Stop: {control} stop {name}"
        return {"run": run.id, "notice": f"hopd: run {run.number} continues if you disconnect. {ways}\n"}

    async def _follow_agent(self, call: requests.FollowAgent) -> Message:
        runs, send = self.fleet.runs, self.stream.send
        run, expected = await runs.with_id(self.box, call.run), call.start
        async for page in runs.follow(run, call.start):
            if call.raw:
                aside, told = narration.gap(page, expected), "".join(f"{line}\n" for line in page.lines)
            else:
                aside, told = "", narration.narrate(run, page, expected)
            expected = page.next
            while len(told) > _PRINT_SIZE:
                await send({"stdout": told[:_PRINT_SIZE]})
                told = told[_PRINT_SIZE:]
            if told or aside:
                await send({"stdout": told, "stderr": aside, "resume": {"start": expected}})
        run = await runs.with_id(self.box, call.run)
        await send(
            {
                "stderr" if call.raw or run.outcome is not Status.DONE else "stdout": narration.outcome_line(
                    run, await self.fleet.spending.of_run(run)
                )
            }
        )
        return {"exit_code": LOST if run.exit_code is None else run.exit_code}

    async def _ask(self, call: requests.Ask) -> Message:
        ask_id, deadline, activity = call.id, call.deadline, self.fleet.boxes.activity[self.box.id]
        if ask_id is None:
            deadline = call.timeout and time.time() + call.timeout
            question = Question(call.question, call.kind, call.options, deadline, call.run)
            ask_id = (await self.fleet.asks.pose(self.box, question)).id
            activity.last_asked = time.monotonic()
            await self.stream.send({"resume": {"id": ask_id, "deadline": deadline}})
        with activity.during("asker"):
            return {"id": ask_id, "answer": await self.fleet.asks.wait(self.box, ask_id, deadline)}

    async def _read_events(self, call: requests.ReadEvents) -> None:
        async for _ in self.fleet.changes.glances(_EVENT_PAUSE):
            surface = await self.fleet.surfaces.find(self.box.user_id, call.name, self.box)
            page = await self.fleet.surfaces.events(surface, call.start)
            if page.events or not call.wait:
                await self.stream.send({"stdout": rendering.as_json(view_events(page))})
                return

    async def _info(self, call: requests.Info) -> None:
        spec = self.fleet.machines.spec(self.box)
        facts: dict[str, object] = {
            **self.box.model_dump(include={"id", "name", "image", "workspace", "size"}),
            "egress": str(await self.fleet.network.policy(self.box)),
            "cpus": spec.cpus,
            "memory_mb": spec.memory_mb,
            "transcript_mb": self.fleet.settings.agent_run_max_mb,
            "version": version("hopd"),
        }
        await self.stream.send({"stdout": rendering.as_json(facts) if call.as_json else rendering.fields(facts)})
