"""For monitors: whether the daemon is well, and its metrics."""

from prometheus_client import CollectorRegistry, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.core import Metric as MetricFamily
from prometheus_client.exposition import CONTENT_TYPE_LATEST
from starlette.requests import Request
from starlette.responses import JSONResponse, Response

from hopd.core.errors import RefusedError
from hopd.doors.web import gate
from hopd.doors.web.replies import GUARDS, ForbiddenError
from hopd.fleet.fleet import Fleet
from hopd.fleet.metrics import Metric


async def health(fleet: Fleet, _: Request) -> Response:
    """Reports the daemon's status. Anyone may ask, so the reply holds nothing else."""
    status = await fleet.info.health()
    return JSONResponse({"status": status}, 200 if status == "ok" else 503, GUARDS)


class _Collected:
    """Hands metrics that have already been gathered to a Prometheus registry."""

    def __init__(self, gathered: list[Metric]) -> None:
        self._gathered = gathered

    def collect(self) -> list[MetricFamily]:
        families: list[MetricFamily] = []
        for metric in self._gathered:
            family_class = CounterMetricFamily if metric.name.endswith("_total") else GaugeMetricFamily
            family = family_class(f"hopd_{metric.name}", metric.meaning, labels=metric.labels)
            families.append(family)
            for *labels, value in metric.rows:
                family.add_metric(labels, value)
        return families


async def metrics(fleet: Fleet, request: Request) -> Response:
    who = await gate.token_holder(fleet, request)
    if who.scope.box_id:
        raise gate.bad_token()
    try:
        gathered = await fleet.metrics.gather(who)
    except RefusedError as error:
        raise ForbiddenError(error.message, "use an admin's token") from None
    registry = CollectorRegistry()
    ProcessCollector(registry=registry)
    registry.register(_Collected(gathered))
    return Response(generate_latest(registry), headers=GUARDS, media_type=CONTENT_TYPE_LATEST)
