"use strict";

/** An element. Children that are strings become text, so no run's content is ever read as HTML. */
function make(tag, properties = {}, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  for (const child of children.flat()) if (child || child === 0) element.append(child);
  return element;
}

const tip = document.getElementById("tip");

/** Rows are [name, value, whether it stands out]. */
function showTip(heading, rows, x, y) {
  const lines = rows.map(([name, value, current]) =>
    make("div", { className: current ? "current" : "" }, make("span", {}, name), make("span", {}, value)));
  tip.replaceChildren(make("b", {}, heading), ...lines);
  tip.hidden = false;
  tip.style.left = "0";
  const { width, height } = tip.getBoundingClientRect();
  tip.style.left = `${Math.max(4, Math.min(x + 12, innerWidth - width - 20))}px`;
  tip.style.top = `${y + 18 + height > innerHeight ? y - height - 22 : y + 18}px`;
}

function hideTip() {
  tip.hidden = true;
}

function readOut(chart) {
  const series = [...chart.querySelectorAll("[data-readings]:not([data-readings=''])")].map((group) => ({
    name: group.dataset.name || "value",
    readings: group.dataset.readings.split(" ").map((reading) => reading.split(",")),
  }));
  if (!series.length) return;
  chart.onpointerleave = hideTip;
  chart.onpointermove = ({ clientX, clientY }) => {
    const { x } = new DOMPoint(clientX, clientY).matrixTransform(chart.getScreenCTM().inverse());
    const nearer = (a, b) => (Math.abs(b[0] - x) < Math.abs(a[0] - x) ? b : a);
    const nearest = series.map(({ readings }) => readings.reduce(nearer));
    const at = nearest.reduce(nearer)[1];
    const rows = nearest.map(([, step, value], index) =>
      [series[index].name + (step === at ? "" : ` (at ${step})`), value]);
    showTip(`at ${at}`, rows, clientX, clientY);
  };
}

document.querySelectorAll("figure svg").forEach(readOut);
addEventListener("scroll", hideTip, { passive: true });
document.getElementById("theme").onclick = () => {
  const { style } = document.documentElement;
  const now = style.colorScheme || (matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light");
  style.colorScheme = now === "dark" ? "light" : "dark";
};
