// Shows the page that the URL's fragment names, and keeps it fresh.
//
// A page is {element, refresh}. `refresh(asked)` draws it for the present URL and resolves to {live, changed}.
// `asked` is false when only the URL's parameters have changed, so that a page with all that it needs makes no call.

import { forgetKey, giveUpReading, isReading, savedKey } from "./api.js";
import { comparePage } from "./compare.js";
import { h, patch } from "./dom.js";
import { capitalized } from "./format.js";
import { here, rememberPlace } from "./place.js";
import { Poller } from "./poller.js";
import { runPage } from "./run/page.js";
import { runsPage } from "./runs.js";
import { endOutageToast } from "./widgets.js";

const THEME_ITEM = "steptrain.theme";
const SLOW_MS = 4000;
const SLOW = { message: "The host is slow to answer, so this page may be out of date." };
const mainElement = document.querySelector("main");
let shown = null;

function pageAt(path, refreshNow) {
  if (path === "" || path === "runs") return runsPage();
  if (path === "compare") return comparePage();
  const id = path.match(/^runs\/([\w-]+)$/)?.[1];
  if (id) return runPage(id, refreshNow);
  const element = h("div.empty", h("h1", "No such page"), h("a.button", { href: "#/" }, "All runs"));
  return { element, refresh: async () => ({ live: false }) };
}

function openPage(path) {
  const page = pageAt(path, () => poller.now());
  let drawnFor = null;
  const poller = new Poller(async () => {
    const fragment = location.hash || "#/";
    let outcome;
    let trouble = null;
    const slow = setInterval(() => shown.poller === poller && isReading() && showTrouble(SLOW, poller), SLOW_MS);
    try {
      outcome = await page.refresh(drawnFor === null || drawnFor === fragment);
    } catch (error) {
      if (error.status === undefined) reportError(error);
      trouble = error;
      outcome = { live: error.status === 0 || error.status === 429 || error.status >= 500, changed: false };
    }
    clearInterval(slow);
    if (shown.poller !== poller) return outcome;
    if (!trouble) endOutageToast();
    showTrouble(trouble, poller);
    if (fragment === (location.hash || "#/")) {
      if (mainElement.ariaBusy === "true") performance.mark("drawn");
      mainElement.ariaBusy = false;
      mainElement.dataset.drawn = fragment;
    }
    drawnFor = fragment;
    return outcome;
  });
  mainElement.replaceChildren(page.element);
  return { path, poller };
}

function showTrouble(error, poller) {
  const onclick = () => {
    giveUpReading();
    poller.now();
  };
  const again = h("button", { onclick }, error?.status === 401 ? "Enter key" : "Try again");
  patch(document.getElementById("trouble"), error && [h("span", capitalized(error.message)), again]);
}

function navigate() {
  const { path } = here();
  rememberPlace();
  mainElement.ariaBusy = true;
  delete mainElement.dataset.drawn;
  if (shown?.path !== path) {
    shown?.poller.stop();
    if (shown) {
      for (const dialog of document.querySelectorAll("dialog")) dialog.close();
      document.querySelector(".toast")?.remove();
      mainElement.focus({ preventScroll: true });
      scrollTo(0, 0);
    }
    document.title = "steptrain";
    shown = openPage(path);
  }
  shown.poller.now();
}

function setUpHeader() {
  const theme = document.getElementById("theme");
  const apply = () => {
    document.documentElement.dataset.theme = theme.value;
    dispatchEvent(new Event("themechange"));
  };
  theme.value = localStorage.getItem(THEME_ITEM) ?? "";
  theme.onchange = () => {
    localStorage.setItem(THEME_ITEM, theme.value);
    apply();
  };
  matchMedia("(prefers-color-scheme: dark)").onchange = apply;
  apply();

  const forget = document.getElementById("forget-key");
  forget.hidden = savedKey() === null;
  forget.onclick = forgetKey;
}

setUpHeader();
addEventListener("hashchange", navigate);
addEventListener("outage", () => shown.poller.now()); // it then polls until the host is back
addEventListener("focus", () => shown.poller.wake());
document.addEventListener("visibilitychange", () => (document.hidden ? shown.poller.sleep() : shown.poller.wake()));
navigate();
