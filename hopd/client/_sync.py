"""The SDK's blocking classes, each of which wraps the async class of the same name, as `Box` wraps `AsyncBox`.

Each method is made from the async one, and keeps its signature and docstring. It runs the async method in the event
loop that `_portal.py` keeps on a background thread, and waits for the result.
"""

import functools
import os
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Coroutine, Generator, Iterator
from contextlib import AbstractAsyncContextManager, AbstractContextManager, contextmanager
from typing import Any, Concatenate, Generic, ParamSpec, Self, TypeVar

from hopd.client._account import (
    AsyncAsks,
    AsyncEndpoints,
    AsyncForges,
    AsyncHome,
    AsyncSchedules,
    AsyncSecrets,
    AsyncSnapshots,
)
from hopd.client._box import AsyncBox
from hopd.client._boxes import AsyncBoxes
from hopd.client._caps import AsyncCaps
from hopd.client._client import CONNECT_TIMEOUT, AsyncHopd
from hopd.client._files import AsyncFiles
from hopd.client._images import AsyncImages
from hopd.client._models import BoxInfo, Chunk, Ensured
from hopd.client._portal import run_blocking, shared_loop
from hopd.client._process import AsyncProcess
from hopd.client._projects import AsyncProjects
from hopd.client._sessions import AsyncSession, AsyncSessions
from hopd.client._trash import AsyncTrash

A = TypeVar("A")
P = ParamSpec("P")
R = TypeVar("R")
T = TypeVar("T")


class _Sync(Generic[A]):
    """The base of the blocking classes. `A` is the async class that one wraps."""

    def __init__(self, inner: A) -> None:
        self._inner = inner

    def __repr__(self) -> str:
        return repr(self._inner)


def _adapted(method: Callable[Concatenate[A, P], R], adapt: Callable[[R], T]) -> Callable[Concatenate[_Sync[A], P], T]:
    """Returns a method that calls `method` on the wrapped object, and passes what that returns through `adapt`."""

    @functools.wraps(method, assigned=("__name__", "__doc__"))
    def call(self: _Sync[A], /, *args: P.args, **kwargs: P.kwargs) -> T:
        return adapt(method(self._inner, *args, **kwargs))

    return call


def _blocking(method: Callable[Concatenate[A, P], Coroutine[Any, Any, R]]) -> Callable[Concatenate[_Sync[A], P], R]:
    """Returns a method that waits for the async `method`, and returns its result."""
    return _adapted(method, run_blocking)


def _wrapping(
    wrap: Callable[[R], T], method: Callable[Concatenate[A, P], Coroutine[Any, Any, R]]
) -> Callable[Concatenate[_Sync[A], P], T]:
    """Like `_blocking`, for a result that holds async objects. `wrap` turns those into their blocking classes."""
    return _adapted(method, lambda work: wrap(run_blocking(work)))


def _iterating(
    method: Callable[Concatenate[A, P], AsyncGenerator[R, None]],
) -> Callable[Concatenate[_Sync[A], P], Generator[R, None, None]]:
    """Returns a method that gives the items of the async generator `method` as an ordinary generator."""
    return _adapted(method, _iterate)


def _iterate(source: AsyncIterator[R]) -> Generator[R, None, None]:
    """Yields the items of `source`, and waits for each in turn."""

    async def step() -> list[R]:
        """Returns the next item in a list, or an empty list at the end."""
        async for item in source:
            return [item]
        return []

    loop = shared_loop()
    try:
        while next_item := run_blocking(step(), loop):
            yield next_item[0]
    finally:
        # Close the source without waiting. The garbage collector may get here in the loop's own thread, or as the
        # process ends, and the loop could then not do the work that is waited for.
        if isinstance(source, AsyncGenerator):
            loop.call_soon_threadsafe(lambda: loop.create_task(source.aclose()))


class Process(_Sync[AsyncProcess]):
    """A running command. Iterating gives its output as it comes."""

    @property
    def exit_code(self) -> int | None:
        """The exit code, or None until the output has been read to its end."""
        return self._inner.exit_code

    @property
    def timed_out(self) -> bool:
        return self._inner.timed_out

    def __iter__(self) -> Iterator[Chunk]:
        return _iterate(self._inner)

    signal = _blocking(AsyncProcess.signal)
    wait = _blocking(AsyncProcess.wait)


