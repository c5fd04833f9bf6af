"""Where things are in the state folder."""

from dataclasses import dataclass
from pathlib import Path

WORK = ("boxes", "runs", "drives", "snapshots", "user-images")
"""The folders whose contents belong to records."""


@dataclass(frozen=True)
class Layout:
    root: Path

    def create(self) -> None:
        self.root.mkdir(mode=0o700, parents=True, exist_ok=True)
        for name in (*WORK, "templates", "drivers"):
            (self.root / name).mkdir(mode=0o700, exist_ok=True)
            (self.root / name).chmod(0o700)

    def holds_work(self) -> bool:
        return any(any(self.root.glob(f"{name}/*")) for name in WORK)

    @property
    def database(self) -> Path:
        return self.root / "hopd.db"

    @property
    def sealing_key(self) -> Path:
        return self.root / "sealing.key"

    @property
    def control(self) -> Path:
        return self.root / "control.sock"

    @property
    def host_key(self) -> Path:
        return self.root / "ssh_host_ed25519_key"

    @property
    def authority(self) -> Path:
        return self.root / "authority.pem"

    @property
    def known_hosts(self) -> Path:
        return self.root / "known_hosts"

    @property
    def lock(self) -> Path:
        return self.root / "daemon.lock"

    def driver(self, name: str) -> Path:
        return self.root / "drivers" / name

    @property
    def all_drives(self) -> Path:
        return self.root / "drives"

    def drive(self, user_id: int, workspace: str) -> Path:
        """Returns the folder of a workspace's /wrk drive.

        A box can set any mode on the files in there, setuid too. The `drives` folder keeps everyone else out, so nobody
        gains by that.
        """
        return self.all_drives / f"{user_id}.{workspace}"

    def drives(self, user_id: int) -> list[Path]:
        return sorted(self.all_drives.glob(f"{user_id}.*"))

    def box(self, box_id: str) -> Path:
        return self.root / "boxes" / box_id

    def snapshot(self, snapshot_id: str) -> Path:
        return self.root / "snapshots" / snapshot_id

    @property
    def user_images(self) -> Path:
        return self.root / "user-images"

    def image(self, image_id: str) -> Path:
        return self.user_images / image_id

    def images(self, user_id: int | None = None) -> list[Path]:
        return sorted(self.user_images.glob("*" if user_id is None else f"{user_id}-*"))

    @property
    def templates(self) -> Path:
        return self.root / "templates"

    def runs(self, box_id: str) -> Path:
        return self.root / "runs" / box_id

    def saves(self, box_id: str) -> Path:
        return self.runs(box_id) / "saves"

    def sealed_files(self, box_id: str) -> list[Path]:
        """Returns the files of a box's saves.

        Until an upgrade has converted them, an earlier release's saves are beside the `saves` folder and not in it.
        """
        return sorted([*self.runs(box_id).glob("*.sealed"), *self.saves(box_id).glob("*.sealed")])

    def run(self, box_id: str, number: int) -> Path:
        return self.runs(box_id) / str(number)

    def trace(self, box_id: str, number: int) -> Path:
        return self.run(box_id, number) / "trace"

    def traces(self, box_id: str) -> dict[int, Path]:
        """Returns the folder of each of a box's traces, keyed by the run's number."""
        return {int(path.parent.name): path for path in self.runs(box_id).glob("*/trace")}

    def seen_parts(self, box_id: str) -> Path:
        return self.runs(box_id) / "seen-parts"
