"""hopd catalog"""

import sys
import time
from typing import Annotated

from cyclopts import Parameter

from box_guest.durations import format_duration
from hopd.catalog import builder
from hopd.catalog.builds import Catalog
from hopd.catalog.recipes import Recipe
from hopd.doors import rendering
from hopd.doors.usage import make_app
from hopd.host.parameters import Configured, Json

app = make_app("catalog", "List and build the images that boxes are made from.")


@app.command(name="list")
def list_(*, json: Json = False, settings: Configured) -> None:
    """List the images, and whether each is built."""
    images = Catalog(settings.image_dir).describe()
    sys.stdout.write(rendering.as_json(images) if json else rendering.images_table(images, None))


@app.command
def build(
    *image: Annotated[str, Parameter(help="With none, all of them.")],
    force: Annotated[bool, Parameter(help="Build even so, for Debian's updates.", show_default=False)] = False,
    settings: Configured,
) -> None:
    """Build the images whose recipes have changed. Existing boxes keep the builds they have."""
    catalog = Catalog(settings.image_dir)
    for recipe in [catalog.recipe(name) for name in image or catalog.recipes]:
        _build(catalog, recipe, builder.Mirrors(settings.debian_mirror, settings.conda_mirror), force)


def _build(catalog: Catalog, recipe: Recipe, mirrors: builder.Mirrors, force: bool) -> None:
    started = time.monotonic()

    def say(news: str) -> None:
        print(f"{recipe.name}: {news} [{format_duration(time.monotonic() - started)}]", file=sys.stderr, flush=True)

    if builder.build(catalog, recipe, mirrors, say, force):
        say("built")
    else:
        print(f"{recipe.name}: up to date", file=sys.stderr)
