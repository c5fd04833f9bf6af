"""Builds the parts that start and follow runs."""

from dataclasses import dataclass

from hopd.catalog.builds import Catalog
from hopd.fleet.accounts.build import AccountParts
from hopd.fleet.base.build import BaseParts
from hopd.fleet.boxes.build import BoxParts
from hopd.fleet.endpoints.build import EndpointParts
from hopd.fleet.inbox.build import InboxParts
from hopd.fleet.machines.build import MachineParts
from hopd.fleet.runs.launch import Launcher
from hopd.fleet.runs.mail import Mail
from hopd.fleet.runs.outages import Outages
from hopd.fleet.runs.output_pace import OutputPace
from hopd.fleet.runs.run_ending import RunEnding
from hopd.fleet.runs.run_monitor import RunMonitor
from hopd.fleet.runs.service import Runs
from hopd.fleet.runs.stalls import StallWatch
from hopd.fleet.runs.traces import Traces
from hopd.fleet.runs.transcripts import Transcripts
from hopd.fleet.runs.workdir import Workdirs
from hopd.fleet.saves.build import SaveParts
from hopd.store.records import Box, Run


@dataclass(frozen=True, kw_only=True)
class RunParts:
    launcher: Launcher
    mail: Mail
    service: Runs
    transcripts: Transcripts
    traces: Traces
    workdirs: Workdirs
    stalls: StallWatch
    outages: Outages


def build_runs(
    *,
    base: BaseParts,
    accounts: AccountParts,
    endpoints: EndpointParts,
    inbox: InboxParts,
    machines: MachineParts,
    boxes: BoxParts,
    saves: SaveParts,
    catalog: Catalog,
) -> RunParts:
    transcript_cap = int(base.settings.agent_run_max_mb * 1024 * 1024)
    pace = OutputPace()  # All runs share this one.
    outages = Outages(_store=base.store, _activity=boxes.activity, _clock=base.clock)
    workdirs = Workdirs(_machines=machines.manager, _secrets=accounts.secrets)
    mail = Mail(
        _store=base.store,
        _files=saves.task_files,
        _workdirs=workdirs,
        _typed=accounts.typed,
        _events=base.events,
        _clock=base.clock,
    )

    def new_monitor(box: Box, run: Run, machine: Box) -> RunMonitor:
        return RunMonitor(
            _store=base.store,
            _layout=base.layout,
            _machines=machines.manager,
            _secrets=accounts.secrets,
            _typed=accounts.typed,
            _outages=outages,
            _mail=mail,
            _events=base.events,
            _clock=base.clock,
            _pace=pace,
            _cap=transcript_cap,
            box=box,
            run=run,
            machine=machine,
        )

    launcher = Launcher(_catalog=catalog, _secrets=accounts.secrets, _endpoints=endpoints.directory)
    ending = RunEnding(
        _store=base.store,
        _layout=base.layout,
        _machines=machines.manager,
        _asks=inbox.asks,
        _notifier=inbox.notifier,
        _typed=accounts.typed,
        _clock=base.clock,
    )
    service = Runs(
        _store=base.store,
        _layout=base.layout,
        _launcher=launcher,
        _new_monitor=new_monitor,
        _ending=ending,
        _mail=mail,
        _secrets=accounts.secrets,
        _events=base.events,
        _background=base.background,
        _clock=base.clock,
    )
    traces = Traces(
        _store=base.store,
        _layout=base.layout,
        _secrets=accounts.secrets,
        _locks=base.locks,
        _events=base.events,
        _clock=base.clock,
        _cap=transcript_cap,
    )
    stalls = StallWatch(
        _store=base.store, _machines=machines.manager, _activity=boxes.activity, _runs=service, _notifier=inbox.notifier
    )
    return RunParts(
        launcher=launcher,
        mail=mail,
        service=service,
        transcripts=Transcripts(_store=base.store, _layout=base.layout, _events=base.events),
        traces=traces,
        workdirs=workdirs,
        stalls=stalls,
        outages=outages,
    )
