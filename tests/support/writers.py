"""A process that prints and writes as hard as it can, and can afterwards show that it lost nothing."""

from tests.support.waiting import eventually

_SCRIPT = """
mkdir -p /wrk/$1; cd /wrk/$1; exec 3>>appended 4>written 5<>deleted 6>~/$1; mv written renamed; rm deleted
n=0
until [ -e /tmp/$1.enough ]; do
    for file in 3 4 5 6; do echo $n >&$file || exit; done
    n=$((n+1))
done
echo $n $(pwd -P) $(wc -l < /dev/fd/5) > /tmp/$1.count
"""


class Writer:
    def __init__(self, daemon, person, box, name, start=True):
        """Unless `start`, it is left as ~/writer, to be run with its name."""
        self.daemon, self.person, self.box, self.name = daemon, person, box, name
        person.ssh(box, "cat > writer", stdin=_SCRIPT).ok()
        if start:
            person.ssh(box, f"nohup bash writer {name} >/tmp/{name}.errors 2>&1 &").ok()

    def _size(self):
        return sum(path.stat().st_size for path in self.daemon.state.glob(f"drives/*/{self.name}/appended"))

    def await_progress(self):
        before = self._size()
        eventually(lambda: self._size() > before + 20, "the writer write")

    def check(self):
        name, folder = self.name, f"/wrk/{self.name}"
        finish = (
            f"touch /tmp/{name}.enough; until [ -s /tmp/{name}.count -o -s /tmp/{name}.errors ]; do sleep 0.1; done"
        )
        assert self.person.ssh(self.box, f"{finish}; cat /tmp/{name}.errors").ok() == ""
        count, *rest = self.person.ssh(self.box, f"cat /tmp/{name}.count").ok().split()
        lines = "".join(f"{number}\n" for number in range(int(count)))
        assert self.person.ssh(self.box, f"cat {folder}/appended {folder}/renamed {name}").ok() == lines * 3
        assert rest == [folder, count]
