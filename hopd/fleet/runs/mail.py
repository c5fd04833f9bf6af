"""Gets an owner's messages and attachments to an agent: with its prompt, or while it works.

A message is stored first. The box writes each id to the agent at most once, and the message counts as delivered only
when the agent says that it has taken it.
"""

import base64
import json
import uuid
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace

from pydantic import BaseModel

from box_guest.agents import load_adapter
from box_guest.agents.adapter import Image
from box_guest.protocol.requests import LinkToBox, TellJob
from hopd.api.fields import MIB
from hopd.core.errors import NotFoundError, RefusedError
from hopd.fleet.accounts.typed_text import TypedText
from hopd.fleet.base.clock import Clock
from hopd.fleet.base.events import Events, Topic
from hopd.fleet.runs.launch import SHELL, RunRequest
from hopd.fleet.runs.workdir import WorkdirError, Workdirs
from hopd.fleet.saves.attachments import Attachment
from hopd.fleet.saves.home_tars import tar_of_one
from hopd.fleet.saves.save_format import HOME
from hopd.fleet.saves.task_files import TaskFiles
from hopd.store.message_records import Message
from hopd.store.queries import Store
from hopd.store.records import AskState, Box, Run

MAX_ATTACHMENTS = 20
"""The limit for one box. The API takes only small images in a request that has more than 20."""
MAX_UNDELIVERED = 100
MAX_UNDELIVERED_TEXT = 100_000
_ROOM_ON_THE_LINK = 7 * MIB


class _Missing(BaseModel):
    paths: list[str]


def takes_mail(run: Run) -> bool:
    return run.agent != SHELL and run.role in ("delegated", "own", "turn")


def _path_from_the_home(message: Message) -> str:
    return f".cache/box-guest/attachments/{message.id[:8]}/{message.attachment}"


def _path(message: Message) -> str:
    return f"{HOME}/{_path_from_the_home(message)}"


def _with_its_attachment(text: str, message: Message) -> str:
    where = f"Attached: {_path(message)}" if message.attachment else ""
    return "\n\n".join(filter(None, [text, where]))