def _blocking_context(manager: AbstractAsyncContextManager[AsyncProcess]) -> AbstractContextManager[Process]:
    """Turns the `async with` of `AsyncBox.stream` into a plain `with`, which gives a blocking `Process`."""

    @contextmanager
    def entered() -> Iterator[Process]:
        process = run_blocking(manager.__aenter__())
        try:
            yield Process(process)
        finally:
            run_blocking(manager.__aexit__(None, None, None))

    return entered()


class Files(_Sync[AsyncFiles]):
    """Paths are absolute, or from the home folder. What the box's file system refuses is raised as that OSError."""

    read = _blocking(AsyncFiles.read)
    stream = _iterating(AsyncFiles.stream)
    write = _blocking(AsyncFiles.write)
    upload = _blocking(AsyncFiles.upload)


class Session(_Sync[AsyncSession]):
    @property
    def id(self) -> str:
        return self._inner.id

    send = _blocking(AsyncSession.send)
    log = _iterating(AsyncSession.log)
    stop = _blocking(AsyncSession.stop)


def _wrap_box(box: AsyncBox) -> "Box":
    return Box(box)


def _wrap_boxes(boxes: list[AsyncBox]) -> "list[Box]":
    return [Box(box) for box in boxes]


def _wrap_ensured(ensured: Ensured[AsyncBox]) -> "Ensured[Box]":
    return Ensured(Box(ensured.box), ensured.outcome)


class Box(_Sync[AsyncBox]):
    """A box. If it came from `create`, `fork` or `delegate`, a `with` block deletes it at its end."""

    def __enter__(self) -> Self:
        self._inner._check_owned()  # This refuses a box that came from elsewhere, which the block must not delete.
        return self

    def __exit__(self, *_: object) -> None:
        run_blocking(self._inner.__aexit__())

    @property
    def id(self) -> str:
        return self._inner.id

    @property
    def name(self) -> str:
        return self._inner.name

    @property
    def info(self) -> BoxInfo:
        """The box as the daemon last described it. `show` asks again."""
        return self._inner.info

    @property
    def files(self) -> Files:
        return Files(self._inner.files)

    exec = _blocking(AsyncBox.exec)
    stream = _adapted(AsyncBox.stream, _blocking_context)
    show = _blocking(AsyncBox.show)
    wait_until_ready = _blocking(AsyncBox.wait_until_ready)
    suspend = _blocking(AsyncBox.suspend)
    resume = _blocking(AsyncBox.resume)
    extend = _blocking(AsyncBox.extend)
    fork = _wrapping(_wrap_boxes, AsyncBox.fork)
    snapshot = _blocking(AsyncBox.snapshot)
    delete = _blocking(AsyncBox.delete)
    expose = _blocking(AsyncBox.expose)
    unexpose = _blocking(AsyncBox.unexpose)
    wait = _blocking(AsyncBox.wait)
    log = _iterating(AsyncBox.log)
    trace = _iterating(AsyncBox.trace)
    diff = _blocking(AsyncBox.diff)
    diff_stat = _blocking(AsyncBox.diff_stat)
    output = _blocking(AsyncBox.output)
    retry = _blocking(AsyncBox.retry)
    stop_run = _blocking(AsyncBox.stop_run)
    continue_run = _blocking(AsyncBox.continue_run)
    rewind = _wrapping(_wrap_box, AsyncBox.rewind)
    say = _blocking(AsyncBox.say)
    steps = _blocking(AsyncBox.steps)
    conversation = _blocking(AsyncBox.conversation)
    push = _blocking(AsyncBox.push)
    review = _blocking(AsyncBox.review)
    start_session = _wrapping(Session, AsyncBox.start_session)


class Boxes(_Sync[AsyncBoxes]):
    create = _wrapping(Box, AsyncBoxes.create)
    get = _wrapping(Box, AsyncBoxes.get)
    list = _wrapping(_wrap_boxes, AsyncBoxes.list)
    wait = _blocking(AsyncBoxes.wait)
    retry = _wrapping(_wrap_boxes, AsyncBoxes.retry)
    stop_runs = _blocking(AsyncBoxes.stop_runs)
    delete = _blocking(AsyncBoxes.delete)
    ensure = _wrapping(_wrap_ensured, AsyncBoxes.ensure)


