"""Surfaces in their viewer, in a real browser."""

import json

import pytest
from playwright.sync_api import expect

from tests.support.daemon import finished
from tests.support.web import fetch, hostile_surface, login_headers


@pytest.fixture
def show(page, newcomer):
    def publish_and_open(html):
        page.goto(newcomer.ssh("maker", "box-guest surface plan", stdin=html).ok().strip())
        return page.frame_locator("iframe")

    return publish_and_open


def events(person, *options):
    return json.loads(person.ssh("maker", "box-guest surface plan --events", *options).ok())["events"]


def events_through(person, number):
    events(person, f"--from {number} --wait")
    return [json.loads(it["data"]) for it in events(person)]


def test_a_surface_updates_and_sends_events(page, newcomer):
    form = "<button id=go>Go</button><form><input name=who value=Ada><button>Save</button></form>"
    url = newcomer.ssh("maker", "box-guest surface Plan", stdin=form.encode("utf-16")).ok().strip()
    other = newcomer.ssh("rival", "box-guest surface plan '<p>not the same</p>'").ok().strip()
    page.goto(url)
    canvas = page.frame_locator("iframe")
    with newcomer.start("maker", "box-guest surface plan --events --wait") as reader:
        canvas.get_by_text("Go").click()
        assert json.loads(json.loads(finished(reader).ok())["events"][0]["data"])["id"] == "go"
    canvas.get_by_text("Save").click()
    (event,) = json.loads(newcomer.ssh("maker", "box-guest surface plan --events --from 1 --wait").ok())["events"]
    assert json.loads(event["data"])["values"] == {"who": "Ada"}
    assert json.loads(newcomer.ssh("rival", "box-guest surface plan --events").ok())["events"] == []
    newcomer.set_secret("DB_PASSWORD", "hunter2-hunter2")
    assert newcomer.ssh("maker", 'box-guest surface plan "<p>now $DB_PASSWORD</p>"').ok().strip() == url != other
    expect(canvas.locator("p")).to_have_text("now [secret:DB_PASSWORD]")


def test_surfaces_are_capped_outlive_an_archive_and_go_with_rm(newcomer, daemon):
    newcomer.cli("delegate --name many for n in $(seq 33); do box-guest surface page$n hi || exit; done").ok()
    assert newcomer.cli("wait many").status == 1
    box, surfaces = newcomer.box("many"), newcomer.json("surfaces")
    assert box["state"] == "archived" and "already 32 surfaces" in box["result"] and len(surfaces) == 32
    headers = login_headers(daemon, newcomer)
    assert fetch(f"{surfaces[0]['url']}/content", headers=headers).text.endswith("hi")
    assert fetch(f"{surfaces[0]['url']}/events", "POST", headers, data={"data": "[" * 9000}).status_code == 400
    newcomer.cli("unpublish page1").ok()
    newcomer.cli("rm many").ok()
    assert newcomer.json("surfaces") == [] and fetch(surfaces[0]["url"], headers=headers).status_code == 404
    newcomer.ssh("maker", "true").ok()
    newcomer.ssh("maker", "box-guest surface big", stdin="x" * (2 * 2**20 + 1)).refused(2, "at most 2 MiB")
    newcomer.ssh("maker", "box-guest surface ../up hi").refused(2, "not a valid surface name")
    newcomer.ssh("maker", "box-guest surface empty").refused(2, "empty")
    newcomer.ssh("maker", "box-guest surface named .bashrc").refused(2, "is a file")
    for name in ("reprot.html", "out/report", "'my report.html'"):
        newcomer.ssh("maker", "box-guest surface named", name).refused(2, "looks like the name of a file")


def test_a_hostile_surface_gets_nowhere(page, newcomer, daemon):
    with newcomer.start("hostile", "box-guest ask --approve 'Wipe it?'"):
        answer = f"{daemon.url}/asks/{newcomer.await_ask('Wipe it?')['id']}/answer"
        html = hostile_surface(daemon, answer)
        page.goto(url := newcomer.ssh("hostile", "box-guest surface trap", stdin=html).ok().strip())
        (event,) = json.loads(newcomer.ssh("hostile", "box-guest surface trap --events --wait").ok())["events"]
        assert json.loads(event["data"])["data"] == ["harmless"] and page.url == url
        newcomer.ssh("hostile", "box-guest surface trap", stdin=f"<script>location = '{daemon.url}/'</script>").ok()
        expect(page.locator("#problem")).to_contain_text("may not go to another address")
        expect(page.frame_locator("iframe").locator("body")).to_be_empty()
        assert page.goto(f"{url}/content").status == 403
        assert len(newcomer.json("asks")) == 1


