"""The `hopd catalog` commands."""

import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from queue import Empty, SimpleQueue
from threading import Thread
from typing import Annotated

from cyclopts import Parameter

from box_guest.protocol.durations import format_duration
from hopd.catalog import builder, packs
from hopd.catalog.builds import Catalog
from hopd.catalog.recipes import PACKS, Recipe, load_recipes, tools_recipe
from hopd.catalog.requirements import check_can_build
from hopd.core.errors import HopdError
from hopd.doors import rendering
from hopd.doors.usage import make_app
from hopd.host.parameters import Configured, Json
from hopd.settings import Settings
from hopd.store.layout import Layout
from hopd.system.confinement_check import check_confinement

_PROGRESS_INTERVAL = 10

app = make_app("catalog", "List and build the images that boxes are made from.")


def catalog_of(settings: Settings) -> Catalog:
    return Catalog(settings.image_dir, load_recipes(settings.recipes), Layout(settings.state_dir).user_images)


@app.command(name="list")
def list_(*, json: Json = False, settings: Configured) -> None:
    """List the images, and whether each is built."""
    images = catalog_of(settings).describe()
    sys.stdout.write(rendering.as_json(images) if json else rendering.images_table(images, None))


@app.command
def build(
    *image: Annotated[str, Parameter(help="With none, all of them, and then `agents`: the agents for other images.")],
    force: Annotated[bool, Parameter(help="Build even so, for Debian's updates.", show_default=False)] = False,
    settings: Configured,
) -> None:
    """Build the images whose recipes have changed. Existing boxes keep the builds they have."""
    catalog = catalog_of(settings)
    recipes = [catalog.recipe(name) for name in image or catalog.recipes if name != PACKS]
    to_build = [recipe for recipe in recipes if force or catalog.state(recipe) != "built"]
    wants_packs = not image or PACKS in image
    if wants_packs and catalog.agents_without_a_pack() and not to_build and catalog.state(tools_recipe()) != "built":
        to_build = [tools_recipe()]
    if to_build:
        check_can_build(to_build, catalog.folder)
        try:
            check_confinement()
        except HopdError as error:  # The images may be for another host, so this does not stop the build.
            sys.stderr.write(rendering.news_text(f"before this host can serve, mend this: {error}"))
    mirrors = builder.Mirrors(settings.debian_mirror, settings.conda_mirror)

    def build_one(recipe: Recipe, wait_for_tools: Callable[[], object] = _nothing_to_wait_for) -> None:
        with _progress(recipe.name) as say:
            if builder.build(catalog, recipe, mirrors, say, force, wait_for_tools):
                say("built")
            else:
                print(f"{recipe.name}: up to date", file=sys.stderr)

    # A build keeps about one core busy, so the tools are built beside the first image.
    with ThreadPoolExecutor(1) as beside:
        wait_for_tools: Callable[[], object] = _nothing_to_wait_for
        if to_build:
            wait_for_tools = beside.submit(build_one, tools_recipe()).result
        for recipe in recipes:
            build_one(recipe, wait_for_tools)
        wait_for_tools()
    if wants_packs:
        _build_packs(catalog, settings)


def _nothing_to_wait_for() -> None:
    pass


def _build_packs(catalog: Catalog, settings: Settings) -> None:
    agents = catalog.agents_without_a_pack()
    if not agents:
        print(f"{PACKS}: up to date", file=sys.stderr)
        return
    with _progress(PACKS) as say:
        packs.build(catalog, agents, settings.conda_mirror or "conda-forge", say)
        say("built")


@contextmanager
def _progress(name: str) -> Iterator[Callable[[str], None]]:
    """Yields a function that prints a step. A slow step is repeated, so that the build is never silent for long."""
    started = time.monotonic()
    steps: SimpleQueue[str | None] = SimpleQueue()

    def report() -> None:
        step: str | None = "starting"
        while True:
            try:
                step = steps.get(timeout=_PROGRESS_INTERVAL)
                news = step
            except Empty:
                news = f"still {step}"
            if news is None:
                return
            print(f"{name}: {news} [{format_duration(time.monotonic() - started)}]", file=sys.stderr, flush=True)

    reporter = Thread(target=report)
    reporter.start()
    try:
        yield steps.put
    finally:
        steps.put(None)
        reporter.join()
