// What the browser keeps for one user: drafts, comments and the last choices. The browser may refuse to keep anything,
// so what it refuses is held in memory until the page is left.
const prefix = `hopd ${document.body.dataset.user} `;
const unsaved = new Map();

export function read(key) {
  try {
    return unsaved.get(key) ?? JSON.parse(localStorage.getItem(prefix + key));
  } catch {
    return null;
  }
}

// Stores a value under a key. An empty value removes the key.
export function keep(key, value) {
  try {
    if (value) localStorage.setItem(prefix + key, JSON.stringify(value));
    else localStorage.removeItem(prefix + key);
    unsaved.delete(key);
  } catch {
    unsaved.set(key, value);
  }
}
