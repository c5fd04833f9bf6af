"""Every operation, with its request, its reply, and the interfaces that offer it.

A row says nothing of who may call it. The fleet checks that, with `@operation` on the methods that a handler calls.
MCP gets nothing that stores or hands out a credential for the account, or that changes what every new box holds.
"""

from hopd.api import (
    account,
    batches,
    boxes,
    caps,
    copies,
    endpoints,
    forges,
    network,
    people,
    projects,
    reviews,
    runs,
    steering,
    tasks,
    web,
)
from hopd.api.boxes import BoxView
from hopd.api.fields import Removed, Request
from hopd.api.operation import Effect, Operation, Tool
from hopd.api.receipts import BoxDetail

READS = Effect.READS
ADDS = Effect.ADDS
MAY_DESTROY = Effect.MAY_DESTROY
_THEN_WAIT = "Returns at once: follow it with box_wait."
_IN_PAGES = "If `next` is not null, call again with it as the offset."

_TASKS = [
    Operation("delegate", tasks.Delegate, list[BoxView], ADDS, "POST /tasks", tool=Tool("box_delegate", _THEN_WAIT)),
    Operation(
        "wait",
        tasks.Wait,
        list[BoxDetail],
        READS,
        "GET /boxes/{box}/wait",
        route_for_many="GET /wait",
        tool=Tool(
            "box_wait", "Also returns when one has a question. Gives `finished` and receipts.", quotes_boxes=True
        ),
    ),
    Operation(
        "stop",
        runs.Stop,
        runs.Stopped,
        MAY_DESTROY,
        "POST /boxes/{box}/stop",
        route_for_many="POST /stop",
        tool=Tool("box_stop", "What a delegated run had done is kept, for box_diff.", quotes_boxes=True),
    ),
    Operation(
        "continue",
        tasks.Continue,
        BoxView | list[BoxView],
        ADDS,
        "POST /boxes/{box}/continue",
        route_for_many="POST /continue",
        tool=Tool("box_continue", f"An archived box is rebuilt. {_THEN_WAIT}", quotes_boxes=True),
    ),
    Operation("say", steering.Say, steering.Said, ADDS, "POST /boxes/{box}/say", tool=Tool("box_say", _THEN_WAIT)),
    Operation(
        "steps",
        steering.ListSteps,
        list[steering.ToolCallView],
        READS,
        "GET /boxes/{box}/steps",
        tool=Tool("box_steps", quotes_boxes=True),
    ),
    Operation(
        "rewind",
        steering.Rewind,
        BoxView,
        ADDS,
        "POST /boxes/{box}/rewind",
        tool=Tool("box_rewind", _THEN_WAIT, quotes_boxes=True),
    ),
    Operation("conversation", steering.ReadConversation, steering.SessionFile, READS, "GET /boxes/{box}/conversation"),
    Operation(
        "retry",
        tasks.Retry,
        list[BoxView],
        ADDS,
        "POST /boxes/{box}/retry",
        route_for_many="POST /retry",
        tool=Tool("box_retry", _THEN_WAIT, quotes_boxes=True),
    ),
    Operation(
        "push",
        tasks.Push,
        BoxView | list[BoxView],
        MAY_DESTROY,
        "POST /boxes/{box}/push",
        route_for_many="POST /push",
        tool=Tool("box_push", _THEN_WAIT, quotes_boxes=True),
    ),
    Operation(
        "review",
        reviews.StartReview,
        BoxView,
        ADDS,
        "POST /boxes/{box}/review",
        tool=Tool("box_review", _THEN_WAIT, quotes_boxes=True),
    ),
    Operation("merge", tasks.Merge, BoxView, ADDS, "POST /merge", tool=Tool("box_merge", _THEN_WAIT)),
    Operation(
        "diff",
        tasks.Diff,
        tasks.Patch | tasks.PatchSummary,
        READS,
        "GET /boxes/{box}/diff",
        tool=Tool("box_diff", _IN_PAGES, quotes_boxes=True),
    ),
    Operation(
        "output",
        tasks.ReadOutput,
        tasks.OutputContent,
        READS,
        "GET /boxes/{box}/output",
        tool=Tool("box_output", f"It is read as text. {_IN_PAGES}", quotes_boxes=True),
    ),
    Operation("log", runs.ReadLog, runs.Events, READS, "GET /boxes/{box}/log"),
    Operation("trace", runs.ReadTrace, runs.TraceEvents, READS, "GET /boxes/{box}/trace"),
    Operation("asks", runs.ListAsks, list[runs.AskView], READS, "GET /asks"),
    Operation(
        "answer",
        runs.Answer,
        runs.Answered,
        MAY_DESTROY,
        "POST /asks/{id}/answer",
        tool=Tool("ask_answer", "hopbox://asks lists the open ones."),
    ),
]

