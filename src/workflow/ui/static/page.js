// Copies commands, and follows the log. The server renders everything; this only patches in what has changed.
"use strict";

const PERIOD_MS = 2000;
const TIMEOUT_MS = 30000;
// However slow the log, one page keeps it busy for at most a fifth of the time.
const REST_FACTOR = 4;

const main = document.querySelector("main");
const follow = document.getElementById("follow");
const stale = document.getElementById("stale");
let following = true;

// Nodes are kept where they can be, and with them the focus, a half-typed filter and what was unfolded.
function patch(old, fresh) {
  if (old.nodeName !== fresh.nodeName || old.id !== fresh.id) return old.replaceWith(fresh);
  if (old.nodeType !== Node.ELEMENT_NODE) {
    if (old.data !== fresh.data) old.data = fresh.data;
    return;
  }
  if (old.matches("form, button")) return;
  for (const name of new Set([...old.getAttributeNames(), ...fresh.getAttributeNames()])) {
    const value = fresh.getAttribute(name);
    if (name === "open" || value === old.getAttribute(name)) continue;
    if (value === null) old.removeAttribute(name);
    else old.setAttribute(name, value);
  }
  const olds = [...old.childNodes];
  const freshes = [...fresh.childNodes];
  freshes.forEach((child, index) => (index < olds.length ? patch(olds[index], child) : old.append(child)));
  olds.slice(freshes.length).forEach((child) => child.remove());
}

// The section being read stays where it is on the screen, even if those above it grow or shrink.
function show(page) {
  const anchor = scrollY > 0 && [...main.children].find((each) => each.getBoundingClientRect().bottom > innerHeight / 2);
  const top = anchor && anchor.getBoundingClientRect().top;
  patch(main, page.querySelector("main"));
  document.title = page.title;
  if (anchor && anchor.isConnected) scrollBy(0, anchor.getBoundingClientRect().top - top);
}

function warn(cause) {
  stale.hidden = !cause;
  stale.textContent = cause ? `This is the log as of ${main.dataset.readAt} UTC. ${cause}` : "";
}

function hold() {
  if (!following) return "Updates are paused.";
  return getSelection().type === "Range" && main.contains(getSelection().anchorNode)
    ? "Updates wait while text is selected."
    : "";
}

async function refresh() {
  const response = await fetch(location.href, { signal: AbortSignal.timeout(TIMEOUT_MS) });
  const page = new DOMParser().parseFromString(await response.text(), "text/html");
  if (!response.ok) return warn(page.getElementById("problem")?.textContent ?? `The server answered ${response.status}.`);
  if (!hold()) show(page);
  warn(hold());
}

async function tick() {
  const began = performance.now();
  if (hold()) warn(hold());
  else if (!document.hidden) await refresh().catch(() => warn("The server does not answer. Is workflow ui running?"));
  setTimeout(tick, Math.max(PERIOD_MS, REST_FACTOR * (performance.now() - began)));
}

document.addEventListener("click", async ({ target }) => {
  if (!target.matches("[data-copy]")) return;
  const copying = navigator.clipboard.writeText(target.previousElementSibling.textContent);
  target.textContent = await copying.then(() => "Copied", () => "Failed");
  setTimeout(() => (target.textContent = "Copy"), PERIOD_MS);
});

follow.addEventListener("click", () => {
  following = !following;
  follow.setAttribute("aria-pressed", following);
  follow.textContent = following ? "Live" : "Paused";
  warn(hold());
});

if (!main.hasAttribute("data-still")) {
  follow.hidden = false;
  setTimeout(tick, PERIOD_MS);
}
