// Puts a pasted screenshot, or a chosen file, into the hidden fields of its form.
import { tell } from "./page.js";

const LARGEST = 5 * 1024 * 1024;

function show(form, name, content) {
  form.elements.attach.value = name;
  form.elements.attachment.value = content;
  form.querySelector(".attached").textContent = name && `Attached: ${name}`;
}

function attach(form, file) {
  if (file.size > LARGEST) return tell("this page takes a file of up to 5 MiB; use --attach for a larger one", true);
  const reader = new FileReader();
  reader.onload = () => show(form, file.name, reader.result.slice(reader.result.indexOf(",") + 1));
  reader.readAsDataURL(file);
}

addEventListener("paste", (event) => {
  const form = event.target.form;
  const [file] = event.clipboardData.files;
  if (!file || !form?.elements.attachment) return;
  event.preventDefault();
  attach(form, file);
});

addEventListener("change", ({ target }) => {
  if (target.type !== "file" || !target.form.elements.attachment) return;
  if (target.files.length) attach(target.form, target.files[0]);
  target.value = "";
});

addEventListener("sent", ({ detail: { form } }) => {
  if (form.elements.attachment) show(form, "", "");
});