_BATCHES = [
    Operation(
        "apply",
        batches.Apply,
        list[batches.AppliedView],
        ADDS,
        "POST /apply",
        tool=Tool(
            "tasks_apply", "hopbox://guide describes the file. A key applied before starts nothing.", quotes_boxes=True
        ),
    ),
    Operation(
        "schedule set",
        batches.SetSchedule,
        batches.ScheduleView,
        MAY_DESTROY,
        "PUT /schedules/{name}",
        tool=Tool("schedule_set", "hopbox://schedules lists them."),
    ),
    Operation("schedule ls", batches.ListSchedules, list[batches.ScheduleView], READS, "GET /schedules"),
    Operation(
        "schedule show",
        batches.ShowSchedule,
        batches.ScheduleDetail,
        READS,
        "GET /schedules/{name}",
        tool=Tool("schedule_show"),
    ),
    Operation(
        "schedule pause",
        batches.PauseSchedule,
        batches.ScheduleView,
        MAY_DESTROY,
        "POST /schedules/{name}/pause",
        tool=Tool("schedule_pause"),
    ),
    Operation(
        "schedule resume",
        batches.ResumeSchedule,
        batches.ScheduleView,
        ADDS,
        "POST /schedules/{name}/resume",
        tool=Tool("schedule_resume"),
    ),
    Operation(
        "schedule run",
        batches.RunSchedule,
        list[batches.AppliedView],
        ADDS,
        "POST /schedules/{name}/run",
        tool=Tool("schedule_run"),
    ),
    Operation(
        "schedule rm",
        batches.RemoveSchedule,
        Removed,
        MAY_DESTROY,
        "DELETE /schedules/{name}",
        tool=Tool("schedule_rm"),
    ),
    Operation(
        "digest",
        batches.ReadDigest,
        batches.Digest,
        READS,
        "GET /digest",
        tool=Tool("fleet_digest", "It has each failure's reason, each branch, and the cost.", quotes_boxes=True),
    ),
    Operation(
        "usage",
        batches.ReadUsage,
        batches.Spending,
        READS,
        "GET /usage",
        tool=Tool(
            "fleet_usage", "Removed boxes count too. It gives the totals, and the first 100 rows.", quotes_boxes=True
        ),
    ),
    Operation("cap set", caps.SetCap, caps.CapView, MAY_DESTROY, "PUT /caps"),
    Operation("cap ls", caps.ListCaps, list[caps.CapView], READS, "GET /caps"),
    Operation("cap rm", caps.RemoveCap, Removed, MAY_DESTROY, "DELETE /caps"),
]

_PROJECTS = [
    Operation("project set", projects.SetProject, projects.ProjectDetail, MAY_DESTROY, "PUT /projects/{name}"),
    Operation(
        "project ls",
        projects.ListProjects,
        list[projects.ProjectView],
        READS,
        "GET /projects",
        tool=Tool("project_list", "Give one's name to box_delegate, as `project`.", quotes_boxes=True),
    ),
    Operation("project show", projects.ShowProject, projects.ProjectDetail, READS, "GET /projects/{name}"),
    Operation(
        "project refresh",
        projects.RefreshProject,
        projects.ProjectDetail,
        ADDS,
        "POST /projects/{name}/refresh",
        prints_progress=True,
    ),
    Operation("project rm", projects.RemoveProject, Removed, MAY_DESTROY, "DELETE /projects/{name}"),
]

