"""The screen of `top`, and what its keys do."""

import time
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial

import anyio
from anyio.abc import TaskGroup
from prompt_toolkit.application import Application, create_app_session
from prompt_toolkit.buffer import Buffer
from prompt_toolkit.filters import Condition
from prompt_toolkit.formatted_text import StyleAndTextTuples
from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent
from prompt_toolkit.layout import BufferControl, ConditionalContainer, FormattedTextControl, HSplit, Layout, Window
from prompt_toolkit.layout.processors import BeforeInput

from box_guest.protocol.text import line
from hopd.api import runs, steering
from hopd.api.batches import DigestEntry
from hopd.api.fields import Request
from hopd.core.concurrency import task_group
from hopd.core.errors import HopdError
from hopd.doors.activity import what_it_is_doing
from hopd.doors.cli.terminal import Terminal
from hopd.doors.operations import read_request
from hopd.doors.operations.call import Call, reply_to
from hopd.doors.top import readings
from hopd.doors.top.board import Board
from hopd.doors.top.pager import Pager
from hopd.doors.top.remote_screen import RemoteScreen

_PERIOD = 24 * 3600
_MOST_THAT_HAVE_ENDED = 100
_TICK = 1
_FAR = 10**9
_KEYS_OF_THE_LIST = "↑↓ choose  Enter open  a answer  s say  l log  d diff  x stop  q quit"
_KEYS_OF_A_TEXT = "↑↓ PgUp PgDn scroll  a answer  s say  l log  d diff  x stop  q back"
_KEYS_OF_A_PROMPT = "Enter send  Esc cancel  PgUp PgDn scroll"

Read = Callable[[], Awaitable[str]]


@dataclass(frozen=True)
class _Prompt:
    """A line that the user is typing. It is bound to the box or the question that was chosen when it was opened."""

    label: str
    send: Callable[[str], Awaitable[str]]
    """Acts on the typed text, and returns the words that tell how that went."""


async def show_top(call: Call, terminal: Terminal, labels: Mapping[str, str]) -> None:
    screen = RemoteScreen(terminal)
    with create_app_session(screen.input, screen.output):
        async with task_group() as actions:
            await _Top(call, screen, labels, actions).run()
            actions.cancel_scope.cancel()


