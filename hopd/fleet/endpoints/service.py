"""Setting, listing, trying and removing endpoints. No operation returns a key."""

import re
from contextlib import suppress
from dataclasses import dataclass

import httpx2

from box_guest.protocol.text import line
from hopd.api.endpoints import NO_ENDPOINT, EndpointTrial, SetEndpoint, TrialFinding, TryEndpoint
from hopd.core.errors import NotFoundError, RefusedError, UsageError
from hopd.egress.endpoint_trial import Trial
from hopd.egress.policy import normal_host
from hopd.egress.webhooks import Target, WebhookSender
from hopd.fleet.accounts.pasted_secrets import clean_key
from hopd.fleet.accounts.principal import Action, Operations, Principal, operation
from hopd.fleet.accounts.secrets import SecretStore
from hopd.fleet.base.clock import Clock
from hopd.fleet.base.names import check_name
from hopd.fleet.endpoints.directory import Endpoints
from hopd.store.endpoint_records import Endpoint
from hopd.store.queries import Store
from hopd.store.records import Secret
from hopd.store.sealing import Sealer

MAX_ENDPOINTS = 50
_LONGEST_URL = 2000
_ROUTE_AT_THE_END = re.compile(r"(/(chat/completions|responses|messages|models))?/*$")


@dataclass
class EndpointService(Operations):
    _store: Store
    _endpoints: Endpoints
    _secrets: SecretStore
    _sealer: Sealer
    _guards: WebhookSender
    """An endpoint's address has to pass what a webhook's does."""
    _transport: httpx2.AsyncBaseTransport
    _clock: Clock

    @operation(Action.ACCOUNT)
    def all(self, who: Principal) -> list[Endpoint]:
        return self._endpoints.of(who.user_id)

    @operation(Action.ACCOUNT)
    async def set(self, who: Principal, request: SetEndpoint) -> Endpoint:
        if request.shared:
            who.require(Action.ADMINISTER)
        key = _key_in(request.key)
        endpoint = _endpoint_of(who, request, has_key=bool(key))
        await self._guards.check(Target.parse(endpoint.url))
        place = (who.user_id, endpoint.workspace, endpoint.secret_name)
        async with self._store.transaction():
            self._check_has_room(endpoint)
            if key:
                sealed = self._sealer.seal(key.encode(), place)
                names = dict(zip(("user_id", "workspace", "name"), place, strict=True))
                await self._store.secrets.put(Secret(**names, sealed=sealed, in_box=False, updated_at=self._clock()))
            else:
                await self._store.secrets.delete(*place)
            await self._store.endpoints.put(endpoint)
            await self._reload(who)
        return endpoint

    async def _reload(self, who: Principal) -> None:
        """No request is served between the two changes, so a key never goes to the URL of the endpoint before it."""
        fresh = await self._store.endpoints.all()
        await self._secrets.reload(who.user_id)
        self._endpoints.replace_all(fresh)

    def _check_has_room(self, new: Endpoint) -> None:
        place = (new.user_id, new.workspace, new.name)
        others = [one for one in self._endpoints.of(new.user_id) if (one.user_id, one.workspace, one.name) != place]
        if sum(other.user_id == new.user_id for other in others) >= MAX_ENDPOINTS:
            raise RefusedError(f"a user may have {MAX_ENDPOINTS} endpoints", "remove one with endpoint rm")
        if new.is_shared and any(other.is_shared and other.name == new.name for other in others):
            raise RefusedError(f"another admin shares an endpoint called {new.name}", "choose another name")

    @operation(Action.ACCOUNT)
    async def remove(self, who: Principal, name: str, workspace: str | None) -> Endpoint:
        workspace = _workspace_name(workspace)
        async with self._store.transaction():
            namesakes = [endpoint for endpoint in self._endpoints.of(who.user_id) if endpoint.name == name.lower()]
            own = {endpoint.workspace: endpoint for endpoint in namesakes if endpoint.user_id == who.user_id}
            if workspace in own:
                await self._store.secrets.delete(who.user_id, workspace, own[workspace].secret_name)
                await self._store.endpoints.delete(own[workspace])
                await self._reload(who)
                return own[workspace]
        hint = "only the admin who shares it can remove it" if namesakes else "endpoint ls lists them"
        if own:
            hint = f"add -w {min(own)}" if min(own) else "leave out -w"
        owner = f"the workspace {workspace}" if workspace else "the account"
        raise NotFoundError(f"{owner} has no such endpoint", hint)

    @operation(Action.ACCOUNT)
    async def try_out(self, who: Principal, request: TryEndpoint) -> EndpointTrial:
        endpoint = self._endpoints.named(who.user_id, _workspace_name(request.workspace), request.name)
        model = request.model or endpoint.model
        findings = await Trial(self._transport, self._endpoints.server(endpoint), model, endpoint.context).run()
        if model and not self._endpoints.has_price(endpoint, model):
            fix = "add --free, or have the operator add it to --prices-file; until then it cannot have a budget"
            findings.append(TrialFinding(check="price", verdict="caution", found=f"{model} has no price", fix=fix))
        for finding in findings:
            finding.found = line(self._secrets.mask(endpoint.user_id, finding.found), 400)
            finding.fix = line(self._secrets.mask(endpoint.user_id, finding.fix), 400)
        return EndpointTrial(ok=all(finding.verdict != "fault" for finding in findings), findings=findings)


