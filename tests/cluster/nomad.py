"""A real Nomad cluster, with ACLs and mutual TLS: a server and two clients, each in a network namespace of its own.

The tests' thread, and so the daemon, sits in a fourth that joins them. None has a route to anywhere else.
"""

import fcntl
import json
import os
import ssl
import subprocess
import tempfile
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import httpx2
import psutil

from hopd.drivers.container.driver import container_name
from tests.support.daemon import HOPD, run
from tests.support.internet import own_network
from tests.support.programs import program_from_conda
from tests.support.waiting import PATIENCE, eventually

RELEASE = "1.11"
HUB, SERVER = "10.77.0.1", "10.77.0.2"
NAMESPACE = "agents"
MEMORY_MB = 4096
"""Of each node: room for three small boxes and a file job."""
POLICY = f'namespace "{NAMESPACE}" {{ policy = "write" }}\nnode {{ policy = "%s" }}'
_HOLDING = ("pending", "running", "unknown")


def nomad_program():
    return program_from_conda("nomad", RELEASE)


class Agent:
    """It has process ids of its own too, so that killing it takes all that it ran, as a power cut would."""

    def __init__(self, cluster, name, address, role, settings):
        self.name = name
        self.address = address
        self.folder = cluster.folder / name
        self.store = self.folder / "hopd"
        self._cluster = cluster
        self._process = None
        self.folder.mkdir()
        with own_network():
            self._network = os.open("/proc/thread-self/ns/net", os.O_RDONLY)
        self._network_path = f"/proc/{os.getpid()}/fd/{self._network}"
        cable = f"link add name {name} master hub up type veth peer name eth0 netns {self._network_path}\n"
        run("ip", "-batch", "-", stdin=cable).ok()
        self._inside("ip", "-batch", "-", stdin=f"address add {address}/24 dev eth0\nlink set eth0 up\n")
        tls = {"http": True, "rpc": True, "verify_https_client": True, "verify_server_hostname": True}
        files = {"ca": "nomad-agent-ca", "cert": f"global-{role}-nomad", "key": f"global-{role}-nomad-key"}
        config = {
            "name": name,
            "data_dir": str(self.folder / "nomad"),
            "bind_addr": address,
            "disable_update_check": True,
            "acl": {"enabled": True},
            "consul": {"auto_advertise": False, "server_auto_join": False, "client_auto_join": False},
            "tls": tls | {f"{kind}_file": f"{cluster.folder}/{file}.pem" for kind, file in files.items()},
            **settings,
        }
        (self.folder / "agent.json").write_text(json.dumps(config))

    def _inside(self, *argv, stdin=""):
        run("nsenter", f"--net={self._network_path}", *argv, stdin=stdin).ok()

    def start(self):
        walls = ["nsenter", f"--net={self._network_path}", "unshare", "--pid", "--mount-proc", "--kill-child"]
        reaper = ["sh", "-c", '"$@" & wait', "sh"]
        with open(self.folder / "log", "ab") as log:
            self._process = subprocess.Popen(
                [*walls, *reaper, self._cluster.program, "agent", f"-config={self.folder}/agent.json"],
                env={"PATH": os.environ["PATH"]},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )

    def kill(self):
        if self._process:
            with suppress(psutil.NoSuchProcess):
                for first in psutil.Process(self._process.pid).children():
                    first.kill()
            self._process.wait(PATIENCE)
            self._process = None

    def processes(self, word):
        found = []
        for process in psutil.Process(self._process.pid).children(recursive=True):
            with suppress(psutil.Error):
                found += [process] * (word in " ".join(process.cmdline()))
        return found

    @contextmanager
    def cut_off(self):
        """Packets vanish in both directions, and nobody is told."""
        chains = (("input", "iifname"), ("output", "oifname"))
        rules = "".join(f"chain {at} {{ type filter hook {at} priority 0; {way} eth0 drop; }}\n" for at, way in chains)
        self._inside("nft", "-f", "-", stdin=f"table inet cut {{\n{rules}}}\n")
        try:
            yield
        finally:
            self._inside("nft", "delete table inet cut")

    def files(self):
        return sorted((self.store / "files").glob("*"))

    def close(self):
        self.kill()
        os.close(self._network)
        for folder in self.files():
            run("runc", "--root", "/run/hopd-runc", "delete", "--force", container_name(folder))


