"""Builds the parts that keep projects and their prepared machines."""

from dataclasses import dataclass

from hopd.fleet.accounts.build import AccountParts
from hopd.fleet.base.build import BaseParts
from hopd.fleet.boxes.build import BoxParts
from hopd.fleet.images.build import ImageParts
from hopd.fleet.machines.build import MachineParts
from hopd.fleet.projects.definitions import ProjectDefinitions
from hopd.fleet.projects.dev_images import DevImages
from hopd.fleet.projects.prepared_machines import PreparedMachines
from hopd.fleet.projects.rounds import Rounds
from hopd.fleet.projects.starts import ProjectStarts


@dataclass(frozen=True, kw_only=True)
class ProjectParts:
    definitions: ProjectDefinitions
    prepared: PreparedMachines
    rounds: Rounds
    images: DevImages
    starts: ProjectStarts


def build_projects(
    *, base: BaseParts, accounts: AccountParts, machines: MachineParts, boxes: BoxParts, images: ImageParts
) -> ProjectParts:
    definitions = ProjectDefinitions(_store=base.store, _secrets=accounts.secrets, _sealer=accounts.sealer)
    prepared = PreparedMachines(
        _store=base.store,
        _layout=base.layout,
        _placement=machines.placement,
        _files=boxes.snapshot_files,
    )
    rounds = Rounds(_events=base.events, _clock=base.clock)
    dev_images = DevImages(
        _store=base.store,
        _definitions=definitions,
        _images=images.service,
        _index=boxes.image_index,
        _secrets=accounts.secrets,
        _locks=base.locks,
        _events=base.events,
        _background=base.background,
        _clock=base.clock,
    )
    starts = ProjectStarts(
        _store=base.store,
        _definitions=definitions,
        _prepared=prepared,
        _rounds=rounds,
        _images=dev_images,
        _typed=accounts.typed,
        _clock=base.clock,
    )
    return ProjectParts(definitions=definitions, prepared=prepared, rounds=rounds, images=dev_images, starts=starts)
