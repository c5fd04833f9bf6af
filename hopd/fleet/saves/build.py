"""Builds the parts that store and read the saved work of tasks."""

from dataclasses import dataclass

from hopd.fleet.accounts.build import AccountParts
from hopd.fleet.base.build import BaseParts
from hopd.fleet.boxes.build import BoxParts
from hopd.fleet.saves.kept_disks import KeptDisks
from hopd.fleet.saves.save_files import SaveFiles
from hopd.fleet.saves.saved_work import SavedWork
from hopd.fleet.saves.seeds import Seeds
from hopd.fleet.saves.task_files import TaskFiles


@dataclass(frozen=True, kw_only=True)
class SaveParts:
    save_files: SaveFiles
    task_files: TaskFiles
    seeds: Seeds
    kept_disks: KeptDisks
    saved_work: SavedWork


def build_saves(*, base: BaseParts, accounts: AccountParts, boxes: BoxParts) -> SaveParts:
    save_files = SaveFiles(_layout=base.layout, _sealer=accounts.sealer)
    task_files = TaskFiles(_layout=base.layout, _sealer=accounts.sealer)
    return SaveParts(
        task_files=task_files,
        seeds=Seeds(_files=task_files),
        save_files=save_files,
        kept_disks=KeptDisks(_store=base.store, _files=boxes.snapshot_files),
        saved_work=SavedWork(_store=base.store, _files=save_files),
    )
