"""For monitors: whether the daemon is well, and its figures."""

from prometheus_client import CollectorRegistry, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.exposition import CONTENT_TYPE_LATEST
from starlette.requests import Request
from starlette.responses import JSONResponse, Response

from hopd.doors.web import gate
from hopd.doors.web.replies import GUARDS, ForbiddenError
from hopd.errors import RefusedError
from hopd.fleet import figures
from hopd.fleet.fleet import Fleet


async def health(fleet: Fleet, _: Request) -> Response:
    """Open to anyone, so it says no more than this."""
    status = await figures.health(fleet)
    return JSONResponse({"status": status}, 200 if status == "ok" else 503, GUARDS)


class _Collected:
    def __init__(self, found: list[figures.Figure]) -> None:
        self._found = found

    def collect(self) -> list[Metric]:
        families: list[Metric] = []
        for figure in self._found:
            kind = CounterMetricFamily if figure.name.endswith("_total") else GaugeMetricFamily
            families.append(family := kind(f"hopd_{figure.name}", figure.meaning, labels=figure.labels))
            for *labels, value in figure.rows:
                family.add_metric(labels, value)
        return families


async def metrics(fleet: Fleet, request: Request) -> Response:
    user, token = await gate.token_holder(fleet, request)
    if token.box_id:
        raise gate.bad_token()
    try:
        found = await figures.gather(fleet, user)
    except RefusedError as error:
        raise ForbiddenError(error.message, "use an admin's token") from None
    ProcessCollector(registry=(registry := CollectorRegistry()))
    registry.register(_Collected(found))
    return Response(generate_latest(registry), headers=GUARDS, media_type=CONTENT_TYPE_LATEST)
