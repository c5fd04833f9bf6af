// Keeps a page current. The daemon sends the items that have changed, and "page-changed" is fired once they are in.
import { all, holdTaps } from "./page.js";

const title = document.title;
const GONE = 4000;

function refreshLabels() {
  for (const time of all("time")) {
    const moment = new Date(time.dateTime);
    const minutes = Math.abs(Date.now() - moment) / 60000;
    const [count, unit] = minutes < 60 ? [minutes, "m"] : minutes < 1440 ? [minutes / 60, "h"] : [minutes / 1440, "d"];
    const isToCome = moment - Date.now() > 5000;
    const span = `${Math.floor(count)}${unit}`;
    time.textContent = isToCome ? `in ${minutes < 1 ? "under 1m" : span}` : minutes < 1 ? "just now" : `${span} ago`;
    time.title = moment.toLocaleString();
  }
  const waiting = Number(document.querySelector("[data-waiting]")?.dataset.waiting);
  document.title = waiting ? `(${waiting}) ${title}` : title;
}

// What a person has opened, typed or focused outlasts the item's replacement.
function refill(item, html) {
  const [controls, fields] = ["a, button, summary, textarea, input", "textarea, input:not([type])"];
  const open = all("details", item).map((it) => it.open);
  const typed = all(fields, item).map((it) => it.value);
  const focused = all(controls, item).indexOf(document.activeElement);
  const draft = all("textarea[data-draft]", item).find((it) => it.value && !it.form?.ariaBusy);
  item.innerHTML = html;
  if (draft && !item.querySelector("textarea")) item.append(draft); // Its question has closed, but the words are kept.
  all("details", item).forEach((it, place) => (it.open = open[place] ?? it.open));
  all(fields, item).forEach((it, place) => (it.value = typed[place] ?? it.value));
  // A button in the same place may now be another, which the next key must not press.
  const next = all(controls, item)[focused];
  if (next && !next.matches("button")) next.focus({ preventScroll: true });
}

// A draft is never taken away, even when there is nothing to send it to any more.
function retire(item) {
  const form = item.querySelector("form");
  if (!form?.querySelector("textarea")?.value) return item.remove();
  if (!form.ariaBusy) form.querySelector(".fault").textContent = "this cannot be sent now; clear the text to close it";
  item.oninput = () => retire(item);
}

function update(region, items) {
  const wanted = new Set(items.map(([key]) => key));
  all(":scope > *", region).filter((it) => !wanted.has(it.dataset.key)).forEach(retire);
  const present = new Map([...region.children].map((it) => [it.dataset.key, it]));
  let previous = null;
  items.forEach(([key, version, html]) => {
    const item = present.get(key) ?? document.createElement("div");
    const replacement = new CustomEvent("replace", { cancelable: true, detail: () => refill(item, html) });
    if (html !== null && region.dispatchEvent(replacement)) refill(item, html);
    Object.assign(item.dataset, { key, version });
    item.oninput = null;
    // Moving an item would take its focus, so only one that is new or out of order is moved.
    const follows = previous?.compareDocumentPosition(item) === Node.DOCUMENT_POSITION_FOLLOWING;
    if (!previous && !item.isConnected) region.prepend(item);
    else if (previous && !follows) previous.after(item);
    previous = item;
  });
}

function receive({ data }) {
  const regions = Object.entries(JSON.parse(data));
  const end = regions.some(([, items]) => items.some((it) => it[2] !== null)) && document.getElementById("end");
  const atTheEnd = end && scrollY > 0 && Math.abs(end.getBoundingClientRect().top - innerHeight) < 120;
  const top = (ask) => Math.round(ask.getBoundingClientRect().top);
  const before = new Map(all(".ask").map((ask) => [ask, top(ask)]));
  for (const [name, items] of regions) update(document.getElementById(name), items);
  dispatchEvent(new Event("page-changed"));
  if (atTheEnd) end.scrollIntoView({ block: "nearest" });
  all(".ask").filter((it) => before.get(it) !== top(it)).forEach(holdTaps);
}

let reconnect = null;

export function follow(pause = 500) {
  const socket = new WebSocket(location.href.replace(/^http/, "ws").replace(/#.*/, ""));
  const offline = document.getElementById("offline");
  socket.onopen = () => {
    socket.send(all("[data-version]").map((it) => it.dataset.version).join(" "));
    offline.hidden = true;
    pause = 500;
    dispatchEvent(new Event("connected"));
  };
  socket.onmessage = receive;
  socket.onclose = ({ code }) => {
    if (code === GONE) return location.reload();
    offline.hidden = false;
    const timer = setTimeout(() => reconnect(), pause);
    reconnect = () => {
      clearTimeout(timer);
      reconnect = null;
      follow(Math.min(2 * pause, 10000));
    };
  };
}

for (const name of ["online", "visibilitychange"]) addEventListener(name, () => reconnect?.());
addEventListener("page-changed", refreshLabels);
setInterval(refreshLabels, 20000);