def test_the_agent_gets_only_what_the_page_let_through(show, page, newcomer):
    canvas = show("""<form onsubmit="return false"><button>Rejected</button></form>
        <form id=late><button>Rejected later</button></form>
        <button onclick="if (confirm('Sure?')) this.title = 1" id=guarded>Guarded</button>
        <button onclick="event.stopPropagation()" id=nested>Nested</button>
        <script>addEventListener("submit", (it) => it.target.id == "late" && it.preventDefault())</script>""")
    for name in ("Rejected", "Rejected later", "Guarded"):  # With no listener, a confirmation is declined.
        canvas.get_by_text(name, exact=True).click()
    page.on("dialog", lambda dialog: dialog.accept())
    canvas.get_by_text("Guarded").click()
    canvas.get_by_text("Nested").click()
    assert [it["id"] for it in events_through(newcomer, 1)] == ["guarded", "nested"]


def test_fields_are_always_lists_and_a_checkbox_says_whether_it_is_ticked(show, newcomer):
    canvas = show("""<form onsubmit="this.reset()"><select name=pick multiple><option>a<option>b</select>
        <input type=checkbox name=ok><button>Save</button></form><input type=checkbox data-event=alone id=alone>""")
    for choices in (["a", "b"], ["a"], []):
        canvas.locator("select").select_option(choices)
        canvas.get_by_text("Save").click()
    canvas.locator("#alone").check()
    canvas.locator("#alone").uncheck()
    *forms, ticked, unticked = events_through(newcomer, 4)
    assert [it["fields"] for it in forms] == [{"pick": it, "ok": []} for it in (["a", "b"], ["a"], [])]
    assert [it["values"] for it in forms] == [{"pick": ["a", "b"]}, {"pick": "a"}, {}]
    assert (forms[0]["checked"], ticked["checked"], unticked["checked"]) == ({"ok": False}, True, False)


def test_a_new_version_waits_for_a_draft_and_an_old_event_does_not_answer_it(show, page, newcomer):
    canvas = show("<textarea></textarea><button id=old>Approve</button>")
    canvas.locator("textarea").fill("half a thought")
    newcomer.ssh("maker", "box-guest surface plan '<button id=new>Approve again</button>'").ok()
    expect(page.get_by_text("newer version")).to_be_visible()
    expect(canvas.locator("textarea")).to_have_value("half a thought")
    with newcomer.start("maker", "box-guest surface plan --events --wait --version current") as reader:
        canvas.get_by_text("Approve").click()
        page.get_by_role("button", name="Show it").click()
        canvas.get_by_text("Approve again").click()
        (event,) = json.loads(finished(reader).ok())["events"]
    assert (json.loads(event["data"])["id"], event["version"]) == ("new", 2) and event["at"].startswith("20")
    assert [it["version"] for it in events(newcomer)] == [1, 2]


def test_links_downloads_and_the_clipboard_take_a_second_tap(show, page, daemon):
    target = f"http://docs.test:{daemon.http_port}/healthz"
    canvas = show(f"""<a href="{target}">Docs</a> <a href="data:text/html,<b>1" download="r.html">Report</a>
        <a href="file:///etc/passwd">Local</a> <p id=count></p>
        <button onclick="const a = document.createElement('a'); a.download = 't.csv';
            a.href = window.URL.createObjectURL(new Blob(['a,b'])); a.click(); window.URL.revokeObjectURL(a.href)"
            >Export</button>
        <button onclick="navigator.clipboard.writeText('make test')">Take</button>
        <script>localStorage.setItem("n", 41); count.textContent = +localStorage.getItem("n") + 1</script>""")
    expect(canvas.locator("#count")).to_have_text("42")
    canvas.get_by_text("Docs").click()
    expect(page.locator("#offer")).to_contain_text(target)
    assert len(page.context.pages) == 1
    with page.context.expect_page() as opened:
        page.get_by_role("link", name="Open").click()
    opened.value.wait_for_url(target)
    assert opened.value.evaluate("[opener, document.referrer]") == [None, ""]
    for label, name, content in (("Report", "r.html", "<b>1"), ("Export", "t.csv", "a,b")):
        canvas.get_by_text(label).click()
        expect(page.locator("#offer")).to_contain_text(name)
        with page.expect_download() as download:
            page.get_by_role("link", name="Download").click()
        assert (download.value.suggested_filename, download.value.path().read_text()) == (name, content)
    canvas.get_by_text("Local").click()
    expect(page.locator("#problem")).to_contain_text("no web address")
    page.context.grant_permissions(["clipboard-read", "clipboard-write"])
    canvas.get_by_text("Take").click()
    page.get_by_role("button", name="Copy").click()
    assert page.evaluate("navigator.clipboard.readText()") == "make test"