_SESSIONS = [
    Operation(
        "session start",
        runs.StartSession,
        runs.SessionRef,
        ADDS,
        "POST /boxes/{box}/sessions",
        tool=Tool("session_start", "Read hopbox://session/ID/events for the replies."),
    ),
    Operation(
        "session send",
        runs.SendTurn,
        runs.SessionRef,
        ADDS,
        "POST /sessions/{session}/turns",
        tool=Tool("session_send", _THEN_WAIT),
    ),
    Operation(
        "session ls",
        runs.ListSessions,
        list[runs.SessionView],
        READS,
        "GET /sessions",
        tool=Tool("session_list", "It gives the latest 100.", quotes_boxes=True),
    ),
    Operation("session log", runs.ReadSession, runs.Events, READS, "GET /sessions/{session}/log"),
    Operation(
        "session stop",
        runs.StopSession,
        runs.SessionRef,
        MAY_DESTROY,
        "POST /sessions/{session}/stop",
        tool=Tool("session_stop", "The box and the events stay."),
    ),
]

_BOXES = [
    Operation(
        "new",
        boxes.NewBox,
        BoxView,
        ADDS,
        "POST /boxes",
        tool=Tool("box_new", "It stays until it is removed: prepare and fork it, or run commands or a session in it."),
    ),
    Operation("ps", boxes.ListBoxes, list[BoxView], READS, "GET /boxes"),
    Operation("top", boxes.Top, None, READS),
    Operation("show", boxes.ShowBox, BoxDetail, READS, "GET /boxes/{box}"),
    Operation(
        "events", boxes.WatchFleet, boxes.FleetEvent, READS, "GET /events", is_command=False, always_streams=True
    ),
    Operation(
        "exec",
        boxes.Execute,
        boxes.Executed,
        MAY_DESTROY,
        "POST /boxes/{box}/exec",
        is_command=False,
        tool=Tool("box_exec", "Returns its output, stderr included, and its exit code.", quotes_boxes=True),
    ),
    Operation(
        "suspend",
        boxes.Suspend,
        BoxView,
        MAY_DESTROY,
        "POST /boxes/{box}/suspend",
        tool=Tool("box_suspend", "Idle boxes do that by themselves, and any use wakes them.", quotes_boxes=True),
    ),
    Operation(
        "resume", boxes.Resume, BoxView, ADDS, "POST /boxes/{box}/resume", tool=Tool("box_resume", quotes_boxes=True)
    ),
    Operation("restart", boxes.Restart, BoxView, MAY_DESTROY, "POST /boxes/{box}/restart"),
    Operation("move", boxes.Move, BoxView, MAY_DESTROY, "POST /boxes/{box}/move"),
    Operation("extend", boxes.Extend, BoxView, MAY_DESTROY, "POST /boxes/{box}/extend"),
    Operation(
        "rm",
        boxes.Remove,
        Removed,
        MAY_DESTROY,
        "DELETE /boxes/{box}",
        route_for_many="DELETE /boxes",
        tool=Tool("box_rm", "For some days, trash_restore can bring one back."),
    ),
    Operation(
        "trash ls",
        boxes.ListTrash,
        list[boxes.TrashedBox],
        READS,
        "GET /trash",
        tool=Tool("trash_list", "It gives the 100 that were removed last."),
    ),
    Operation(
        "trash restore",
        boxes.RestoreBox,
        BoxView,
        ADDS,
        "POST /trash/{box}/restore",
        tool=Tool("trash_restore", quotes_boxes=True),
    ),
    Operation(
        "trash empty",
        boxes.EmptyTrash,
        boxes.Purged,
        MAY_DESTROY,
        "DELETE /trash/{box}",
        route_for_many="POST /empty-trash",
    ),
    Operation("egress show", network.ShowEgress, network.EgressView, READS, "GET /boxes/{box}/egress"),
    Operation("egress set", network.SetEgress, network.EgressPolicy, MAY_DESTROY, "PUT /boxes/{box}/egress"),
    Operation("expose", network.Expose, network.ExposedPort, ADDS, "PUT /boxes/{box}/ports/{port}"),
    Operation("unexpose", network.Unexpose, network.BoxPort, MAY_DESTROY, "DELETE /boxes/{box}/ports/{port}"),
]

