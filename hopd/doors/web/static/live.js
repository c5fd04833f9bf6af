// Keeps a page current. The daemon sends the items that have changed, and "page-changed" is fired once they are in.
import { all, formsUnderWay, holdTaps } from "./page.js";

const title = document.title;
// The daemon closes the socket with this code when the page can no longer be shown. Reloading then shows why.
const GONE = 4000;
const CONTROLS = "a, button, summary, textarea, input";
const TEXT_FIELDS = "textarea:not(.comment), input:not([type])";
// The daemon sends something every five seconds, so a longer silence means that it has hung, or the line is dead.
const LONGEST_SILENCE = 12000;

function shortDuration(minutes) {
  if (minutes < 60) return `${Math.floor(minutes)}m`;
  if (minutes < 1440) return `${Math.floor(minutes / 60)}h`;
  return `${Math.floor(minutes / 1440)}d`;
}

function relativeTime(moment) {
  const minutes = Math.abs(Date.now() - moment) / 60000;
  const isToCome = moment - Date.now() > 5000;
  if (minutes < 1) return isToCome ? "in under 1m" : "just now";
  return isToCome ? `in ${shortDuration(minutes)}` : `${shortDuration(minutes)} ago`;
}

// Rewrites each time relative to now, and puts the count of what waits for the reader in the page's title.
function refreshLabels() {
  for (const time of all("time")) {
    const moment = new Date(time.dateTime);
    time.textContent = relativeTime(moment);
    time.title = moment.toLocaleString();
  }
  const waiting = Number(document.querySelector("[data-waiting]")?.dataset.waiting);
  document.title = waiting ? `(${waiting}) ${title}` : title;
}

// Replaces an item's HTML, and keeps what a person has opened, typed or focused in it.
function refill(item, html) {
  const wasOpen = all("details", item).map((details) => details.open);
  const typed = all(TEXT_FIELDS, item).map((field) => field.value);
  const ticked = new Set(all(":checked[type=checkbox]", item).map((box) => box.name));
  const focusedIndex = all(CONTROLS, item).indexOf(document.activeElement);
  const draft = all("textarea[data-draft]", item).find((field) => field.value && !field.form?.ariaBusy);
  item.innerHTML = html;
  if (draft && !item.querySelector("textarea")) item.append(draft); // Its question has closed, but the words are kept.
  all("details", item).forEach((details, index) => (details.open = wasOpen[index] ?? details.open));
  all(TEXT_FIELDS, item).forEach((field, index) => (field.value = typed[index] ?? field.value));
  all("[type=checkbox]", item).forEach((box) => (box.checked = ticked.has(box.name)));
  // A button in the same place may now be another, which the next key must not press.
  const control = all(CONTROLS, item)[focusedIndex];
  if (item.querySelector(".danger")) holdTaps(item);
  if (control && !control.matches("button")) control.focus({ preventScroll: true });
}

// Removes an item that the page no longer has. A draft is never taken away, even when there is nothing to send it to
// any more, so an item that holds one stays until its text is cleared.
function retire(item) {
  const form = item.querySelector("form");
  if (!form?.querySelector("textarea")?.value) return item.remove();
  if (!form.ariaBusy) form.querySelector(".fault").textContent = "this cannot be sent now; clear the text to close it";
  item.dataset.retired = "";
  item.oninput = () => retire(item);
}

// Removes each retired item whose draft another form has taken up, so that the draft is in one place.
function dropDoubles() {
  for (const retired of all("[data-retired]")) {
    const field = retired.querySelector("[data-draft]");
    const heir = all("[data-draft]").find((other) => other.dataset.draft === field?.dataset.draft && !other.closest("[data-retired]"));
    if (!heir || field.form.ariaBusy || field.form.elements.attach?.value) continue;
    heir.value = field.value;
    if (document.activeElement === field) heir.focus({ preventScroll: true });
    retired.remove();
  }
}

// Makes a region hold these items, in this order. Each is [key, version, html], where html is null if it is unchanged.
function update(region, items) {
  const wanted = new Set(items.map(([key]) => key));
  all(":scope > *", region).filter((item) => !wanted.has(item.dataset.key)).forEach(retire);
  const present = new Map([...region.children].map((item) => [item.dataset.key, item]));
  let previous = null;
  items.forEach(([key, version, html]) => {
    const item = present.get(key) ?? document.createElement("div");
    if (html !== null) {
      // A listener may cancel this event, and make the replacement later itself.
      const detail = { item, version, replace: () => refill(item, html) };
      const replacement = new CustomEvent("replace", { cancelable: true, detail });
      if (region.dispatchEvent(replacement)) refill(item, html);
    }
    Object.assign(item.dataset, { key, version });
    delete item.dataset.retired;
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
  if (!regions.length) return;
  const hasNewHtml = regions.some(([, items]) => items.some(([, , html]) => html !== null));
  const end = hasNewHtml ? document.getElementById("end") : null;
  const wasAtTheEnd = end && scrollY > 0 && Math.abs(end.getBoundingClientRect().top - innerHeight) < 120;
  const topOf = (ask) => Math.round(ask.getBoundingClientRect().top);
  const topsBefore = new Map(all(".ask").map((ask) => [ask, topOf(ask)]));
  for (const [name, items] of regions) update(document.getElementById(name), items);
  dropDoubles();
  dispatchEvent(new Event("page-changed"));
  if (wasAtTheEnd) end.scrollIntoView({ block: "nearest" });
  all(".ask").filter((ask) => topsBefore.get(ask) !== topOf(ask)).forEach(holdTaps);
}

// A form that removes the page's own box goes on to another page, and must not be overtaken by the reload.
function reloadOnceSettled() {
  if (formsUnderWay.size) setTimeout(reloadOnceSettled, 200);
  else location.reload();
}

// While the page waits to reconnect, this is a function that does so at once.
let reconnect = null;

// Opens the page's WebSocket. If that closes, it is opened again after `pause` ms, which doubles with each failure.
export function follow(pause = 500) {
  const socket = new WebSocket(location.href.replace(/^http/, "ws").replace(/#.*/, ""));
  const offline = document.getElementById("offline");
  let watchdog;
  const expectNews = () => {
    clearTimeout(watchdog);
    watchdog = setTimeout(giveUp, LONGEST_SILENCE);
  };
  // Closing waits for the other end, which may be what has hung.
  const giveUp = () => {
    const { onclose } = socket;
    socket.onopen = socket.onmessage = socket.onclose = null;
    socket.close();
    onclose({});
  };
  expectNews();
  socket.onopen = () => {
    socket.send(all("[data-version]").map((item) => item.dataset.version).join(" "));
    offline.hidden = true;
    pause = 500;
    expectNews();
    dispatchEvent(new Event("connected"));
  };
  socket.onmessage = (message) => {
    expectNews();
    receive(message);
  };
  socket.onclose = ({ code }) => {
    clearTimeout(watchdog);
    if (code === GONE) return reloadOnceSettled();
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
