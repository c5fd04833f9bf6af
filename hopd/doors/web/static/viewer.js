// The viewer of a surface. A surface may say anything, so all that it can do from here is add to its own events, at a
// bounded pace, and make an offer, which nothing comes of until its reader taps it.
import { OUT_OF_REACH, element, holdTaps, post, tell } from "./page.js";

const MOST_WAITING_EVENTS = 200;
const LARGEST_DOWNLOAD = 32 * 2 ** 20;
const MOST_PROBLEMS = 20;
const frame = () => document.querySelector("#canvas iframe");
// The events that the daemon does not have yet, oldest first. One that has failed holds up the rest.
const unsent = [];
const problems = new Set();
let isInUse = false;
let showTheNewer = null;
let lastRefusalAt = 0;
let isOnlySending = false; // Whether the newer version waits for nothing but the unsent events.

function sendEvent({ dataset }, data) {
  if (!dataset.surface) return;
  if (unsent.length >= MOST_WAITING_EVENTS) return tell("this page sends events too fast, and some were dropped", true);
  const once = crypto.getRandomValues(new Uint32Array(4)).join("-");
  unsent.push({ address: `${dataset.surface}/events`, body: new URLSearchParams({ data, version: dataset.shown, once }) });
  if (unsent.length === 1) sendTheUnsent();
}

async function sendTheUnsent() {
  while (unsent.length) {
    const { fault } = await post(unsent[0].address, unsent[0].body);
    if (fault) {
      isInUse = true; // What was typed may now be only in the page.
      const isForGood = fault !== OUT_OF_REACH;
      const control = element("button", { textContent: isForGood ? "Close" : "Send again" });
      offer("unsent", `Not sent: ${fault}`, control);
      if (!isForGood) return control.addEventListener("click", sendTheUnsent, { once: true });
      lastRefusalAt = Date.now();
      reportToTheAgent(`send this: ${fault}`);
    } else if (Date.now() - lastRefusalAt > 1000) {
      tell("Sent"); // One tap can make several events, and this must not be said of the one that was refused.
    }
    await new Promise((done) => setTimeout(done, 100));
    unsent.shift();
  }
  if (isOnlySending && !isInUse) showTheNewer?.();
}

function reportToTheAgent(text) {
  const { surface, shown } = frame().dataset;
  if (!surface || problems.has(`${shown} ${text}`) || problems.size >= MOST_PROBLEMS) return;
  problems.add(`${shown} ${text}`);
  post(`${surface}/problems`, new URLSearchParams({ text, version: shown }));
}

// Tells the reader, and the page's maker, of something that the page may not do.
function showProblem(attempt, control = element("button", { textContent: "Close" })) {
  offer("problem", `This page may not ${plain(attempt)}.`, control);
  reportToTheAgent(attempt);
}

let reloading;

// Loads the page again, or its newer version if there is one. The pause bounds a page that only ever reloads.
function reload() {
  clearTimeout(reloading);
  reloading = setTimeout(() => {
    isInUse = false;
    if (showTheNewer) showTheNewer();
    else frame().contentWindow.location.replace(frame().src);
  }, 300);
}

function sayThatItLeft() {
  showProblem("go to another address; use a link", element("button", { textContent: "Show it again", onclick: reload }));
}

addEventListener("securitypolicyviolation", ({ effectiveDirective }) => {
  if (effectiveDirective === "frame-src" && frame()) sayThatItLeft();
});

// Shows the bar with this id, with some words and a control for the reader to tap.
function offer(id, words, control) {
  const bar = document.getElementById(id);
  const close = element("button", { textContent: "✕", ariaLabel: "Close", className: "quiet" });
  const hideSoon = () => setTimeout(() => (bar.hidden = true));
  control.addEventListener("click", hideSoon);
  close.addEventListener("click", hideSoon);
  bar.replaceChildren(element("span", { textContent: words }), control);
  if (id === "offer") bar.append(close);
  bar.hidden = false;
  holdTaps(bar);
}

// Replaces the characters that are invisible, or that change the direction of the text, with visible signs.
const plain = (text) => text.replace(/[\p{Cf}\p{Cc}]/gu, (character) => (character === "\n" ? "⏎" : "�"));

function offerLink(address) {
  const url = URL.canParse(address) ? new URL(address) : null;
  if (!["http:", "https:", "mailto:"].includes(url?.protocol)) return showProblem(`link to ${address.slice(0, 100)}, which is no web address`);
  url.username = url.password = "";
  const link = { href: url.href, target: "_blank", rel: "noopener noreferrer" };
  offer("offer", url.href, element("a", { ...link, className: "button", textContent: "Open" }));
}

let downloadUrl = "";

function offerDownload(file, name) {
  if (file.size > LARGEST_DOWNLOAD) return showProblem("offer a download of over 32 MiB");
  URL.revokeObjectURL(downloadUrl);
  // This URL has the dashboard's origin, so its type must be one that no browser shows.
  downloadUrl = URL.createObjectURL(new Blob([file], { type: "application/octet-stream" }));
  const link = { href: downloadUrl, download: plain(name).slice(0, 100) || "download" };
  const words = `${link.download} (${file.size.toLocaleString()} bytes)`;
  offer("offer", words, element("a", { ...link, className: "button", textContent: "Download" }));
}

function offerCopy(text) {
  const onclick = async () => {
    try {
      await navigator.clipboard.writeText(text);
      tell("Copied");
    } catch {
      tell("the browser did not allow the text to be copied", true);
    }
  };
  offer("offer", plain(text), element("button", { textContent: "Copy", onclick }));
}

addEventListener("message", ({ source, data }) => {
  const canvas = frame();
  if (!canvas || source !== canvas.contentWindow) return;
  if (typeof data === "string") sendEvent(canvas, data);
  else if (data?.hello) source.postMessage("ready", "*");
  else if (typeof data?.link === "string") offerLink(data.link.slice(0, 8000));
  else if (typeof data?.copy === "string") offerCopy(data.copy.slice(0, 100000));
  else if (data?.file instanceof Blob) offerDownload(data.file, String(data.name));
  else if (typeof data?.problem === "string") showProblem(data.problem.slice(0, 300));
  else if (data?.reload) reload();
  else if (data?.left) sayThatItLeft();
  else isInUse = data?.isInUse === true;
});

frame()?.contentWindow.postMessage("ready", "*");

// A newer version of a surface that is in use is offered, rather than shown at once.
document.getElementById("canvas")?.addEventListener("replace", (event) => {
  showTheNewer = () => {
    showTheNewer = null;
    isInUse = false;
    problems.clear();
    for (const id of ["newer", "problem"]) document.getElementById(id).hidden = true;
    event.detail.replace();
  };
  event.preventDefault();
  if (!isInUse && !unsent.length) return showTheNewer();
  isOnlySending = !isInUse;
  const control = element("button", { textContent: "Show it", onclick: showTheNewer });
  offer("newer", "There is a newer version of this page.", control);
});
