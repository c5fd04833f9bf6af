// Runs first in every surface. It turns clicks and forms into events, and hands the viewer what the sandbox forbids.
{
  // Either this page or its viewer's script may be ready first, so messages wait for the viewer's word.
  let waiting = [];
  const toViewer = (message) => (waiting ? waiting.push(message) : parent.postMessage(message, "*"));
  addEventListener("message", (event) => {
    if (event.source !== parent) return;
    event.stopImmediatePropagation();
    const held = waiting ?? [];
    waiting = null;
    held.forEach(toViewer);
  });
  parent.postMessage({ hello: true }, "*");
  const tell = (event) => toViewer(JSON.stringify(event));
  window.hopbox = { send: (data) => tell({ type: "message", data }) };

  let declined = 0;
  const browsersConfirm = confirm.bind(window);
  window.confirm = (question) => browsersConfirm(question) || !++declined;

  // Calls `then` after the page's own handlers, unless one cancelled the event or had a confirm declined.
  const ifLetThrough = (event, then) => {
    const before = declined;
    let isSettled = false;
    const settle = () => {
      removeEventListener(event.type, atWindow);
      if (isSettled) return;
      isSettled = true;
      if (declined !== before) event.preventDefault();
      else if (!event.defaultPrevented) then();
    };
    const atWindow = (it) => it === event && settle();
    addEventListener(event.type, atWindow);
    setTimeout(settle); // In case a handler stops it from bubbling.
  };

  const follow = async ({ href, download, attributes }) => {
    if (!/^(data|blob):/.test(href)) return toViewer({ link: attributes?.href.value ?? href });
    toViewer({ file: await (await fetch(href)).blob(), name: download ?? "" });
  };
  const browsersClick = HTMLAnchorElement.prototype.click;
  HTMLAnchorElement.prototype.click = function () {
    this.isConnected ? browsersClick.call(this) : follow(this);
  };
  window.open = (href) => (follow({ href: String(href) }), null);

  addEventListener("click", (event) => {
    const link = event.target.closest?.("a[href], area[href]");
    if (link && !/^\s*(#|javascript:)/i.test(link.getAttribute("href"))) {
      const { href, download, attributes } = link;
      // The browser would replace the page, so a link's click must get as far as the window.
      event.stopPropagation = event.stopImmediatePropagation = () => {};
      ifLetThrough(event, () => (event.preventDefault(), follow({ href, download, attributes })));
    }
    const it = event.target.closest?.("button, input[type=button], [data-event]");
    if (it && !(it.form && it.type === "submit")) {
      const id = it.dataset.event || it.id || it.name || null;
      const told = { type: "click", id, value: it.value || null, text: it.textContent.trim().slice(0, 200) };
      ifLetThrough(event, () => tell(["checkbox", "radio"].includes(it.type) ? { ...told, checked: it.checked } : told));
    }
  }, true);

  const contentOf = (form, submitter) => {
    const data = new FormData(form, submitter);
    const all = (name) => data.getAll(name).map((value) => value.name ?? value);
    const controls = [...form.querySelectorAll("input[name], select[name], textarea[name]")].filter((it) => !it.disabled);
    const each = (names, valueOf) => Object.fromEntries(names.map((name) => [name, valueOf(name)]));
    return {
      values: each([...data.keys()], (name) => (all(name).length > 1 ? all(name) : all(name)[0])),
      fields: each([...controls.map((it) => it.name), ...data.keys()], all),
      checked: each(controls.filter((it) => it.type === "checkbox").map((it) => it.name), (name) => data.has(name)),
    };
  };

  // The viewer does not replace a page that is scrolled, or has input that was not sent.
  const [edited, scrolled] = [new Set(), new Set()];
  let wasInUse = false;
  const reportUse = () => {
    const isInUse = edited.size > 0 || scrolled.size > 0;
    if (isInUse !== wasInUse) toViewer({ isInUse: (wasInUse = isInUse) });
  };
  addEventListener("scroll", ({ target }) => {
    (target.scrollTop ?? scrollY) > 0 ? scrolled.add(target) : scrolled.delete(target);
    reportUse();
  }, true);
  addEventListener("input", ({ target }) => (edited.add(target.form ?? target), reportUse()), true);

  addEventListener("submit", (event) => {
    // The page's own handler may reset the form, disable its buttons or remove it.
    const told = { type: "submit", id: event.target.getAttribute("id"), ...contentOf(event.target, event.submitter) };
    ifLetThrough(event, () => {
      event.preventDefault();
      edited.delete(event.target);
      reportUse();
      tell(told);
    });
  }, true);

  // A sandboxed page has no storage, and its script would end at the first use. This lasts until the page is left.
  for (const name of ["localStorage", "sessionStorage"]) {
    const value = Object.create({
      getItem: (key) => (Object.hasOwn(value, key) ? String(value[key]) : null),
      setItem: (key, item) => void (value[key] = String(item)),
      removeItem: (key) => void delete value[key],
      clear: () => Object.keys(value).forEach((key) => delete value[key]),
      key: (place) => Object.keys(value)[place] ?? null,
      get length() { return Object.keys(value).length; },
    });
    Object.defineProperty(window, name, { value });
  }
  Object.defineProperty(navigator, "clipboard", { value: { writeText: async (text) => toViewer({ copy: String(text) }) } });
}
