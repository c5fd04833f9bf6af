// What the other scripts share: finding elements, telling the reader something, and posting to the daemon.
export const all = (selector, within = document) => [...within.querySelectorAll(selector)];
export const element = (tag, properties) => Object.assign(document.createElement(tag), properties);
export const OUT_OF_REACH = "hopd is out of reach — send it again when you are back online";

// The forms that are waiting for their reply, or are leading to another page. A reload would cut that short.
export const formsUnderWay = new Set();
addEventListener("pageshow", () => formsUnderWay.clear());

const toast = document.getElementById("toast");
let toastTimer;

// Shows a message for a few seconds.
export function tell(words, isFault = false) {
  Object.assign(toast, { textContent: words, className: isFault ? "sentence bad" : "sentence" });
  clearTimeout(toastTimer);
  toastTimer = setTimeout(() => (toast.textContent = ""), isFault ? 10000 : 3000);
}

// Makes an element ignore taps for a moment. One that has just appeared or moved must not take a tap that was meant for
// something else.
export function holdTaps(target) {
  target.classList.add("moved");
  clearTimeout(target.holdTimer);
  target.holdTimer = setTimeout(() => target.classList.remove("moved"), 500);
}

function inWords({ message, hint, detail }) {
  return [[message, hint].filter(Boolean).join(" — "), detail].filter(Boolean).join("\n");
}

// Posts a form. Returns { next }, the path to go on to, or { fault }, a message for the reader.
export async function post(address, body) {
  try {
    const reply = await fetch(address, { method: "POST", body, headers: { Accept: "application/json" } });
    const { error, next } = await reply.json();
    return error ? { fault: inWords(error) } : { next };
  } catch {
    return { fault: OUT_OF_REACH };
  }
}