class Trash(_Sync[AsyncTrash]):
    list = _blocking(AsyncTrash.list)
    restore = _wrapping(Box, AsyncTrash.restore)
    empty = _blocking(AsyncTrash.empty)


class Snapshots(_Sync[AsyncSnapshots]):
    list = _blocking(AsyncSnapshots.list)
    delete = _blocking(AsyncSnapshots.delete)


class Secrets(_Sync[AsyncSecrets]):
    set = _blocking(AsyncSecrets.set)
    list = _blocking(AsyncSecrets.list)
    delete = _blocking(AsyncSecrets.delete)


class Forges(_Sync[AsyncForges]):
    set = _blocking(AsyncForges.set)
    list = _blocking(AsyncForges.list)
    delete = _blocking(AsyncForges.delete)


class Endpoints(_Sync[AsyncEndpoints]):
    set = _blocking(AsyncEndpoints.set)
    list = _blocking(AsyncEndpoints.list)
    test = _blocking(AsyncEndpoints.test)
    delete = _blocking(AsyncEndpoints.delete)


class Home(_Sync[AsyncHome]):
    set = _blocking(AsyncHome.set)
    list = _blocking(AsyncHome.list)
    delete = _blocking(AsyncHome.delete)


class Images(_Sync[AsyncImages]):
    pull = _blocking(AsyncImages.pull)
    build = _blocking(AsyncImages.build)
    save = _blocking(AsyncImages.save)
    list = _blocking(AsyncImages.list)
    delete = _blocking(AsyncImages.delete)


class Projects(_Sync[AsyncProjects]):
    set = _blocking(AsyncProjects.set)
    get = _blocking(AsyncProjects.get)
    list = _blocking(AsyncProjects.list)
    refresh = _blocking(AsyncProjects.refresh)
    delete = _blocking(AsyncProjects.delete)


class Schedules(_Sync[AsyncSchedules]):
    set = _blocking(AsyncSchedules.set)
    run = _blocking(AsyncSchedules.run)
    list = _blocking(AsyncSchedules.list)
    pause = _blocking(AsyncSchedules.pause)
    resume = _blocking(AsyncSchedules.resume)
    delete = _blocking(AsyncSchedules.delete)


class Caps(_Sync[AsyncCaps]):
    set = _blocking(AsyncCaps.set)
    list = _blocking(AsyncCaps.list)
    delete = _blocking(AsyncCaps.delete)


class Asks(_Sync[AsyncAsks]):
    list = _blocking(AsyncAsks.list)
    follow = _iterating(AsyncAsks.follow)
    answer = _blocking(AsyncAsks.answer)


class Sessions(_Sync[AsyncSessions]):
    get = _wrapping(Session, AsyncSessions.get)
    list = _blocking(AsyncSessions.list)


class Hopd(_Sync[AsyncHopd]):
    """`AsyncHopd` for code that does not await. Threads may share one."""

    def __init__(
        self,
        host: str | None = None,
        *,
        key_file: str | os.PathLike[str] | None = None,
        known_hosts: str | os.PathLike[str] | None = None,
        connect_timeout: float = CONNECT_TIMEOUT,
    ) -> None:
        super().__init__(AsyncHopd(host, key_file=key_file, known_hosts=known_hosts, connect_timeout=connect_timeout))
        self.boxes = Boxes(self._inner.boxes)
        self.trash = Trash(self._inner.trash)
        self.snapshots = Snapshots(self._inner.snapshots)
        self.secrets = Secrets(self._inner.secrets)
        self.endpoints = Endpoints(self._inner.endpoints)
        self.forges = Forges(self._inner.forges)
        self.home = Home(self._inner.home)
        self.projects = Projects(self._inner.projects)
        self.images = Images(self._inner.images)
        self.schedules = Schedules(self._inner.schedules)
        self.caps = Caps(self._inner.caps)
        self.asks = Asks(self._inner.asks)
        self.sessions = Sessions(self._inner.sessions)

    def __enter__(self) -> Self:
        run_blocking(self._inner.__aenter__())
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    close = _blocking(AsyncHopd.close)
    version = _blocking(AsyncHopd.version)
    apply = _blocking(AsyncHopd.apply)
    digest = _blocking(AsyncHopd.digest)
    usage = _blocking(AsyncHopd.usage)
    merge = _wrapping(Box, AsyncHopd.merge)
    delegate = _wrapping(_wrap_boxes, AsyncHopd.delegate)
