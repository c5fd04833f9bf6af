// Sends forms without leaving the page, and keeps what is typed until the daemon has it.
import { OUT_OF_REACH, all, formsUnderWay, post, tell } from "./page.js";
import { keep, read } from "./storage.js";

const property = (field) => (field.type === "checkbox" ? "checked" : "value");
const keyOf = (field) => ("choice" in field.dataset ? `choice ${field.name}` : `draft ${field.dataset.draft}`);
const KEPT = "[data-draft], [data-choice]";

addEventListener("input", ({ target }) => {
  if (target.matches(KEPT)) keep(keyOf(target), target[property(target)]);
});

addEventListener("page-changed", () => {
  for (const field of all(KEPT)) {
    if (field.restored || "given" in field.dataset) continue;
    field.restored = true;
    field[property(field)] ||= read(keyOf(field)) ?? "";
    if (field.selectedIndex < 0) field.selectedIndex = 0;
  }
});

// Returns the key to send a form under, and a function that forgets the key.
// The same content is sent under the same key until it has a reply, so the daemon can tell a repeat. Only a draft's key
// outlasts the page: a button that is pressed on a later visit is meant anew.
function keyForSending(form, address, body) {
  const draft = form.querySelector("[data-draft]")?.dataset.draft;
  const shortened = new URLSearchParams(body); // A whole attachment would not fit in the browser's storage.
  if (body.has("attachment")) shortened.set("attachment", body.get("attachment").length);
  const content = `${address} ${shortened}`;
  const remember = (value) => {
    if (draft) keep(`sending ${draft}`, value);
    else form.sending = value;
  };
  const earlier = draft ? read(`sending ${draft}`) : form.sending;
  const key = earlier?.content === content ? earlier.key : crypto.getRandomValues(new Uint32Array(4)).join("-");
  remember({ content, key });
  return [key, () => remember(null)];
}

// Removes the text that was sent from each draft. Its field may have been replaced meanwhile, and more may have been
// typed into it.
function clearSent(drafts) {
  for (const [name, sent] of drafts) {
    keep(`draft ${name}`, "");
    for (const field of all("[data-draft]").filter((candidate) => candidate.dataset.draft === name)) {
      if (field.value.startsWith(sent)) field.value = field.value.slice(sent.length).trimStart();
      field.dispatchEvent(new Event("input", { bubbles: true }));
    }
  }
}

addEventListener("submit", async (event) => {
  const form = event.target;
  if (!form.dataset.done) return;
  event.preventDefault();
  if (form.ariaBusy) return;
  const typed = all("[data-draft]").find((field) => field.dataset.draft === form.dataset.unlessTyped);
  if (typed?.value.trim()) return typed.form.requestSubmit();
  if (form.dataset.confirm && !confirm(form.dataset.confirm)) return;
  const body = new URLSearchParams(new FormData(form, event.submitter));
  const address = event.submitter?.getAttribute("formaction") ?? form.getAttribute("action");
  const drafts = all("[data-draft]", form).map((field) => [field.dataset.draft, field.value]);
  const [key, forgetKey] = keyForSending(form, address, body);
  body.set("once", key);
  form.ariaBusy = "true";
  if (form.dataset.busy) tell(form.dataset.busy);
  formsUnderWay.add(form);
  const { fault, next } = await post(address, body);
  formsUnderWay.delete(form);
  form.ariaBusy = null;
  if (fault !== OUT_OF_REACH) forgetKey();
  const faultLine = form.isConnected ? form.querySelector(".fault") : null;
  if (faultLine) faultLine.textContent = fault ?? "";
  if (fault) {
    if (faultLine) faultLine.scrollIntoView({ block: "nearest" });
    else tell(fault, true);
    return;
  }
  clearSent(drafts);
  // A listener cancels this event if the reader is still typing something, and must not be taken from the page.
  const mayLeave = dispatchEvent(new CustomEvent("sent", { detail: { form, body }, cancelable: true }));
  const isStillTyping = all("[data-draft]", form).some((field) => field.value);
  if (!("go" in form.dataset) || !mayLeave || isStillTyping) return tell(form.dataset.done);
  keep("done", form.dataset.done);
  formsUnderWay.add(form);
  location.assign(next);
});

addEventListener("click", ({ target }) => {
  if (!target.matches("[data-choose-all]")) return;
  const boxes = all(".choose input");
  const isChosen = boxes.some((box) => !box.checked);
  for (const box of boxes) box.checked = isChosen;
});

for (const name of ["online", "connected"]) {
  addEventListener(name, () => {
    for (const faultLine of all(".fault")) {
      if (faultLine.textContent === OUT_OF_REACH) faultLine.textContent = "you are back online — send it again";
    }
  });
}

// A form that led to this page has left its message to be shown here.
if (read("done")) tell(read("done"));
keep("done", null);
