"""Builds the image of a project with `devcontainer = true`, from its repository."""

from dataclasses import dataclass, field
from functools import partial

from hopd.core.concurrency import Background
from hopd.core.errors import HopdError, NotFoundError, RefusedError
from hopd.fleet.accounts.principal import Principal
from hopd.fleet.accounts.secrets import SecretStore
from hopd.fleet.base.clock import Clock
from hopd.fleet.base.events import Events, Topic
from hopd.fleet.base.locks import Locks
from hopd.fleet.base.progress import Progress, ignore_progress
from hopd.fleet.boxes.image_index import Chosen, ImageIndex
from hopd.fleet.images.service import Images, NewImage, no_input
from hopd.fleet.projects.definitions import ProjectDefinitions
from hopd.store.project_records import Project
from hopd.store.queries import Store

IMAGE_PREFIX = "project-"


@dataclass
class Build:
    """A build that queued tasks are waiting for, or the last one if it failed."""

    waiting: set[str] = field(default_factory=set)
    failure: str = ""
    ended_at: float | None = None
    has_been_reported: bool = False


@dataclass
class DevImages:
    _store: Store
    _definitions: ProjectDefinitions
    _images: Images
    _index: ImageIndex
    _secrets: SecretStore
    _locks: Locks
    _events: Events
    _background: Background
    _clock: Clock

    def __post_init__(self) -> None:
        self._builds: dict[tuple[int, str], Build] = {}

    def current(self, project: Project) -> Chosen | None:
        """Returns the project's image, or None if it has to be built first."""
        if project.image_inputs is None:
            return None
        try:
            return self._index.choose(project.user_id, IMAGE_PREFIX + project.name)
        except (NotFoundError, RefusedError):  # Its owner has removed it, or a backup did not have it.
            return None

    def build_for(self, project: Project, queued_at: float) -> Build:
        """Returns the build that decides for a task which was queued at that time, and starts one if need be."""
        key = (project.user_id, project.name)
        latest = self._builds.get(key)
        if latest and latest.ended_at is None:
            return latest
        if latest and latest.ended_at and latest.failure and max(queued_at, project.updated_at) <= latest.ended_at:
            return latest
        self._builds[key] = Build()
        self._background.start(partial(self._build_unattended, project, self._builds[key]))
        return self._builds[key]

    def waiting_ids(self) -> set[str]:
        return {box_id for build in self._builds.values() if build.ended_at is None for box_id in build.waiting}

    async def _build_unattended(self, project: Project, build: Build) -> None:
        build.failure = f"the image of the project {project.name} could not be built"
        try:
            await self.build(project, ignore_progress, unless_current=True)
            build.failure = ""
        except HopdError as error:
            cause = self._secrets.mask(project.user_id, error.message)[:500]
            build.failure += f": {cause}; project refresh {project.name} shows the build's output"
            await self._store.projects.update(project, notice=build.failure)
        finally:
            build.ended_at = self._clock()
            self._events.publish(Topic.rows("errands"))

    async def build(self, project: Project, progress: Progress, *, unless_current: bool = False) -> None:
        """Builds the image in its owner's name, whoever's task needs it. Only the owner can have asked for that."""
        async with self._locks.lock(("project image", project.user_id, project.name)):
            latest = await self._store.projects.get(project.user_id, project.name)
            owner = await self._store.users.get(project.user_id)
            if latest is None or owner is None:
                raise NotFoundError(f"the project {project.name} was removed")
            if unless_current and self.current(latest):
                return
            options = self._definitions.options_of(latest)
            image = NewImage(IMAGE_PREFIX + project.name, None)
            who = Principal.of_user(owner, None)
            await self._images.build(who, image, None, options.repo, options.ref, no_input, progress)
            await self._store.projects.update(latest, image_inputs="")
