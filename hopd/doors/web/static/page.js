// What the other scripts share: finding elements, telling the reader something, and posting to the daemon.
export const all = (selector, within = document) => [...within.querySelectorAll(selector)];
export const element = (tag, properties) => Object.assign(document.createElement(tag), properties);
export const OUT_OF_REACH = "hopd is out of reach — send it again when you are back online";

const toast = document.getElementById("toast");
let hiding;

export function tell(words, isFault = false) {
  Object.assign(toast, { textContent: words, className: isFault ? "sentence bad" : "sentence" });
  clearTimeout(hiding);
  hiding = setTimeout(() => (toast.textContent = ""), isFault ? 10000 : 3000);
}

// What has just appeared or moved must not take a tap that was meant for something else.
export function holdTaps(it) {
  it.classList.add("moved");
  clearTimeout(it.settling);
  it.settling = setTimeout(() => it.classList.remove("moved"), 500);
}

// Returns { next } or { fault }.
export async function post(address, body) {
  try {
    const reply = await fetch(address, { method: "POST", body, headers: { Accept: "application/json" } });
    const { error, next } = await reply.json();
    return error ? { fault: [error.message, error.hint].filter(Boolean).join(" — ") } : { next };
  } catch {
    return { fault: OUT_OF_REACH };
  }
}
