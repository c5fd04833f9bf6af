// Runs first in every surface, and turns clicks and forms into events for the viewer.
{
  const tell = (event) => parent.postMessage(JSON.stringify(event), "*");
  const fieldsOf = (form, submitter) => {
    const data = new FormData(form, submitter);
    const all = (name) => data.getAll(name).map((value) => value.name ?? value);
    return Object.fromEntries([...data.keys()].map((name) => [name, all(name).length > 1 ? all(name) : all(name)[0]]));
  };
  window.hopbox = { send: (data) => tell({ type: "message", data }) };
  addEventListener("click", (event) => {
    const it = event.target.closest?.("button, input[type=button], [data-event]");
    if (it && !(it.form && it.type === "submit")) {
      const id = it.dataset.event || it.id || it.name || null;
      tell({ type: "click", id, value: it.value || null, text: it.textContent.trim().slice(0, 200) });
    }
  }, true);
  addEventListener("submit", (event) => {
    event.preventDefault();
    tell({ type: "submit", id: event.target.getAttribute("id"), values: fieldsOf(event.target, event.submitter) });
  }, true);
}
