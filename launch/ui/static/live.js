// Asks for the page again and again, and replaces those parts marked data-live that have changed.
const PAUSE_MS = 2000;
const parts = (page) => [...page.querySelectorAll("[data-live]")];
const served = new Map(parts(document).map((part) => [part.id, part.outerHTML]));

function replace(part, fresh) {
  const ticked = new Set([...part.querySelectorAll("input:checked")].map((box) => box.value));
  const opened = new Set([...part.querySelectorAll("details[open] > summary")].map((title) => title.textContent));
  const scrolled = [...part.querySelectorAll(".scroll")].map((table) => table.scrollLeft);
  for (const box of fresh.querySelectorAll("input")) box.checked = ticked.has(box.value);
  for (const title of fresh.querySelectorAll("summary")) title.parentElement.open = opened.has(title.textContent);
  part.replaceWith(fresh);
  fresh.querySelectorAll(".scroll").forEach((table, at) => (table.scrollLeft = scrolled[at] ?? 0));
}

async function refresh() {
  const response = await fetch(location.href);
  if (!response.ok) throw new Error(response.statusText);
  for (const fresh of parts(new DOMParser().parseFromString(await response.text(), "text/html"))) {
    const part = document.getElementById(fresh.id);
    if (part && served.get(fresh.id) !== fresh.outerHTML) {
      served.set(fresh.id, fresh.outerHTML);
      replace(part, fresh);
    }
  }
}

async function follow() {
  const began = performance.now();
  if (!document.hidden) {
    document.getElementById("stale").hidden = await refresh().then(() => true, () => false);
  }
  // A page that is slow to make is asked for less often, so that it takes little from the runs.
  setTimeout(follow, Math.max(PAUSE_MS, 10 * (performance.now() - began)));
}

if (served.size) setTimeout(follow, PAUSE_MS);