class Cluster:
    def __init__(self, folder, program, stack):
        self.folder = folder
        self.program = program
        run("ip", "-batch", "-", stdin=f"link add name hub up type bridge\naddress add {HUB}/24 dev hub\n").ok()
        for words in (("ca", "create"), *(("cert", "create", f"-{role}") for role in ("server", "client", "cli"))):
            run(program, "tls", *words, cwd=folder).ok()
        quick = {"min_heartbeat_ttl": "2s", "heartbeat_grace": "6s", "failover_heartbeat_ttl": "20s"}
        self.server = Agent(
            self, "server", SERVER, "server", {"server": {"enabled": True, "bootstrap_expect": 1, **quick}}
        )
        stack.callback(self.server.close)
        self.server.start()
        self.nodes = {}
        for name, address in (("north", "10.77.0.3"), ("south", "10.77.0.4")):
            self.nodes[name] = Agent(self, name, address, "client", self._client_settings(name))
            stack.callback(self.nodes[name].close)
        self.variables = {
            "NOMAD_ADDR": f"https://{SERVER}:4646",
            "NOMAD_NAMESPACE": NAMESPACE,
            "NOMAD_CACERT": f"{folder}/nomad-agent-ca.pem",
            "NOMAD_CLIENT_CERT": f"{folder}/global-cli-nomad.pem",
            "NOMAD_CLIENT_KEY": f"{folder}/global-cli-nomad-key.pem",
            "NOMAD_TLS_SERVER_NAME": "server.global.nomad",
        }
        tls = ssl.create_default_context(cafile=self.variables["NOMAD_CACERT"])
        tls.load_cert_chain(self.variables["NOMAD_CLIENT_CERT"], self.variables["NOMAD_CLIENT_KEY"])
        tls.check_hostname, tls.verify_flags = False, 0
        self._http = stack.enter_context(httpx2.Client(verify=tls, trust_env=False, timeout=PATIENCE))
        self.await_leader()
        for node in self.nodes.values():
            node.start()
        self._http.headers["X-Nomad-Token"] = self.ask("POST", "acl/bootstrap")["SecretID"]
        self.ask("POST", f"namespace/{NAMESPACE}", {"Name": NAMESPACE})
        self.variables["NOMAD_TOKEN"] = self.token("write")
        for name in self.nodes:
            self.await_node(name, Status="ready")

    def _client_settings(self, name):
        client = {
            "enabled": True,
            "servers": [SERVER],
            "network_interface": "eth0",
            "cpu_total_compute": 8000,
            "memory_total_mb": MEMORY_MB,
            "options": {
                "fingerprint.denylist": "env_aws,env_gce,env_azure,env_digitalocean",
                "driver.allowlist": "raw_exec",
            },
            "meta": {"hopd_command": f"{HOPD[0]}-node", "hopd_dir": f"{self.folder}/{name}/hopd"},
        }
        return {"client": client, "plugin": {"raw_exec": {"config": {"enabled": True}}}}

    def await_leader(self):
        def leader():
            with suppress(httpx2.HTTPError):
                return self.ask("GET", "status/leader")

        eventually(leader, "Nomad elect a leader")

    def ask(self, method, path, body=None):
        reply = self._http.request(
            method, f"https://{SERVER}:4646/v1/{path}", params={"namespace": NAMESPACE}, json=body
        )
        return reply.raise_for_status().json() if reply.content else None

    def token(self, on_nodes):
        self.ask("POST", f"acl/policy/{on_nodes}", {"Name": on_nodes, "Rules": POLICY % on_nodes})
        return self.ask("POST", "acl/token", {"Type": "client", "Policies": [on_nodes]})["SecretID"]

    def await_node(self, name, **wanted):
        def probe():
            listed = (node for node in self.ask("GET", "nodes") if node["Name"] == name)
            return next((node for node in listed if wanted.items() <= node.items() and node["Drivers"]), None)

        return eventually(probe, f"the node {name} with {wanted}")

    def jobs(self, kind=""):
        """Those that are wanted, or still hold room."""
        holding = {it["JobID"] for it in self.ask("GET", "allocations") if it["ClientStatus"] in _HOLDING}
        live = holding | {job["ID"] for job in self.ask("GET", "jobs") if not job["Stop"]}
        return sorted(job for job in live if f"-{kind}" in job)

    def other(self, name):
        return next(node for node in self.nodes.values() if node.name != name)

    @contextmanager
    def drained(self, name):
        path = f"node/{self.await_node(name)['ID']}"
        self.ask("POST", f"{path}/drain", {"DrainSpec": {"Deadline": 3600 * 10**9}})
        try:
            self.await_node(name, Drain=False, SchedulingEligibility="ineligible")
            yield
        finally:
            self.ask("POST", f"{path}/drain", {"DrainSpec": None, "MarkEligible": True})

    def await_nothing_left(self):
        eventually(lambda: not any(node.files() for node in self.nodes.values()), "the nodes be rid of all files")
        eventually(lambda: not self.jobs(), "Nomad be rid of all jobs")


def _nomad_cgroups():
    """The deepest first."""
    roots = [*Path("/sys/fs/cgroup").glob("*/nomad"), *Path("/sys/fs/cgroup").glob("nomad.slice")]
    return [folder for root in roots for folder, _, _ in os.walk(root, topdown=False)]


@contextmanager
def cluster_at_work():
    program, folder = nomad_program(), Path(tempfile.mkdtemp(prefix="hopd-cluster-"))
    # Nomad's clients share the host's cgroups, so two clusters take turns.
    with open(program.parents[2] / "turn", "w") as turn:
        fcntl.flock(turn, fcntl.LOCK_EX)
        earlier = set(_nomad_cgroups())
        try:
            with own_network(), ExitStack() as stack:
                yield Cluster(folder, program, stack)
        finally:
            for log in folder.glob("*/log"):
                print(f"{log}:\n{log.read_text()[-1500:]}")
            for cgroup in _nomad_cgroups():
                with suppress(OSError):
                    if cgroup not in earlier:
                        os.rmdir(cgroup)
            subprocess.run(["rm", "-rf", "--one-file-system", folder], check=True)  # Unpacked images take a while.
