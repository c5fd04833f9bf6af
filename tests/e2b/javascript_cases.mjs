// E2B's JavaScript SDK. tests/system/test_e2b.py runs these, in a namespace with no way out.
import assert from "node:assert/strict";
import { randomUUID } from "node:crypto";
import { createRequire } from "node:module";
import { after, test } from "node:test";
import { setTimeout as sleep } from "node:timers/promises";

// Without its URL the SDK would dial E2B's own hosts.
assert.match(process.env.E2B_API_URL, /^http:\/\/localhost:/);
const e2b = createRequire(`${process.env.PROJECT}/`)("e2b");
const { Sandbox } = e2b;

const box = await Sandbox.create({ timeoutMs: 3_600_000, envs: { SHARED: "by all" } });
after(() => box.kill());
const out = async (it, command, options) => (await it.commands.run(command, options)).stdout.trim();

async function create(t, ...given) {
  const made = await Sandbox.create(...given);
  t.after(() => made.kill());
  return made;
}

async function eventually(probe) {
  for (let round = 0; round < 2400 && !(await probe()); round++) await sleep(100);
  assert.ok(await probe());
}

test("commands", async () => {
  assert.equal(await out(box, "whoami; pwd; echo $SHARED $OWN", { envs: { OWN: "é" } }), "user\n/home/user\nby all é");
  assert.equal(await out(box, "whoami; pwd", { user: "root", cwd: "/tmp" }), "root\n/tmp");
  assert.equal((await out(box, "seq 300000")).length, 1988894);
  await assert.rejects(box.commands.run("echo why >&2; exit 7"), { exitCode: 7, stderr: "why\n" });
  await assert.rejects(box.commands.run("sleep 600", { timeoutMs: 500 }), e2b.TimeoutError);
  await assert.rejects(box.commands.run("true", { cwd: "/missing" }), e2b.InvalidArgumentError);
  await assert.rejects(box.commands.run("true", { user: "nobody-here" }), e2b.AuthenticationError);
});

test("a process outlives its request, and is listed, rejoined, fed and killed", async () => {
  const first = await box.commands.run("tac", { background: true, stdin: true });
  await first.disconnect();
  const again = await Sandbox.connect(box.sandboxId);
  assert.equal((await again.commands.list()).find((it) => it.pid === first.pid).args.at(-1), "tac");
  const rejoined = await again.commands.connect(first.pid);
  await again.commands.sendStdin(first.pid, "one\ntwo\n");
  await again.commands.closeStdin(first.pid);
  assert.equal((await rejoined.wait()).stdout, "two\none\n");
  await assert.rejects(again.commands.connect(first.pid), e2b.NotFoundError);
  const sleeper = await box.commands.run("sleep 600", { background: true });
  assert.ok(await sleeper.kill());
  await assert.rejects(sleeper.wait(), e2b.CommandExitError);
  assert.equal(await box.commands.kill(sleeper.pid), false);
});

test("a terminal", async () => {
  let shown = "";
  const onData = (data) => void (shown += Buffer.from(data));
  const first = await box.pty.create({ cols: 80, rows: 24, onData });
  await first.disconnect();
  const rejoined = await box.pty.connect(first.pid, { onData });
  await box.pty.resize(first.pid, { cols: 132, rows: 50 });
  await box.pty.sendInput(first.pid, Buffer.from("stty size; exit\n"));
  assert.equal((await rejoined.wait()).exitCode, 0);
  assert.match(shown, /50 132/);
  assert.ok(await box.pty.kill((await box.pty.create({ cols: 1, rows: 1, onData })).pid));
});

test("files", async () => {
  const bytes = Uint8Array.from({ length: 3_000_000 }, (_, at) => at % 251);
  for (const [data, options] of [[bytes.buffer], [new Blob([bytes]).stream()], [new Blob([bytes]), { gzip: true }]]) {
    assert.equal((await box.files.write("js/a ü", data, options)).path, "/home/user/js/a ü");
    assert.ok(Buffer.from(await box.files.read("js/a ü", { format: "bytes" })).equals(bytes));
  }
  const streamed = await new Response(await box.files.read("js/a ü", { format: "stream" })).arrayBuffer();
  assert.equal(streamed.byteLength, bytes.length);
  await box.files.writeFiles([{ path: "js/empty", data: "" }, { path: 'js/sub/"é"', data: "é" }]);
  assert.deepEqual([await box.files.read("js/empty"), await box.files.read('js/sub/"é"')], ["", "é"]);
  assert.deepEqual((await box.files.list("js", { depth: 2 })).map((it) => it.name), ["a ü", "empty", "sub", '"é"']);
  const info = await box.files.getInfo('js/sub/"é"');
  assert.deepEqual([info.size, info.type, info.owner, info.mode], [2, e2b.FileType.FILE, "user", 0o644]);
  assert.equal((await box.files.rename("js/empty", "js/new/name")).path, "/home/user/js/new/name");
  assert.deepEqual([await box.files.makeDir("js/made"), await box.files.makeDir("js/made")], [true, false]);
  await box.files.remove("js");
  assert.equal(await box.files.exists("js"), false);
  for (const method of ["read", "getInfo", "list"]) await assert.rejects(box.files[method]("js"), e2b.FileNotFoundError);
});

