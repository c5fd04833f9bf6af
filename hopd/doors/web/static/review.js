// The page of changes: loads a file's lines when it is opened, and gathers comments on them for the form below.
import { all, element, tell } from "./page.js";
import { keep, read } from "./storage.js";

const commentsOf = (box) => read(`comments ${box}`) ?? {};
const nameOf = ({ path, kind, number, quote }) => JSON.stringify([path, kind, number, quote]);

// Returns where a line of the diff is. A comment is stored with its place, under the name that `nameOf` gives that.
function placeOf(line) {
  const number = Number(line.firstElementChild.dataset.number);
  return { path: line.closest(".file").dataset.path, kind: line.classList[1], number, quote: line.textContent };
}

const fieldAt = (place) => all(".comment").find((field) => nameOf(placeOf(field.previousElementSibling)) === nameOf(place));

function setComment(box, place, text) {
  const comments = { ...commentsOf(box), [nameOf(place)]: { ...place, text } };
  if (!text.trim()) delete comments[nameOf(place)];
  keep(`comments ${box}`, Object.keys(comments).length ? comments : null);
  listComments();
}

// Returns the comment field under a line, after adding one if there is none.
function fieldUnder(line) {
  if (line.nextElementSibling?.matches("textarea")) return line.nextElementSibling;
  const place = placeOf(line);
  const { box } = line.closest(".file").dataset;
  const field = element("textarea", { className: "comment", ariaLabel: `Your comment on line ${place.number}` });
  field.value = commentsOf(box)[nameOf(place)]?.text ?? "";
  field.oninput = () => setComment(box, place, field.value);
  const removeIfEmpty = () => {
    if (!field.value.trim()) field.remove();
  };
  field.onblur = () => setTimeout(removeIfEmpty, 300);
  line.after(field);
  return field;
}

// Lists all the comments in the form, so that none is sent unseen from a closed file or an earlier patch.
function listComments() {
  const form = document.getElementById("review");
  if (!form) return;
  const comments = Object.values(commentsOf(form.dataset.box));
  form.elements.comments.value = JSON.stringify(comments);
  const items = comments.map((comment) => {
    const item = element("li");
    const drop = element("button", { type: "button", className: "quiet", textContent: "Drop" });
    drop.onclick = () => {
      setComment(form.dataset.box, comment, "");
      fieldAt(comment)?.remove();
    };
    item.append(
      element("code", { textContent: `${comment.path}:${comment.number}` }),
      element("span", { textContent: comment.text }),
      drop,
    );
    return item;
  });
  form.querySelector(".comments").replaceChildren(...items);
}

// Puts the stored comments back under the lines of a file.
function restore(file) {
  const comments = commentsOf(file.dataset.box);
  if (!Object.values(comments).some((comment) => comment.path === file.dataset.path)) return;
  all(".line:not(.place)", file).filter((line) => nameOf(placeOf(line)) in comments).forEach(fieldUnder);
}

// Replaces a button with the lines that it stands for.
async function load(button) {
  if (button.disabled) return;
  button.disabled = true;
  const reply = await fetch(button.dataset.lines).catch(() => null);
  const file = button.closest(".file");
  const lines = reply?.ok ? await reply.text().catch(() => null) : null;
  button.disabled = false;
  if (!lines) return tell("the lines could not be loaded — try again", true);
  button.outerHTML = lines;
  restore(file);
}

addEventListener("toggle", ({ target }) => {
  if (!target.open) return;
  const button = target.querySelector(":scope > summary + [data-lines]");
  if (button) load(button);
}, true);

addEventListener("click", ({ target }) => {
  if (target.dataset.lines) return load(target);
  const line = target.closest(".line:not(.place)");
  if (line && document.getElementById("review") && getSelection().type !== "Range") fieldUnder(line).focus();
});

// A diff is not replaced under a comment that is being typed, but as soon as the reader leaves the field.
document.getElementById("talk")?.addEventListener("replace", (event) => {
  const field = document.activeElement;
  if (!field.matches(".comment") || !event.detail.item.contains(field)) return;
  event.preventDefault();
  if (!event.detail.item.querySelector(".outdated")) {
    const textContent = "This diff is out of date. The newer one is shown when you leave your comment.";
    const notice = () => element("p", { className: "problem outdated", role: "status", textContent });
    event.detail.item.prepend(notice());
    field.after(notice());
  }
  const replace = () => {
    if (event.detail.item.dataset.version !== event.detail.version) return;
    if (document.activeElement.matches(".comment")) return document.activeElement.addEventListener("blur", soon, { once: true });
    event.detail.replace();
    dispatchEvent(new Event("page-changed"));
  };
  const soon = () => setTimeout(replace, 500);
  field.addEventListener("blur", soon, { once: true });
});

addEventListener("page-changed", () => {
  all(".file[data-path][open]").forEach(restore);
  listComments();
});

// Forgets the comments that were sent. Whatever has been typed since then stays, to be sent next.
addEventListener("sent", (event) => {
  const { form, body } = event.detail;
  if (form.id !== "review") return;
  const { box } = form.dataset;
  for (const sent of JSON.parse(body.get("comments"))) {
    const text = commentsOf(box)[nameOf(sent)]?.text ?? "";
    const rest = text.startsWith(sent.text) ? text.slice(sent.text.length).trimStart() : text;
    setComment(box, sent, rest);
    const field = fieldAt(sent);
    if (field && rest) field.value = rest;
    else field?.remove();
  }
  if (all(".comment").length || Object.keys(commentsOf(box)).length) event.preventDefault();
});
