// Runs first in every surface. It turns clicks and forms into events, and hands the viewer what the iframe's `sandbox`
// attribute forbids: links, downloads and the clipboard.
{
  // Either this page or its viewer's script may be ready first, so messages wait until the viewer has sent one.
  let waiting = [];
  const toViewer = (message) => {
    if (waiting) waiting.push(message);
    else parent.postMessage(message, "*");
  };
  addEventListener("message", (event) => {
    if (event.source !== parent) return;
    event.stopImmediatePropagation();
    const held = waiting ?? [];
    waiting = null;
    held.forEach(toViewer);
  });
  parent.postMessage({ hello: true }, "*");
  const sendEvent = (event) => toViewer(JSON.stringify(event));
  window.hopbox = { send: (data) => sendEvent({ type: "message", data }) };

  let timesDeclined = 0;
  const nativeConfirm = confirm.bind(window);
  window.confirm = (question) => {
    const isAccepted = nativeConfirm(question);
    if (!isAccepted) timesDeclined++;
    return isAccepted;
  };

  // Calls `then` after the page's own handlers, unless one cancelled the event or had a confirm declined.
  const ifLetThrough = (event, then) => {
    const declinedBefore = timesDeclined;
    let isSettled = false;
    const settle = () => {
      removeEventListener(event.type, atWindow);
      if (isSettled) return;
      isSettled = true;
      if (timesDeclined !== declinedBefore) event.preventDefault();
      else if (!event.defaultPrevented) then();
    };
    const atWindow = (bubbled) => {
      if (bubbled === event) settle();
    };
    addEventListener(event.type, atWindow);
    setTimeout(settle); // A handler may stop the event from bubbling as far as the window.
  };

  // Hands a link to the viewer. For a data: or blob: URL, the viewer gets the content, as a file to download.
  const follow = async ({ href, download, attributes }) => {
    if (/^(data|blob):/.test(href)) {
      const response = await fetch(href);
      toViewer({ file: await response.blob(), name: download ?? "" });
    } else {
      toViewer({ link: attributes?.href.value ?? href });
    }
  };
  const nativeClick = HTMLAnchorElement.prototype.click;
  HTMLAnchorElement.prototype.click = function () {
    // The click of a link that is not in the document would never reach the listener below.
    if (this.isConnected) nativeClick.call(this);
    else follow(this);
  };
  window.open = (href) => {
    follow({ href: String(href) });
    return null;
  };

  addEventListener("click", (event) => {
    const link = event.target.closest?.("a[href], area[href]");
    if (link && !/^\s*(#|javascript:)/i.test(link.getAttribute("href"))) {
      const { href, download, attributes } = link;
      // The browser would replace the page, so a link's click must get as far as the window.
      event.stopPropagation = event.stopImmediatePropagation = () => {};
      ifLetThrough(event, () => {
        event.preventDefault();
        follow({ href, download, attributes });
      });
    }
    const control = event.target.closest?.("button, input[type=button], [data-event]");
    const submitsForm = control?.form && control.type === "submit";
    if (control && !submitsForm) {
      const id = control.dataset.event || control.id || control.name || null;
      const click = { type: "click", id, value: control.value || null, text: control.textContent.trim().slice(0, 200) };
      ifLetThrough(event, () => {
        const isCheckable = ["checkbox", "radio"].includes(control.type);
        sendEvent(isCheckable ? { ...click, checked: control.checked } : click);
      });
    }
  }, true);

  // Returns a form's content in three shapes, each by name. `values` has what was submitted, as a list only where there
  // are several. `fields` has a list for every enabled control. `checked` says of each checkbox whether it is ticked.
  const contentOf = (form, submitter) => {
    const data = new FormData(form, submitter);
    const allValues = (name) => data.getAll(name).map((value) => value.name ?? value); // A file is sent as its name.
    const oneOrAll = (name) => {
      const values = allValues(name);
      return values.length > 1 ? values : values[0];
    };
    const named = [...form.querySelectorAll("input[name], select[name], textarea[name]")];
    const controls = named.filter((control) => !control.disabled);
    const checkboxes = controls.filter((control) => control.type === "checkbox");
    const byName = (names, valueOf) => Object.fromEntries(names.map((name) => [name, valueOf(name)]));
    return {
      values: byName([...data.keys()], oneOrAll),
      fields: byName([...controls.map((control) => control.name), ...data.keys()], allValues),
      checked: byName(checkboxes.map((checkbox) => checkbox.name), (name) => data.has(name)),
    };
  };

  // The viewer does not replace a page that is scrolled, or has input that was not sent.
  const edited = new Set();
  const scrolled = new Set();
  let wasInUse = false;
  const reportUse = () => {
    const isInUse = edited.size > 0 || scrolled.size > 0;
    if (isInUse === wasInUse) return;
    wasInUse = isInUse;
    toViewer({ isInUse });
  };
  addEventListener("scroll", ({ target }) => {
    if ((target.scrollTop ?? scrollY) > 0) scrolled.add(target);
    else scrolled.delete(target);
    reportUse();
  }, true);
  addEventListener("input", ({ target }) => {
    edited.add(target.form ?? target);
    reportUse();
  }, true);

  addEventListener("submit", (event) => {
    // The content is read now, because the page's own handler may reset the form, disable its buttons or remove it.
    const form = event.target;
    const submission = { type: "submit", id: form.getAttribute("id"), ...contentOf(form, event.submitter) };
    ifLetThrough(event, () => {
      event.preventDefault();
      edited.delete(form);
      reportUse();
      sendEvent(submission);
    });
  }, true);

  // A page under the `sandbox` attribute has no storage, and its script would end at the first use. These stand-ins
  // last until the page is left.
  for (const name of ["localStorage", "sessionStorage"]) {
    const storage = Object.create({
      getItem: (key) => (Object.hasOwn(storage, key) ? String(storage[key]) : null),
      setItem: (key, item) => {
        storage[key] = String(item);
      },
      removeItem: (key) => {
        delete storage[key];
      },
      clear: () => Object.keys(storage).forEach((key) => delete storage[key]),
      key: (index) => Object.keys(storage)[index] ?? null,
      get length() { return Object.keys(storage).length; },
    });
    Object.defineProperty(window, name, { value: storage });
  }
  const clipboard = { writeText: async (text) => toViewer({ copy: String(text) }) };
  Object.defineProperty(navigator, "clipboard", { value: clipboard });
}