def _endpoint_of(who: Principal, request: SetEndpoint, *, has_key: bool) -> Endpoint:
    name = check_name(request.name, "endpoint")
    if name == NO_ENDPOINT:
        raise UsageError(f"--endpoint {NO_ENDPOINT} means no endpoint", "choose another name", field="name")
    if request.shared and request.workspace is not None:
        raise UsageError("a shared endpoint is for every workspace", "leave out -w", field="workspace")
    for field, model in (("model", request.model), ("small_model", request.small_model)):
        if model and not (model.isprintable() and model == model.strip()):
            raise UsageError("that is not a model's name", "write it as the server lists it", field=field)
    return Endpoint(
        **request.model_dump(include={"api", "model", "small_model", "context"}),
        user_id=who.user_id,
        workspace=_workspace_name(request.workspace),
        name=name,
        url=_base_url(request.url),
        auth=request.auth or ("api-key" if request.api == "anthropic" else "bearer"),
        has_key=has_key,
        is_free=request.free,
        is_default=request.default,
        is_shared=request.shared,
    )


def _base_url(text: str) -> str:
    """A URL that was copied from a server's examples may end in one of its routes, which is dropped."""
    with suppress(httpx2.InvalidURL, ValueError):
        url = httpx2.URL(text.strip())
        normal_host(url.host)
        has_a_port = url.port is None or 0 < url.port < 65536
        is_bare = not (url.userinfo or "?" in text or "#" in text)
        if url.scheme in ("http", "https") and has_a_port and is_bare and len(text) <= _LONGEST_URL:
            return f"{url.scheme}://{url.netloc.decode()}{_ROUTE_AT_THE_END.sub('', url.raw_path.decode(), count=1)}"
    hint = "write it as http://models.corp:8080, with no login or query, and give the key on stdin"
    raise UsageError("that is not the URL of a model server", hint, field="url")


def _key_in(pasted: bytes) -> str:
    key = clean_key(pasted)
    if not re.fullmatch(r"[!-~]*", key):
        hint = 'give it alone on stdin: printf %s "$KEY" | ssh cli@HOST endpoint set …'
        raise UsageError("an endpoint's key is one word", hint, field="key")
    return key


def _workspace_name(workspace: str | None) -> str:
    """Returns the workspace as it is stored, where "" stands for the whole account."""
    return "" if workspace is None else check_name(workspace, "workspace")