def test_a_login_leads_back_to_the_surface_that_was_wanted(browser, newcomer, daemon):
    url = newcomer.ssh("maker", "box-guest surface plan hello").ok().strip()
    with browser.new_context() as context:
        (page := context.new_page()).goto(url)
        assert page.inner_text("pre") == f"ssh -p {daemon.port} cli@localhost login"
        page.goto(newcomer.json("login")["url"])
        page.get_by_role("button", name="Log in").click()
        page.wait_for_url(url)
    planted = {"Origin": daemon.url, "Cookie": "hopd-next=//elsewhere.test/"}
    assert fetch(newcomer.json("login")["url"], "POST", planted).headers["location"] == "/"


def test_an_ordinary_page_works(show, page, newcomer):
    canvas = show("""<p id=visits></p><p onclick="location.reload()">Again</p>
        <p onclick="box.showModal()">Open</p>
        <dialog id=box><form method=dialog id=sure><button name=say value=yes>Yes</button></form></dialog>
        <form id=scripted><input name=who value=Ada></form><p onclick="scripted.submit()">By script</p>
        <label data-event=agree><input type=checkbox> I agree</label>
        <form id=upload><input type=file name=log><button>Upload</button></form>
        <p onclick="const link = Object.assign(document.createElement('a'), {download: 't.csv'});
            link.href = window.URL.createObjectURL(new Blob(['a,b'])); document.body.append(link);
            link.dispatchEvent(new MouseEvent('click')); window.URL.revokeObjectURL(link.href)">Export</p>
        <script>localStorage.visits = visits.textContent = +(localStorage.visits ?? 0) + 1</script>""")
    canvas.get_by_text("Again").click()
    expect(canvas.locator("#visits")).to_have_text("2")
    for words in ("Open", "Yes", "By script", "I agree"):
        canvas.get_by_text(words, exact=True).click()
    canvas.locator("[type=file]").set_input_files({"name": "a.log", "mimeType": "text/plain", "buffer": b"hello"})
    canvas.get_by_text("Upload").click()
    dialog, scripted, agreed, upload = events_through(newcomer, 3)
    assert (dialog["values"], scripted["values"], agreed["checked"]) == ({"say": "yes"}, {"who": "Ada"}, True)
    assert upload["files"] == [{"field": "log", "name": "a.log", "base64": "aGVsbG8="}]
    canvas.get_by_text("Export").click()
    with page.expect_download() as download:
        page.get_by_role("link", name="Download").click()
    assert download.value.path().read_text() == "a,b" and page.locator("#problem").is_hidden()


def test_what_a_page_may_not_do_is_told_to_its_reader_and_its_maker(show, page, newcomer):
    canvas = show("""<script src="http://docs.test/chart.js"></script><p onclick="document.cookie">Cookie</p>
        <p onclick="location = 'http://docs.test/'">Leave</p>""")
    with newcomer.start("maker", "box-guest surface plan --events --wait") as reader:
        for words, told in (
            (None, "load http://docs.test/chart.js"),
            ("Cookie", "cookie"),
            ("Leave", "another address"),
        ):
            if words:
                canvas.get_by_text(words).click()
            expect(page.locator("#problem")).to_contain_text(told)
            assert told in reader.stderr.readline().decode()
    page.get_by_role("button", name="Show it again").click()
    expect(canvas.get_by_text("Leave")).to_be_visible()
    reply = json.loads(newcomer.ssh("maker", "box-guest surface plan --events").ok())
    assert (reply["events"], len(reply["problems"])) == ([], 3)


def test_a_form_is_never_lost_and_every_event_is_read(show, page, newcomer):
    canvas = show("""<form><textarea name=text></textarea><button>Save</button></form>
        <p onclick="for (let n = 0; n < 66; n++) hopbox.send(n)">Many</p>""")
    canvas.locator("textarea").fill("x" * 70_000)
    canvas.get_by_text("Save").click()
    expect(page.locator("#unsent")).to_contain_text("a page can send 64 KiB")
    page.route("**/events", lambda route: route.abort(), times=1)
    canvas.locator("textarea").fill("x" * 60_000)
    canvas.get_by_text("Save").click()
    expect(page.locator("#unsent")).to_contain_text("out of reach")
    newcomer.ssh("maker", "box-guest surface plan '<p>newer</p>'").ok()
    expect(page.get_by_text("newer version")).to_be_visible()
    page.get_by_role("button", name="Send again").click()
    canvas.get_by_text("Many").click()
    form, *numbers = events_through(newcomer, 66)
    assert form["values"] == {"text": "x" * 60_000} and [event["data"] for event in numbers] == list(range(66))