_COPIES = [
    Operation(
        "fork",
        copies.Fork,
        list[BoxView],
        ADDS,
        "POST /boxes/{box}/fork",
        tool=Tool("box_fork", "To run a task in copies, use box_delegate's `fork` instead."),
    ),
    Operation("snapshot save", copies.SaveSnapshot, copies.SnapshotView, ADDS, "POST /boxes/{box}/snapshots"),
    Operation("snapshot ls", copies.ListSnapshots, list[copies.SnapshotView], READS, "GET /snapshots"),
    Operation("snapshot rm", copies.RemoveSnapshot, Removed, MAY_DESTROY, "DELETE /snapshots/{name}"),
    Operation("images", copies.ListImages, list[copies.OwnImage | copies.BuiltInImage], READS, "GET /images"),
    Operation(
        "image pull",
        copies.PullImage,
        copies.OwnImage,
        MAY_DESTROY,
        "POST /images/{name}/pull",
        prints_progress=True,
        tool=Tool("image_pull", "hopbox://images lists the images.", quotes_boxes=True),
    ),
    Operation(
        "image build",
        copies.BuildImage,
        copies.OwnImage,
        MAY_DESTROY,
        "POST /images/{name}/build",
        takes_a_tar=True,
        prints_progress=True,
        tool=Tool("image_build", "Give `repo`.", quotes_boxes=True),
    ),
    Operation(
        "image save",
        copies.SaveImage,
        copies.OwnImage,
        MAY_DESTROY,
        "POST /images/{name}/save",
        prints_progress=True,
        tool=Tool("image_save", "It is for new boxes in the same workspace.", quotes_boxes=True),
    ),
    Operation("image rm", copies.RemoveImage, Removed, MAY_DESTROY, "DELETE /images/{name}", tool=Tool("image_rm")),
]

_ACCOUNT = [
    Operation("secret set", account.SetSecret, account.SecretView, MAY_DESTROY, "PUT /secrets/{name}"),
    Operation("secret ls", account.ListSecrets, list[account.SecretView], READS, "GET /secrets"),
    Operation("secret rm", account.RemoveSecret, Removed, MAY_DESTROY, "DELETE /secrets/{name}"),
    Operation("endpoint set", endpoints.SetEndpoint, endpoints.EndpointView, MAY_DESTROY, "PUT /endpoints/{name}"),
    Operation(
        "endpoint ls",
        endpoints.ListEndpoints,
        list[endpoints.EndpointView],
        READS,
        "GET /endpoints",
        tool=Tool("endpoint_list"),
    ),
    Operation("endpoint rm", endpoints.RemoveEndpoint, Removed, MAY_DESTROY, "DELETE /endpoints/{name}"),
    Operation("endpoint test", endpoints.TryEndpoint, endpoints.EndpointTrial, ADDS, "POST /endpoints/{name}/test"),
    Operation("forge set", forges.SetForge, forges.ForgeView, MAY_DESTROY, "PUT /forges/{host}"),
    Operation("forge ls", forges.ListForges, list[forges.ForgeView], READS, "GET /forges", tool=Tool("forge_list")),
    Operation("forge rm", forges.RemoveForge, Removed, MAY_DESTROY, "DELETE /forges/{host}", tool=Tool("forge_rm")),
    Operation("home set", account.SetHome, account.HomeView, MAY_DESTROY, "PUT /home", takes_a_tar=True),
    Operation("home ls", account.ListHomes, list[account.HomeView], READS, "GET /home"),
    Operation("home rm", account.RemoveHome, account.RemovedHome, MAY_DESTROY, "DELETE /home"),
    Operation("mcp", account.ServeMcp, None, READS),
    Operation(
        "attach",
        account.Attach,
        account.Attachment,
        ADDS,
        "POST /boxes/{box}/attach",
        tool=Tool("box_attach", "Gives the URL and token of a server for that box alone, with a shell and file tools."),
    ),
    Operation("token new", account.NewToken, account.IssuedToken, ADDS, "POST /tokens"),
    Operation("token ls", account.ListTokens, list[account.TokenView], READS, "GET /tokens"),
    Operation("token rm", account.RemoveToken, Removed, MAY_DESTROY, "DELETE /tokens/{name}"),
    Operation("e2b", account.NewE2bKey, account.E2bVariables, ADDS, "POST /e2b-keys"),
]

