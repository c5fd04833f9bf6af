// Keeps a page current, and sends its forms without leaving it. Every page can be read and answered without this.
const all = (selector, within = document) => [...within.querySelectorAll(selector)];
const title = document.title;
const GONE = 4000;
const MOST_WAITING_EVENTS = 200;

function refreshLabels() {
  for (const time of all("time")) {
    const moment = new Date(time.dateTime);
    const minutes = Math.floor((Date.now() - moment) / 60000);
    const [count, unit] = minutes < 60 ? [minutes, "m"] : minutes < 1440 ? [minutes / 60, "h"] : [minutes / 1440, "d"];
    time.textContent = minutes < 1 ? "just now" : `${Math.floor(count)}${unit} ago`;
    time.title = moment.toLocaleString();
  }
  const waiting = Number(document.querySelector("[data-waiting]")?.dataset.waiting);
  document.title = waiting ? `(${waiting}) ${title}` : title;
}

// What a person has opened, typed or focused outlasts the item's replacement.
function refill(item, html) {
  const controls = "a, button, summary, textarea";
  const open = all("details", item).map((it) => it.open);
  const typed = item.querySelector("textarea")?.value;
  const focused = all(controls, item).indexOf(document.activeElement);
  item.innerHTML = html;
  all("details", item).forEach((it, place) => (it.open = open[place] ?? it.open));
  if (typed) all("textarea", item).forEach((it) => (it.value = typed));
  all(controls, item)[focused]?.focus({ preventScroll: true });
}

// A draft is never taken away, even when there is nothing to send it to any more.
function retire(item) {
  if (!item.querySelector("textarea")?.value) return item.remove();
  item.querySelector(".fault").textContent = "this can no longer be sent; clear the text to close it";
  item.oninput = () => retire(item);
}

function update(region, items) {
  const wanted = new Set(items.map(([key]) => key));
  all(":scope > *", region).filter((it) => !wanted.has(it.dataset.key)).forEach(retire);
  const present = new Map([...region.children].map((it) => [it.dataset.key, it]));
  let previous = null;
  items.forEach(([key, version, html]) => {
    const item = present.get(key) ?? document.createElement("div");
    if (html !== null) refill(item, html);
    Object.assign(item.dataset, { key, version });
    item.oninput = null;
    // Moving an item would take its focus, so only one that is new or out of order is moved.
    const follows = previous?.compareDocumentPosition(item) === Node.DOCUMENT_POSITION_FOLLOWING;
    if (!previous && !item.isConnected) region.prepend(item);
    else if (previous && !follows) previous.after(item);
    previous = item;
  });
}

// A question that slides under the pointer must not take a click that was meant for another.
function holdMovedAsks(change) {
  const top = (ask) => Math.round(ask.getBoundingClientRect().top);
  const before = new Map(all(".ask").map((ask) => [ask, top(ask)]));
  change();
  for (const ask of all(".ask").filter((it) => before.get(it) !== top(it))) {
    ask.classList.add("moved");
    clearTimeout(ask.settling);
    ask.settling = setTimeout(() => ask.classList.remove("moved"), 500);
  }
}

function follow(pause = 500) {
  const socket = new WebSocket(location.href.replace(/^http/, "ws").replace(/#.*/, ""));
  const offline = document.getElementById("offline");
  socket.onopen = () => {
    socket.send(all("[data-version]").map((it) => it.dataset.version).join(" "));
    offline.hidden = true;
    pause = 500;
  };
  socket.onmessage = ({ data }) => {
    const regions = Object.entries(JSON.parse(data));
    const end = regions.some(([, items]) => items.some((it) => it[2] !== null)) && document.getElementById("end");
    const atTheEnd = end && Math.abs(end.getBoundingClientRect().top - innerHeight) < 120;
    holdMovedAsks(() => {
      for (const [name, items] of regions) update(document.getElementById(name), items);
      refreshLabels();
      if (atTheEnd) end.scrollIntoView({ block: "nearest" });
    });
  };
  socket.onclose = ({ code }) => {
    if (code === GONE) return location.reload();
    offline.hidden = false;
    setTimeout(() => follow(Math.min(2 * pause, 10000)), pause);
  };
}

// Returns what went wrong, if anything.
async function post(address, body) {
  try {
    const reply = await fetch(address, { method: "POST", body, headers: { Accept: "application/json" } });
    const { error } = await reply.json();
    return error ? `${error.message} — ${error.hint}` : "";
  } catch {
    return "the daemon is out of reach — try again";
  }
}

addEventListener("submit", async (event) => {
  const form = event.target;
  if (!("quiet" in form.dataset)) return;
  event.preventDefault();
  if (form.ariaBusy || (form.dataset.confirm && !confirm(form.dataset.confirm))) return;
  const body = new URLSearchParams(new FormData(form, event.submitter));
  const item = form.parentElement;
  const write = (text) => all("textarea", item).forEach((it) => (it.value ||= text));
  form.ariaBusy = "true";
  form.reset();
  const fault = await post(form.action, body);
  form.ariaBusy = null;
  if (fault) write(body.get("text"));
  if (fault && !item.isConnected) alert(`${fault}\n\n${body.get("text") ?? ""}`);
  all(".fault", item).forEach((it) => (it.textContent = fault));
});

addEventListener("keydown", (event) => {
  if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) event.target.form?.requestSubmit();
  const search = document.querySelector("input[type=search]");
  if (event.key === "/" && search && !event.target.form) {
    event.preventDefault();
    search.focus();
  }
});

// A surface may say anything, so all that it can do from here is add to its own events, in order and at a bounded pace.
let sending = Promise.resolve();
let waitingEvents = 0;
addEventListener("message", ({ source, data }) => {
  const canvas = document.querySelector("iframe[data-events]");
  if (!canvas || source !== canvas.contentWindow || typeof data !== "string") return;
  const fault = document.querySelector(".fault");
  if (waitingEvents >= MOST_WAITING_EVENTS) {
    fault.textContent = "this page sends events too fast, and some were dropped";
    return;
  }
  waitingEvents++;
  sending = sending.then(async () => {
    fault.textContent = (await post(canvas.dataset.events, new URLSearchParams({ data }))) || fault.textContent;
    await new Promise((done) => setTimeout(done, 100));
    waitingEvents--;
  });
});

refreshLabels();
setInterval(refreshLabels, 20000);
if (document.querySelector("[data-region]")) follow();
if (document.querySelector("#talk .ending.working, #talk ~ #asks .ask, #turn [action$=turns]")) {
  document.getElementById("end").scrollIntoView({ block: "nearest" });
}
