"""Turns a box's record into the description that a driver works from."""

from hopd.catalog.builds import Catalog
from hopd.drivers import BoxSpec
from hopd.fleet.base.names import SIZES
from hopd.store.layout import Layout
from hopd.store.records import Box


def box_spec(catalog: Catalog, layout: Layout, box: Box) -> BoxSpec:
    size = SIZES[box.size]
    image = catalog.image(box.image, box.build)
    return BoxSpec(folder=layout.box(box.id), image=image, cpus=size.cpus, memory_mb=size.memory_mb)
