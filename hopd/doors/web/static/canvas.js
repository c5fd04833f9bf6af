// Runs first in every surface. It turns clicks and forms into events, hands the viewer what the iframe's `sandbox`
// attribute forbids (links, downloads and the clipboard), and reports what nobody can do for the page.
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

  // An event may have to wait for its files to be read, and those after it must not overtake it.
  let lastEvent = Promise.resolve();
  const sendEvent = (event) => {
    const text = event instanceof Promise ? event.then(JSON.stringify) : JSON.stringify(event);
    lastEvent = lastEvent.then(() => text).then(toViewer, (error) => report(`send a form: ${error.message}`));
  };
  window.hopbox = { send: (data) => sendEvent({ type: "message", data }) };

  // `attempt` completes the sentence "This page may not …".
  const report = (attempt) => toViewer({ problem: attempt });
  addEventListener("securitypolicyviolation", ({ effectiveDirective, blockedURI }) => {
    const isAForm = effectiveDirective === "form-action";
    report(isAForm ? "send a form to an address" : `load ${blockedURI || "a frame"}; put its content in the page itself`);
  });
  const reportIfRefused = (error) => {
    if (["SecurityError", "NotAllowedError"].includes(error?.name)) report(`do this: ${error.message}`);
  };
  addEventListener("error", (event) => reportIfRefused(event.error));
  addEventListener("unhandledrejection", (event) => reportIfRefused(event.reason));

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
  const leadsAway = (link) => link.hasAttribute("href") && !/^\s*(#|javascript:)/i.test(link.getAttribute("href"));
  const nativeClick = HTMLAnchorElement.prototype.click;
  HTMLAnchorElement.prototype.click = function () {
    // The click of a link that is not in the document would never reach the listener below.
    if (this.isConnected) nativeClick.call(this);
    else follow(this);
  };
  // A click that a script has made up, as libraries for saving files do, neither bubbles nor can be cancelled.
  HTMLAnchorElement.prototype.dispatchEvent = function (event) {
    if (event.type !== "click" || !leadsAway(this)) return EventTarget.prototype.dispatchEvent.call(this, event);
    this.click();
    return true;
  };
  window.open = (href) => {
    follow({ href: String(href) });
    return null;
  };

  const CONTROLS = "button, input[type=button], [data-event]";
  addEventListener("click", (event) => {
    const { target } = event;
    const link = target.closest?.("a[href], area[href]");
    if (link && leadsAway(link)) {
      const { href, download, attributes } = link;
      // The browser would replace the page, so a link's click must get as far as the window.
      event.stopPropagation = event.stopImmediatePropagation = () => {};
      ifLetThrough(event, () => {
        event.preventDefault();
        follow({ href, download, attributes });
      });
    }
    const control = target.closest?.(CONTROLS);
    // The browser follows a click on a label with one on its field, which is the one that counts.
    const labelled = target.closest?.("label")?.control;
    const comesAgain = labelled && !labelled.contains(target) && labelled.closest(CONTROLS) && !link;
    const submitsForm = control?.form && control.type === "submit";
    if (control && !submitsForm && !comesAgain) {
      const id = control.dataset.event || control.id || control.name || null;
      const click = { type: "click", id, value: control.value || null, text: control.textContent.trim().slice(0, 200) };
      ifLetThrough(event, () => {
        const isCheckable = ["checkbox", "radio"].includes(target.type);
        sendEvent(isCheckable ? { ...click, checked: target.checked } : click);
      });
    }
  }, true);

  const LARGEST_FILE = 2 ** 20;
  const contentOfFile = (file) => new Promise((resolve, reject) => {
    if (file.size > LARGEST_FILE) return reject(new Error(`${file.name} is too large for an event`));
    const reader = new FileReader();
    reader.onerror = () => reject(reader.error);
    reader.onload = () => resolve(reader.result.slice(reader.result.indexOf(",") + 1));
    reader.readAsDataURL(file);
  });

  // Returns a promise of a form's event. The form is read at once, since the page's own handler may reset or remove it.
  // `fields` has a list for every enabled control, by name, and `checked` says of each checkbox whether it is ticked.
  const eventOf = (form, submitter) => {
    const data = new FormData(form, submitter);
    const allValues = (name) => data.getAll(name).map((value) => value.name ?? value); // A file stands as its name.
    const named = [...form.querySelectorAll("input[name], select[name], textarea[name]")];
    const controls = named.filter((control) => !control.disabled);
    const checkboxes = controls.filter((control) => control.type === "checkbox");
    const byName = (names, valueOf) => Object.fromEntries(names.map((name) => [name, valueOf(name)]));
    const event = {
      type: "submit",
      id: form.getAttribute("id"),
      fields: byName([...controls.map((control) => control.name), ...data.keys()], allValues),
      checked: byName(checkboxes.map((checkbox) => checkbox.name), (name) => data.has(name)),
    };
    const files = [...data].filter(([, value]) => value instanceof File && value.name);
    const withContent = async ([field, file]) => ({ field, name: file.name, base64: await contentOfFile(file) });
    return async () => (files.length ? { ...event, files: await Promise.all(files.map(withContent)) } : event);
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

  const send = (form, readEvent) => {
    const event = readEvent();
    sendEvent(event);
    // The viewer keeps an event until the daemon has it, so the form counts as sent once the viewer has been told.
    Promise.all([event, lastEvent]).then(() => {
      edited.delete(form);
      reportUse();
    }, () => {});
  };
  addEventListener("submit", (event) => {
    const form = event.target;
    const readEvent = eventOf(form, event.submitter);
    const method = event.submitter?.getAttribute("formmethod") ?? form.getAttribute("method");
    ifLetThrough(event, () => {
      if (method?.toLowerCase() !== "dialog") event.preventDefault(); // Such a form only closes its dialog.
      send(form, readEvent);
    });
  }, true);
  HTMLFormElement.prototype.submit = function () {
    send(this, eventOf(this, null));
    if (this.getAttribute("method")?.toLowerCase() === "dialog") this.closest("dialog")?.close();
  };

  // A page under the `sandbox` attribute has no storage, and its script would end at the first use. These stand-ins
  // are carried over a reload in the frame's name, and last until the viewer is left or shows another version.
  const STORAGES = ["localStorage", "sessionStorage"];
  let carried = {};
  try {
    carried = JSON.parse(window.name);
  } catch {
    // The page is here for the first time.
  }
  const carryOver = () => (window.name = JSON.stringify(Object.fromEntries(STORAGES.map((name) => [name, window[name]]))));
  addEventListener("beforeunload", carryOver);
  addEventListener("pagehide", carryOver);
  for (const name of STORAGES) {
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
    Object.defineProperty(window, name, { value: Object.assign(storage, carried?.[name]) });
  }
  const clipboard = {
    writeText: async (text) => toViewer({ copy: String(text) }),
    readText: () => Promise.reject(new DOMException("read the clipboard", "NotAllowedError")),
  };
  Object.defineProperty(navigator, "clipboard", { value: clipboard });
}
