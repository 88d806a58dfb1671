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
let isTouch = false;
let isSending = false;

// Nodes are kept where they can be, and with them the focus, a half-typed filter and what was unfolded.
function patch(old, fresh) {
  if (old.nodeType !== Node.ELEMENT_NODE) {
    if (old.data !== fresh.data) old.data = fresh.data;
    return;
  }
  if (old.matches("form, button, input, [data-blank]")) return;
  for (const name of new Set([...old.getAttributeNames(), ...fresh.getAttributeNames()])) {
    const value = fresh.getAttribute(name);
    if (name === "open" || value === old.getAttribute(name)) continue;
    if (value === null) old.removeAttribute(name);
    else old.setAttribute(name, value);
  }
  patchChildren(old, [...fresh.childNodes]);
}

// A child is paired by its id, so that a row or a card never turns into another task's.
function patchChildren(parent, freshes) {
  const keyOf = (node) => `${node.nodeName} ${node.id ?? ""} ${node.dataset?.blank ?? ""}`;
  const olds = new Map();
  for (const node of parent.childNodes) (olds.get(keyOf(node)) ?? olds.set(keyOf(node), []).get(keyOf(node))).push(node);
  const pairs = freshes.map((fresh) => [olds.get(keyOf(fresh))?.shift(), fresh]);
  for (const node of [...olds.values()].flat()) node.remove();
  let next = parent.firstChild;
  for (const [old, fresh] of pairs) {
    // Moving an element would cost it the focus, so the spaces between elements give way.
    while (old?.nodeType === Node.ELEMENT_NODE && next !== old && next?.nodeType === Node.TEXT_NODE) {
      const space = next;
      next = next.nextSibling;
      space.remove();
    }
    if (old && old === next) next = next.nextSibling;
    else parent.insertBefore(old ?? fresh, next);
    if (old) patch(old, fresh);
  }
}

// The section being read stays where it is on the screen, even if those above it grow or shrink.
function show(page) {
  const anchor = scrollY > 0 && [...main.children].find((each) => each.getBoundingClientRect().bottom > innerHeight / 2);
  const top = anchor && anchor.getBoundingClientRect().top;
  const before = new Set(document.forms);
  patch(main, page.querySelector("main"));
  // A button that has only just appeared is not what a finger was aiming at.
  for (const form of [...document.forms].filter((each) => !before.has(each))) {
    form.inert = true;
    setTimeout(() => (form.inert = false), PERIOD_MS / 2);
  }
  document.title = page.title;
  if (anchor && anchor.isConnected) scrollBy(0, anchor.getBoundingClientRect().top - top);
}

function report(state, cause) {
  follow.textContent = follow.dataset.state = following ? state : "Paused";
  if (!following) cause = "Updates are paused.";
  stale.hidden = !cause;
  stale.textContent = cause ? `This is the log as of ${main.dataset.readAt} UTC. ${cause}` : "";
}

function isSelecting() {
  return getSelection().type === "Range" && main.contains(getSelection().anchorNode);
}

// On a touch screen, whatever was tapped last stays hovered.
function isPointing() {
  const isHovering = !isTouch && main.querySelector(":is(tbody tr, .need, .decision, a, .commands):hover");
  return Boolean(isHovering || main.querySelector(":is(tbody, .need, .decision, .commands) :focus-visible"));
}

// Cards with buttons never change or move by themselves, so that a person decides on what they have read.
function haveNeedsChanged(page) {
  const [shown, fresh] = [main, page].map((root) => [...root.querySelectorAll("#needs :is(.need, form)")]);
  // A card with no buttons moves those below it too.
  const last = shown.findLastIndex((each) => each.matches("form"));
  return shown.some((each, place) => place <= last && each.id !== fresh[place]?.id);
}

async function refresh() {
  const response = await fetch(location.href, { redirect: "manual", signal: AbortSignal.timeout(TIMEOUT_MS) });
  const page = new DOMParser().parseFromString(await response.text(), "text/html");
  if (!following) return;
  // The host sends whoever is signed out to its login, which is not this page's to show.
  if (response.type === "opaqueredirect") return report("Stale", "You may have been signed out. Reload the page.");
  if (!response.ok) {
    return report("Stale", page.getElementById("problem")?.textContent ?? `The server answered ${response.status}.`);
  }
  if (isSelecting()) return report("Held", "Updates wait while text is selected.");
  if (isPointing()) {
    // These keep their height, so nothing moves under the pointer.
    for (const section of main.querySelectorAll("[data-steady]")) {
      if (page.getElementById(section.id)) patch(section, page.getElementById(section.id));
    }
    document.title = page.title;
    return report("Held", "Rows and cards hold still while you point at one, or type in it.");
  }
  if (haveNeedsChanged(page)) {
    document.title = page.title;
    return report("Held", "What needs a person has changed. Reload the page to see it.");
  }
  show(page);
  report("Live");
}

async function tick() {
  const began = performance.now();
  if (following && !document.hidden) {
    await refresh().catch(() => report("Stale", "The server does not answer."));
  }
  setTimeout(tick, Math.max(PERIOD_MS, REST_FACTOR * (performance.now() - began)));
}

document.addEventListener("pointerover", ({ pointerType }) => (isTouch = pointerType === "touch"));

document.addEventListener("input", ({ target }) => {
  if (!target.matches("[data-fills]")) return;
  const quoted = target.value && `'${target.value.replaceAll("'", `'\\''`)}'`;
  for (const blank of target.closest(".commands").querySelectorAll(`[data-blank="${target.dataset.fills}"]`)) {
    blank.textContent = quoted || blank.dataset.empty;
  }
});

// A double click on a link must not press a button of the page that it opens.
document.addEventListener("click", (event) => {
  if (event.detail > 1 && event.target.matches(".decision button")) event.preventDefault();
});

// The server takes only the first of two. This spares the person the answer to the second.
document.addEventListener("submit", (event) => {
  if (!event.target.matches(".decision")) return;
  if (isSending) event.preventDefault();
  isSending = true;
  setTimeout(() => (isSending = false), PERIOD_MS);
});

// The browser would bring back what was typed last, beside a list that was not filtered by it.
addEventListener("pageshow", ({ persisted }) => persisted && [...document.forms].forEach((form) => form.reset()));
document.getElementById("clear")?.addEventListener("click", ({ target }) => target.closest("form").reset());

document.addEventListener("click", async ({ target }) => {
  if (!target.matches("[data-copy]")) return;
  const copying = navigator.clipboard.writeText(target.previousElementSibling.textContent);
  target.textContent = await copying.then(() => "Copied", () => "Failed");
  setTimeout(() => (target.textContent = "Copy"), PERIOD_MS);
});

follow.addEventListener("click", () => {
  following = !following;
  follow.setAttribute("aria-pressed", following);
  report("Held", "The next update is on its way.");
});

if (!main.hasAttribute("data-still")) {
  follow.hidden = false;
  setTimeout(tick, PERIOD_MS);
}
