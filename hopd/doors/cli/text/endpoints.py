"""The text of the commands for endpoints."""

from hopd.api import endpoints
from hopd.doors import rendering
from hopd.doors.cli.text.screen import Screen, presenter


@presenter
def set_endpoint(screen: Screen, request: endpoints.SetEndpoint, endpoint: endpoints.EndpointView) -> str:
    key = "its key" if endpoint.has_key else "no key"
    workspace = f" -w {endpoint.workspace}" if endpoint.workspace else ""
    return f"stored {endpoint.name}, with {key}; try it with: endpoint test {endpoint.name}{workspace}\n"


@presenter
def list_endpoints(screen: Screen, request: endpoints.ListEndpoints, stored: list[endpoints.EndpointView]) -> str:
    rows = []
    for endpoint in stored:
        notes = [note for note in ("default", "free", "shared") if getattr(endpoint, note)]
        place = endpoint.workspace or "(all)"
        rows.append((endpoint.name, endpoint.api, place, endpoint.model or "-", ", ".join(notes) or "-", endpoint.url))
    return rendering.table(("NAME", "API", "WORKSPACE", "MODEL", "NOTES", "URL"), rows, screen.width, wrap=True)


@presenter
def try_endpoint(screen: Screen, request: endpoints.TryEndpoint, trial: endpoints.EndpointTrial) -> str:
    lines = []
    for finding in trial.findings:
        lines.append(f"{finding.check:10}  {finding.verdict:9}  {finding.found}".rstrip())
        if finding.fix:
            lines.append(f"{'':23}{finding.fix}")
    return "".join(f"{text}\n" for text in lines)