class _Top:
    def __init__(self, call: Call, screen: RemoteScreen, labels: Mapping[str, str], actions: TaskGroup) -> None:
        self._call = replace(call, tell=self._tell, advise=self._tell)
        self._screen = screen
        self._labels = labels
        self._actions = actions
        self._board = Board()
        self._pager: Pager | None = None
        self._read_again: Read | None = None
        self._prompt: _Prompt | None = None
        self._is_sending = False
        self._typed = Buffer(multiline=False, read_only=Condition(lambda: self._prompt is None or self._is_sending))
        self._news = ""
        self._application: Application[None] = Application(
            self._layout(), key_bindings=self._keys(), full_screen=True, terminal_size_polling_interval=0.2
        )
        self._application.ttimeoutlen = 0.1

    async def run(self) -> None:
        await self._read_the_fleet()
        await self._read_what_is_in_view()
        async with self._screen.showing(self._application), task_group() as group:
            group.start_soon(self._follow_the_fleet)
            while True:
                await anyio.sleep(_TICK)
                await self._read_what_is_in_view()

    # What is read.

    async def _read_the_fleet(self) -> None:
        fleet = self._call.fleet
        self._call = replace(self._call, who=await fleet.auth.reauthenticate(self._call.who))
        brief = await fleet.digests.brief(
            self._call.who, _PERIOD, _MOST_THAT_HAVE_ENDED, self._labels, whole=("needs_you", "working", "others")
        )
        self._board.replace(brief)

    async def _follow_the_fleet(self) -> None:
        async for _ in self._call.fleet.reports.changes(self._call.who):
            began = time.monotonic()
            await self._read_the_fleet()
            took = time.monotonic() - began
            await self._read_what_is_in_view()
            await anyio.sleep(10 * took)  # However large and busy the fleet, this takes a tenth of the daemon's time.

    async def _read_what_is_in_view(self) -> None:
        fleet, who = self._call.fleet, self._call.who
        pager = self._pager
        if pager is None:
            rows = self._board.in_view(self._height)
            ids = [row.entry.id for row in rows if row.entry and row.section in ("working", "needs_you")]
            glances = await fleet.reports.glances(who, ids)
            self._board.seconds = {glance.box.id: glance.seconds for glance in glances}
            self._board.doing = {glance.box.id: what_it_is_doing(fleet, who, glance) for glance in glances}
        elif self._read_again and pager.follows:
            await self._fill(pager, self._read_again)
        self._application.invalidate()
        await self._screen.send()

    async def _fill(self, pager: Pager, read: Read) -> None:
        try:
            pager.show(await read())
        except HopdError as error:
            pager.show(line(str(error)))
        self._application.invalidate()

    # What is drawn.

    @property
    def _height(self) -> int:
        """The number of rows between the title and the two lines at the bottom."""
        return max(1, self._screen.size().rows - 3)

    def _layout(self) -> Layout:
        def title() -> str:
            return f" hopd · {self._pager.title if self._pager else self._board.summary()}"

        def body() -> StyleAndTextTuples:
            return (self._pager or self._board).draw(self._height, self._screen.size().columns)

        def keys() -> str:
            if self._prompt:
                return f" {self._news or _KEYS_OF_A_PROMPT}"
            return f" {_KEYS_OF_A_TEXT if self._pager else _KEYS_OF_THE_LIST}"

        is_prompting = Condition(lambda: self._prompt is not None)
        label = BeforeInput(lambda: f"{self._prompt.label} " if self._prompt else "", style="bold")
        self._body = Window(FormattedTextControl(body, focusable=True, show_cursor=False))
        windows = [
            Window(FormattedTextControl(title), height=1, style="reverse"),
            self._body,
            ConditionalContainer(Window(BufferControl(self._typed, input_processors=[label]), height=1), is_prompting),
            ConditionalContainer(Window(FormattedTextControl(lambda: self._news), height=1), ~is_prompting),
            Window(FormattedTextControl(keys), height=1, style="reverse"),
        ]
        return Layout(HSplit(windows), self._body)

    def _tell(self, news: str) -> None:
        self._news = line(news, 500)
        self._application.invalidate()

    # What the keys do.

    def _keys(self) -> KeyBindings:
        bindings = KeyBindings()
        is_prompting = Condition(lambda: self._prompt is not None)

        def bind(keys: str, act: Callable[[], None], when: Condition | None = None) -> None:
            def handle(_: KeyPressEvent) -> None:
                self._news = ""
                act()

            for key in keys.split():
                bindings.add(key, filter=~is_prompting if when is None else when, eager=True)(handle)

        def on_the_chosen(act: Callable[[DigestEntry], None]) -> Callable[[], None]:
            return lambda: act(self._board.chosen) if self._board.chosen else None

        always = Condition(lambda: True)
        bind("up k", partial(self._move, -1))
        bind("down j", partial(self._move, 1))
        bind("pageup", lambda: self._move(-self._height), always)
        bind("pagedown", lambda: self._move(self._height), always)
        bind("space", lambda: self._move(self._height))
        bind("home g", partial(self._move, -_FAR))
        bind("end G", partial(self._move, _FAR))
        bind("enter", on_the_chosen(self._open))
        bind("a", on_the_chosen(self._answer))
        bind("s", on_the_chosen(self._say))
        bind("l", on_the_chosen(self._open_the_log))
        bind("d", on_the_chosen(self._open_the_diff))
        bind("x", on_the_chosen(self._stop))
        bind("q", self._go_back_or_leave)
        bind("escape", self._go_back, always)
        bind("enter", self._send_the_prompt, is_prompting)
        bind("c-z", lambda: None, always)  # The library would type this as a character.
        return bindings

    def _move(self, distance: int) -> None:
        if self._pager:
            self._pager.scroll(distance)
        elif self._prompt is None:
            self._board.move(distance)

    def _go_back(self) -> None:
        self._pager = self._read_again = None
        self._close_the_prompt()

    def _go_back_or_leave(self) -> None:
        if self._pager:
            self._go_back()
        elif not self._application.is_done:
            self._application.exit()

    def _show(self, pager: Pager, read: Read) -> None:
        self._pager = pager
        self._read_again = read if pager.follows else None
        self._actions.start_soon(self._fill, pager, read)

    def _open(self, entry: DigestEntry) -> None:
        if entry.ask:
            self._answer(entry)
        else:
            self._show(Pager(entry.name), partial(readings.receipt, self._call, entry))

    def _open_the_log(self, entry: DigestEntry) -> None:
        self._show(Pager(f"the log of {entry.name}", follows=True), partial(readings.log, self._call, entry))

    def _open_the_diff(self, entry: DigestEntry) -> None:
        self._show(Pager(f"the diff of {entry.name}", is_a_diff=True), partial(readings.diff, self._call, entry))

    async def _perform(self, kind: type[Request], **values: object) -> None:
        await reply_to(replace(self._call, subject=[]), read_request(kind, values, self._call.door))

    def _answer(self, entry: DigestEntry) -> None:
        async def send(text: str) -> str:
            await self._perform(runs.Answer, id=entry.ask, answer=text)
            self._pager = None
            return f"Answered {entry.name}."

        if entry.ask is None:
            self._tell(f"{entry.name} has no open question; s says something to it.")
            return
        self._show(Pager(f"{entry.name} asks"), partial(readings.question, self._call, entry.ask))
        self._ask_for(_Prompt("Your answer:", send))

    def _say(self, entry: DigestEntry) -> None:
        async def send(text: str) -> str:
            await self._perform(steering.Say, box=entry.id, text=text)
            return f"Sent to {entry.name}."

        self._ask_for(_Prompt(f"Say to {entry.name}:", send))

    def _stop(self, entry: DigestEntry) -> None:
        async def send(text: str) -> str:
            if text.strip().lower() not in ("y", "yes"):
                return f"{entry.name} goes on."
            await self._perform(runs.Stop, box=[entry.id])
            return f"Stopped {entry.name}."

        self._ask_for(_Prompt(f"Stop {entry.name}? Its work is kept. y/n:", send))

    def _ask_for(self, prompt: _Prompt) -> None:
        self._prompt = prompt
        self._is_sending = False
        self._typed.reset()
        self._application.layout.focus(self._typed)

    def _close_the_prompt(self) -> None:
        self._prompt = None
        self._application.layout.focus(self._body)

    def _send_the_prompt(self) -> None:
        async def send(prompt: _Prompt, text: str) -> None:
            """If the text is refused, it stays in the prompt."""
            try:
                self._tell(await prompt.send(text))
                if self._prompt is prompt:
                    self._close_the_prompt()
            except HopdError as error:
                self._tell(str(error))
            finally:
                self._is_sending = False

        if self._prompt and not self._is_sending:
            self._is_sending = True
            self._tell("Sending…")
            self._actions.start_soon(send, self._prompt, self._typed.text)
