// Shows the view that the address names, and refreshes it while the page is visible.
// A view is a function that fills its element and returns `refresh(run)`.

import { curves } from "./curves.js";
import { ask, badge, draw, h } from "./dom.js";
import { load } from "./load.js";
import { overview } from "./overview.js";
import { trajectories } from "./trajectories.js";

const POLL_MS = 2000;
const views = { overview, curves, load, trajectories };
const opened = new Map();
const byId = (id) => document.getElementById(id);

function currentView() {
  const name = Object.keys(views).find((name) => location.hash === `#${name}`) ?? "overview";
  if (!opened.has(name)) {
    const element = h("div", { id: `${name}-view` });
    opened.set(name, { element, refresh: views[name](element) });
  }
  const view = opened.get(name);
  if (!view.element.isConnected) document.querySelector("main").replaceChildren(view.element);
  for (const link of document.querySelectorAll("nav a")) link.ariaCurrent = link.hash === `#${name}` ? "page" : null;
  return view;
}

function report(error) {
  byId("trouble").hidden = !error;
  byId("trouble").textContent = error?.message ?? "";
}

async function refresh() {
  try {
    const view = currentView();
    const run = await ask("overview");
    const name = run.path.split("/").pop();
    document.title = `${name}: ${run.state} · k3rl`;
    Object.assign(byId("name"), { textContent: name, title: run.path });
    draw(byId("state"), run.state, badge);
    await view.refresh(run);
    report(null);
  } catch (error) {
    report(error);
  }
}

async function poll() {
  if (!document.hidden || !opened.size) await refresh();
  setTimeout(poll, POLL_MS);
}

addEventListener("hashchange", refresh);
addEventListener("unhandledrejection", (event) => report(event.reason));
poll();
