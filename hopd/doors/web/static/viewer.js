// The viewer of a surface. A surface may say anything, so all that it can do from here is add to its own events, at a
// bounded pace, and make an offer, which nothing comes of until its reader taps it.
import { element, holdTaps, post, tell } from "./page.js";

const MOST_WAITING_EVENTS = 200;
const LARGEST_DOWNLOAD = 32 * 2 ** 20;
let sending = Promise.resolve();
let waitingEvents = 0;
let isInUse = false;

function sendEvent(canvas, data) {
  if (waitingEvents >= MOST_WAITING_EVENTS) return tell("this page sends events too fast, and some were dropped", true);
  waitingEvents++;
  sending = sending.then(async () => {
    const { fault } = await post(canvas.dataset.events, new URLSearchParams({ data, version: canvas.dataset.shown }));
    tell(fault ?? "Sent", Boolean(fault));
    await new Promise((done) => setTimeout(done, 100));
    waitingEvents--;
  });
}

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
  if (!["http:", "https:", "mailto:"].includes(url?.protocol)) return tell("this page's link is no web address", true);
  url.username = url.password = "";
  const link = { href: url.href, target: "_blank", rel: "noopener noreferrer" };
  offer("offer", url.href, element("a", { ...link, className: "button", textContent: "Open" }));
}

let downloadUrl = "";

function offerDownload(file, name) {
  if (file.size > LARGEST_DOWNLOAD) return tell("a download from a surface is at most 32 MiB", true);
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
  const canvas = document.querySelector("iframe[data-events]");
  if (!canvas || source !== canvas.contentWindow) return;
  if (typeof data === "string") sendEvent(canvas, data);
  else if (data?.hello) source.postMessage("ready", "*");
  else if (typeof data?.link === "string") offerLink(data.link.slice(0, 8000));
  else if (typeof data?.copy === "string") offerCopy(data.copy.slice(0, 100000));
  else if (data?.file instanceof Blob) offerDownload(data.file, String(data.name));
  else isInUse = data?.isInUse === true;
});

document.querySelector("iframe[data-events]")?.contentWindow.postMessage("ready", "*");

// A newer version of a surface that is in use is offered, rather than shown at once.
document.getElementById("canvas")?.addEventListener("replace", (event) => {
  document.getElementById("newer").hidden = true;
  if (!isInUse) return;
  event.preventDefault();
  const onclick = () => {
    isInUse = false;
    event.detail();
  };
  offer("newer", "There is a newer version of this page.", element("button", { textContent: "Show it", onclick }));
});
