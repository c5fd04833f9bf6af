// The dashboard's script. Without it, every page can still be read, and its plain forms sent.
import { follow } from "./live.js";
import "./attachments.js";
import "./forms.js";
import "./review.js";
import "./viewer.js";

addEventListener("keydown", (event) => {
  if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) event.target.form?.requestSubmit();
  const search = document.querySelector("input[type=search]");
  if (event.key === "/" && search && !event.target.form) {
    event.preventDefault();
    search.focus();
  }
});

dispatchEvent(new Event("page-changed"));
if (document.querySelector("[data-region]")) follow();
// A conversation opens at its end if the agent is working, a question is waiting or a session is active.
if (document.querySelector("#talk .ending.working, #talk ~ #asks .ask, #turn [action$=turns]")) {
  document.getElementById("end").scrollIntoView({ block: "nearest" });
}
