"""Builds the parts that make and store users' images."""

from dataclasses import dataclass

from hopd.catalog.builds import Catalog
from hopd.drivers import Capabilities
from hopd.fleet.accounts.build import AccountParts
from hopd.fleet.base.build import BaseParts
from hopd.fleet.boxes.build import BoxParts
from hopd.fleet.images.image_files import ImageFiles
from hopd.fleet.images.service import Images
from hopd.fleet.machines.build import MachineParts


@dataclass(frozen=True, kw_only=True)
class ImageParts:
    files: ImageFiles
    service: Images


def build_images(
    *,
    base: BaseParts,
    accounts: AccountParts,
    machines: MachineParts,
    boxes: BoxParts,
    catalog: Catalog,
    capabilities: Capabilities,
) -> ImageParts:
    files = ImageFiles(
        _store=base.store,
        _layout=base.layout,
        _index=boxes.image_index,
        _pool=boxes.pool,
        _quotas=accounts.quotas,
        _driver=capabilities,
        _events=base.events,
    )
    service = Images(
        _store=base.store,
        _catalog=catalog,
        _index=boxes.image_index,
        _files=files,
        _driver=capabilities,
        _machines=machines.manager,
        _lifecycle=boxes.lifecycle,
        _creator=boxes.creator,
        _secrets=accounts.secrets,
        _clock=base.clock,
    )
    return ImageParts(files=files, service=service)