test("watching", async () => {
  const seen = [];
  await box.files.makeDir("watched");
  const handle = await box.files.watchDir("watched", (it) => void seen.push(`${it.type} ${it.name}`), { recursive: true });
  await box.files.write("watched/sub/file", "text");
  await eventually(() => seen.includes("write sub/file"));
  await handle.stop();
});

test("signed URLs and ports", async () => {
  const body = new FormData();
  body.append("file", new Blob(["signed"]), "ignored");
  assert.ok((await fetch(await box.uploadUrl("a b+c", { useSignatureExpiration: 600 }), { method: "POST", body })).ok);
  assert.equal(await (await fetch(await box.downloadUrl("a b+c"))).text(), "signed");
  assert.equal((await fetch(await box.downloadUrl("a b+c", { useSignatureExpiration: -5 }))).status, 401);
  assert.equal(box.getHost(80), `80-${box.sandboxId}.localhost:${new URL(process.env.E2B_API_URL).port}`);
});

test("info, metrics, lists and timeouts", async (t) => {
  const metadata = { "a key": `ü&=%20+${randomUUID()}` };
  const made = [await create(t, { metadata }), await create(t, "base", { metadata })];
  assert.deepEqual((await made[0].getInfo()).metadata, metadata);
  assert.ok((await box.getMetrics()).at(-1).memUsed > 0);
  const pages = Sandbox.list({ query: { metadata, state: ["running", "paused"] }, limit: 1 });
  for (const it of made.toReversed()) assert.deepEqual((await pages.nextItems()).map((it) => it.sandboxId), [it.sandboxId]);
  assert.equal(pages.hasNext, false);
  await made[0].setTimeout(1000);
  await eventually(async () => !(await made[0].isRunning()));
  await assert.rejects(made[0].getInfo(), e2b.SandboxNotFoundError);
  await assert.rejects(made[0].commands.run("true"), e2b.SandboxNotFoundError);
  assert.deepEqual([await made[0].kill(), await made[1].kill()], [false, true]);
});

test("pause, resume, fork and snapshots", async (t) => {
  const source = await create(t);
  await source.files.write("file", "kept");
  assert.deepEqual([await source.pause(), await source.pause(), await source.isRunning()], [true, false, false]);
  assert.equal(await (await Sandbox.connect(source.sandboxId)).files.read("file"), "kept");
  const [copy] = await source.fork();
  assert.deepEqual([await copy.files.read("file"), await copy.kill()], ["kept", true]);
  const { snapshotId } = await source.createSnapshot();
  assert.deepEqual((await source.listSnapshots().nextItems()).map((it) => it.snapshotId), [snapshotId]);
  assert.equal(await (await create(t, snapshotId)).files.read("file"), "kept");
  assert.deepEqual([await Sandbox.deleteSnapshot(snapshotId), await Sandbox.deleteSnapshot(snapshotId)], [true, false]);
});

test("network rules", async (t) => {
  const reach = "for host in site other; do curl -sfo /dev/null http://$host.test/ && echo $host; done; true";
  const it = await create(t, { network: { denyOut: [e2b.ALL_TRAFFIC], allowOut: ["site.test"] } });
  assert.equal(await out(it, reach), "site");
  await it.updateNetwork({ allowInternetAccess: false });
  assert.equal(await out(it, reach), "");
});

test("refusals", async () => {
  await assert.rejects(Sandbox.create("missing"), /image build/);
  await assert.rejects(Sandbox.create({ apiKey: `e2b_${"0".repeat(40)}` }), e2b.AuthenticationError);
  await assert.rejects(e2b.Template.build(e2b.Template().fromBaseImage(), "mine"), /image build/);
  await assert.rejects(e2b.Volume.create("data"), /\/wrk/);
});