_WEB = [
    Operation("login", web.LogIn, web.LoginLink, ADDS, "POST /logins"),
    Operation("logout", web.LogOut, web.LoggedOut, MAY_DESTROY, "DELETE /logins"),
    Operation("surfaces", web.ListSurfaces, list[web.SurfaceView], READS, "GET /surfaces"),
    Operation(
        "publish",
        web.Publish,
        web.SurfaceView,
        MAY_DESTROY,
        "PUT /surfaces/{name}",
        is_command=False,
        tool=Tool(
            "surface_render",
            "Give your user the URL that is returned. Clicks on buttons, submitted forms and calls of "
            "hopbox.send(value) become events, which hopbox://surface/NAME/events gives. Add ?version=current for "
            "only those of the page as it is now. Its `problems` are what the page was not allowed to do.",
        ),
    ),
    Operation(
        "surface events",
        web.ReadSurfaceEvents,
        web.SurfaceEvents,
        READS,
        "GET /surfaces/{name}/events",
        is_command=False,
    ),
    Operation("unpublish", web.Unpublish, Removed, MAY_DESTROY, "DELETE /surfaces/{name}"),
    Operation("notify set", web.SetWebhook, web.WebhookView, MAY_DESTROY, "PUT /webhook"),
    Operation("notify test", web.TryWebhook, web.Delivered, ADDS, "POST /webhook/test"),
    Operation("notify show", web.ShowWebhook, web.WebhookView, READS, "GET /webhook"),
    Operation("notify rm", web.RemoveWebhook, Removed, MAY_DESTROY, "DELETE /webhook"),
]

_PEOPLE = [
    Operation("whoami", people.WhoAmI, people.AccountView, READS, "GET /whoami"),
    Operation("key add", people.AddKeys, people.AddedKeys, ADDS, "POST /keys"),
    Operation("key ls", people.ListKeys, list[people.KeyView], READS, "GET /keys"),
    Operation("key rm", people.RemoveKeys, Removed, MAY_DESTROY, "DELETE /keys"),
    Operation("user add", people.AddUser, people.UserView, ADDS, "POST /users"),
    Operation("user ls", people.ListUsers, list[people.UserView], READS, "GET /users"),
    Operation("user rm", people.RemoveUser, people.RemovedUser, MAY_DESTROY, "DELETE /users/{name}"),
    Operation("user quota", people.SetQuota, people.QuotaView, MAY_DESTROY, "POST /users/{name}/quota"),
    Operation("audit", people.ReadAudit, list[people.AuditView], READS, "GET /audit"),
    Operation("drivers", people.ListDrivers, list[people.DriverView], READS, "GET /drivers"),
    Operation("version", people.ShowVersion, people.Version, READS, "GET /version"),
]

SECTIONS = {
    "Tasks": _TASKS,
    "Projects": _PROJECTS,
    "A night's work": _BATCHES,
    "Sessions": _SESSIONS,
    "Boxes": _BOXES,
    "Copies and images": _COPIES,
    "Secrets, files and tokens": _ACCOUNT,
    "The dashboard and notices": _WEB,
    "People": _PEOPLE,
}
OPERATIONS = {operation.name: operation for section in SECTIONS.values() for operation in section}
_BY_REQUEST = {operation.request: operation for operation in OPERATIONS.values()}


def operation_of(request: type[Request]) -> Operation:
    """Returns the operation of a request, or of the request that it extends."""
    return next(_BY_REQUEST[kind] for kind in request.__mro__ if kind in _BY_REQUEST)
