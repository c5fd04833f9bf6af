"""Stands for Claude Code. It reads its task as a script for the fake shell, and prints Claude Code's events.

`say TEXT` and `recite FILE` set its reply, `limit` meets the subscription's limit, `deny` has a call denied,
and `hang` only prints heartbeats.
`pause KIND` gives a result while a task of that kind is in the background, and `resume` begins the turn that follows
its end. Any other line is just talk. It takes its messages once its script has succeeded.
As a reviewer it asks for changes if there is a file `bug`, and then runs the file `reviewer` as its script.
"""

import json
import re
from uuid import uuid4

from tests.support.fakes.shell import Shell
from tests.support.model_api import RESETS_AT


class _Agent(Shell):
    reply, is_limited, denials = "done", False, ()

    async def unknown(self, *_):
        pass

    async def do_say(self, *words):
        self.reply = " ".join(words)

    async def do_recite(self, path):
        self.reply = self.guest.read(path)

    async def do_hang(self):
        while True:
            await self.do_sleep(30)
            self.emit(type="tool_progress")

    async def do_deny(self, command):
        self.denials = [*self.denials, {"tool_name": "Bash", "tool_input": {"command": command}}]

    async def do_pause(self, kind):
        self.emit(type="system", subtype="background_tasks_changed", tasks=[{"task_type": kind}])
        self.emit(type="result", is_error=False, result="waiting")

    async def do_resume(self):
        self.emit(type="system", subtype="background_tasks_changed", tasks=[])
        self.emit(type="system", subtype="init")

    async def do_limit(self, resets_at=RESETS_AT):
        self.is_limited = float(resets_at)
        await self.do_exit(1)


async def run_agent(job_shell, task, argv):
    def emit(**event):
        job_shell.out(json.dumps(event) + "\n")

    def tool_result(text):
        emit(type="user", message={"content": [{"type": "tool_result", "content": text}]})

    guest, resumed = job_shell.guest, [word.partition("=")[2] for word in argv if word.startswith("--resume=")]
    if resumed and guest.read(".conversation") != resumed[0]:
        emit(type="result", is_error=True, errors=["No conversation found"])
        return 1
    guest.write(".conversation", conversation := resumed[0] if resumed else uuid4().hex)
    emit(type="system", subtype="init", session_id=conversation)
    agent = _Agent(guest, job_shell.env, tool_result, tool_result)
    agent.children, agent.emit = job_shell.children, emit
    if "Review someone else's work" in task:
        guest.host.reviews.append(task)
        findings = [{"file": "bug", "line": 1, "text": "; rm bug; @writer"}] * (guest.read("bug") is not None)
        verdict = {"verdict": "request-changes" if findings else "approve", "summary": "Read it", "findings": findings}
        agent.reply, task = json.dumps(verdict), guest.read("reviewer") or ""
    status = await agent.run(re.sub("`.*?`", "", task))  # A command that is only quoted is talk too.
    while status == 0 and job_shell.inbox:
        message_id, text = job_shell.inbox.pop(0)
        emit(type="command_lifecycle", state="started", command_uuid=message_id)
        guest.host.tasks_run.append(text)
        status = await agent.run(text)
    if agent.is_limited:
        emit(type="rate_limit_event", rate_limit_info={"status": "rejected", "resetsAt": agent.is_limited})
        emit(type="result", is_error=True, api_error_status=429, result="usage limit")
    else:
        result = agent.reply if status == 0 else f"it failed with {status}"
        emit(type="result", is_error=status != 0, result=result, permission_denials=agent.denials)
    return status