@dataclass
class Mail:
    _store: Store
    _files: TaskFiles
    _workdirs: Workdirs
    _typed: TypedText
    _events: Events
    _clock: Clock

    async def post(self, box: Box, text: str, attachment: Attachment | None, **fields: object) -> Message:
        """Stores a message. Call it in a transaction."""
        earlier = await self._store.messages.of(box.id)
        undelivered = [message for message in earlier if message.state != "delivered"]
        length = len(text) + sum(len(message.text) for message in undelivered)
        if len(undelivered) >= MAX_UNDELIVERED or length > MAX_UNDELIVERED_TEXT:
            problem = f"{MAX_UNDELIVERED} messages may wait, with {MAX_UNDELIVERED_TEXT:,} characters in all"
            raise RefusedError(problem, "let the agent catch up, or send a long text with --attach")
        masked, sealed = self._typed.store(box, text)
        message_id = str(uuid.uuid4())
        own = {"id": message_id, "box_id": box.id, "text": masked, "sealed_text": sealed}
        if attachment:
            if sum(message.attachment is not None for message in earlier) >= MAX_ATTACHMENTS:
                raise RefusedError(
                    f"{box.name} already has {MAX_ATTACHMENTS} attachments", "copy more to /wrk with scp"
                )
            fields |= {
                "attachment": attachment.name,
                "size": len(attachment.content),
                "media_type": attachment.media_type,
            }
            await self._files.write(box, f"attachment-{message_id}", attachment.content)
        message = Message.model_validate(own | fields)
        await self._store.messages.add(message)
        return message

    async def withdraw(self, box: Box, message: Message) -> None:
        await self._store.messages.delete(message)
        self._files.delete(box, f"attachment-{message.id}")

    async def copy_attachments(self, source: Box, target: Box) -> None:
        """Gives a new task the files that its conversation names, at the same paths. Call it in a transaction."""
        for message in await self._store.messages.of(source.id):
            if message.attachment:
                new_id = message.id[:8] + str(uuid.uuid4())[8:]
                content = await self._files.read(source, f"attachment-{message.id}")
                await self._files.write(target, f"attachment-{new_id}", content)
                changes = {"id": new_id, "box_id": target.id, "text": "", "sealed_text": None, "run_id": None}
                await self._store.messages.add(message.model_copy(update=changes | {"state": "delivered"}))

    async def take_at_the_start(self, box: Box, run: Run, request: RunRequest) -> tuple[Run, RunRequest]:
        """Adds the box's undelivered messages to a new run's prompt. Call it in the transaction that stores the run."""
        if not takes_mail(run):
            return run, request
        held = {message.id for message in await self._store.messages.undelivered(box.id) if message.state == "held"}
        messages = await self._store.messages.take_at_the_start(run)
        if not messages:
            return run, request
        # What was said before a stop is older than the follow-up, which may take it back.
        older = [message for message in messages if message.id in held and message.text and request.conversation]
        newer = [message for message in messages if message not in older]

        def in_order(task: str, text_of: Callable[[Message], str]) -> str:
            return "\n\n".join(filter(None, [*map(text_of, older), task, *map(text_of, newer)]))

        exact = in_order(request.task, lambda message: self._exact(box, message))
        shown = in_order(run.task, lambda message: _with_its_attachment(message.text, message))
        request = replace(request, task=exact, images=await self._images(box, messages, exact))
        return run.model_copy(update={"task": shown}), request

    def _exact(self, box: Box, message: Message) -> str:
        return _with_its_attachment(self._typed.exact(box, message.text, message.sealed_text or None), message)

    async def _images(self, box: Box, messages: list[Message], text: str) -> list[Image]:
        """Returns as many of the images as fit in one request to the box. The agent can open the others itself."""
        room = _ROOM_ON_THE_LINK - len(json.dumps(json.dumps(text)))
        images = []
        for message in messages:
            if message.media_type and message.size * 4 // 3 < room:
                with suppress(NotFoundError):
                    encoded = base64.b64encode(await self._files.read(box, f"attachment-{message.id}")).decode()
                    images.append(Image(_path(message), message.media_type, encoded))
                    room -= len(encoded)
        return images

    async def install_attachments(self, box: Box) -> None:
        """Puts into the box each of its attachments that it lacks, as it does after it has been rebuilt."""
        attached = [
            message
            for message in await self._store.messages.of(box.id)
            if self._files.has(box, f"attachment-{message.id}")
        ]
        if not attached:
            return
        failure = "an attachment could not be put into the box"
        sizes = {_path(message): message.size for message in attached}
        missing = await self._workdirs.ask(box, "missing", _Missing, failure, sizes=sizes)
        for message in attached:
            if _path(message) in missing.paths:
                content = await self._files.read(box, f"attachment-{message.id}")
                await self._workdirs.do(box, "unpack", failure, stdin=tar_of_one(_path_from_the_home(message), content))

    async def pass_on(self, box: Box, latest_run: Callable[[], Run], link: LinkToBox | None) -> None:
        """Gives a working run each message that comes. Returns if the run has to be interrupted for one.

        `link` is None for a run that cannot be told anything.
        """
        run = latest_run()
        steering = load_adapter(run.agent).steering
        told: set[str] = set()
        while True:
            changed = self._events.watch(Topic.rows("messages", box.id), Topic.rows("runs", box.id))
            has_any = await self._store.messages.undelivered(box.id)
            for message in await self._store.messages.claim(run) if has_any else []:
                if message.id in told:
                    continue
                if link and steering and await self._tell(box, run, link, message):
                    told.add(message.id)
                elif latest_run().conversation and (message.interrupts or not link):
                    return
            await changed.wait()

    async def _tell(self, box: Box, run: Run, link: LinkToBox, message: Message) -> bool:
        steering = load_adapter(run.agent).steering
        assert steering
        if message.attachment:
            with suppress(WorkdirError):  # The words matter even if the disk is full, and the agent will say so.
                await self.install_attachments(box)
        text = self._exact(box, message)
        line = steering.message(
            message.id, text, await self._images(box, [message], text), interrupts=message.interrupts
        )
        receipt = steering.receipt(message.id)
        asks = await self._store.asks.of(box.id) if message.interrupts else []
        reply = await link.call(TellJob(op="job.tell", id=run.id, message_id=message.id, text=line, receipt=receipt))
        if reply.get("is_told"):
            await self._store.messages.mark_told(message)
            for ask in asks:
                if ask.run_id == run.id and ask.host is None and ask.state is AskState.OPEN:
                    await self._store.asks.withdraw(ask.id, self._clock())  # The command that asked it has ended.
        return bool(reply.get("is_told"))

    async def note_taken(self, run: Run, message_id: str) -> bytes:
        """Records that the agent has the message, and returns the line that shows it in the transcript."""
        message = await self._store.messages.mark_taken(run, message_id[:100].encode(errors="replace").decode())
        if message is None:
            return b""
        turn = {"role": "user", "content": _with_its_attachment(message.text, message)}
        return json.dumps({"type": "user", "message": turn}).encode() + b"\n"
