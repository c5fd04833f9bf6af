"""The daemon's half of each `box-guest` command. Any of them may be repeated after a lost link."""

from dataclasses import dataclass, replace

from box_guest.protocol.streams import Message, Stream
from hopd.api.vocabulary import Status
from hopd.core.errors import RefusedError
from hopd.doors import narration, rendering
from hopd.doors.guest import requests
from hopd.fleet.accounts.principal import Principal
from hopd.fleet.base.names import CONTROL_LOGIN
from hopd.fleet.fleet import Fleet
from hopd.fleet.inbox.asks import Question
from hopd.fleet.runs.launch import RunRequest
from hopd.fleet.runs.run_monitor import LOST
from hopd.store.records import Box, Options

_PRINT_SIZE = 256 * 1024


@dataclass
class Calls:
    """Answers the call that a box has made on one stream."""

    fleet: Fleet
    who: Principal
    box: Box
    machine: Box
    """Where the call comes from: the box itself, or a clean machine of its task."""
    stream: Stream

    async def answer(self, call: requests.Call) -> Message:
        """Carries out the call and returns its reply. Anything for the command to print is sent on the stream first."""
        guest = self.fleet.guest
        who, box = self.who, self.box
        match call:
            case requests.StartAgent():
                return await self._start_agent(call)
            case requests.FollowAgent():
                return await self._follow_agent(call)
            case requests.Ask():
                return await self._ask(call)
            case requests.StartSession() if self.machine.serves:
                raise RefusedError("a session would outlast this machine", "use box-guest agent")
            case requests.StartSession():
                session = await guest.start_session(who, box, _options_of(call), call.prompt, call.key)
                return {"session": session.id}
            case requests.Publish():
                published = await self.fleet.surfaces.publish(
                    who, box, call.name, call.content, call.kind, call.caption
                )
                return {"url": published.url}
            case requests.Environment():
                return dict(await guest.environment(who, box))
            case requests.MaySpawn():
                return {"spawn": box.spawn}
            case requests.Explain():
                contact = await guest.last_contact(who, box, call.host)
                return contact.model_dump(include={"outcome", "reason"}) if contact else {}
            case requests.ReadEvents():
                page = await self.fleet.surfaces.events(
                    who, call.name, box, call.start, call.version, while_waiting=self._tell if call.wait else None
                )
                await self.stream.send({"stdout": rendering.as_json(page)})
            case requests.StopAgent():
                await guest.stop_run(who, box, call.run)
            case requests.Collect():
                await guest.collect_answer(who, box, call.id)
            case requests.SetStatus():
                await guest.report_status(who, box, Status(call.status), call.message)
            case requests.Info():
                facts = await guest.info(who, box)
                text = rendering.as_json(facts) if call.as_json else rendering.fields(facts)
                await self.stream.send({"stdout": text})
        return {}

    async def _tell(self, news: str) -> None:
        await self.stream.send({"stderr": rendering.news_text(news)})

    async def _start_agent(self, call: requests.StartAgent) -> Message:
        request = RunRequest(call.key, call.task, _options_of(call), env=call.env, out=call.out)
        if self.machine.serves:
            request = replace(request, machine=self.machine)
        run = await self.fleet.guest.start_run(self.who, self.box, request)
        control = self.fleet.info.ssh.ssh(CONTROL_LOGIN)
        commands = f"Follow: {control} log {self.box.name} --follow  Stop: {control} stop {self.box.name}"
        return {"run": run.id, "notice": f"hopd: run {run.number} continues if you disconnect. {commands}\n"}

    async def _follow_agent(self, call: requests.FollowAgent) -> Message:
        """Sends the run's output until it ends, and then its outcome.

        Each "resume" tells the box where to start if it has to repeat the call.
        """
        guest = self.fleet.guest
        run, _ = await guest.find_run(self.who, self.box, call.run)
        expected = call.start
        async for page in guest.follow_run(self.who, self.box, run, call.start):
            if call.raw:
                stderr = narration.gap(page, expected)
                stdout = "".join(f"{line}\n" for line in page.lines)
            else:
                stderr = ""
                stdout = narration.narrate(run, page, expected)
            expected = page.next
            while len(stdout) > _PRINT_SIZE:
                await self.stream.send({"stdout": stdout[:_PRINT_SIZE]})
                stdout = stdout[_PRINT_SIZE:]
            if stdout or stderr:
                await self.stream.send({"stdout": stdout, "stderr": stderr, "resume": {"start": expected}})
        run, bill = await guest.find_run(self.who, self.box, call.run)
        destination = "stderr" if call.raw or run.outcome is not Status.DONE else "stdout"
        await self.stream.send({destination: narration.outcome_line(run, bill)})
        return {"exit_code": LOST if run.exit_code is None else run.exit_code}

    async def _ask(self, call: requests.Ask) -> Message:
        """Asks the owner, unless the call is a repeat that already has the question's id, and waits for the answer."""
        guest = self.fleet.guest
        ask_id, deadline = call.id, call.deadline
        if ask_id is None:
            question = Question(call.question, call.kind, call.options, None, call.run, call.has_default, call.default)
            ask_id, deadline = await guest.ask(self.who, self.box, question, call.timeout)
            await self.stream.send({"resume": {"id": ask_id, "deadline": deadline}})
        return {"id": ask_id, "answer": await guest.await_answer(self.who, self.box, ask_id, deadline)}


def _options_of(call: requests.StartAgent | requests.StartSession) -> Options:
    return Options(**call.model_dump(include=set(Options.model_fields)))
