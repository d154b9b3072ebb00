// Draws each figure[data-chart] with uPlot. The data comes from charts.py.

const HEIGHT = 132;
const digits = (value) => value.toLocaleString("en", { maximumSignificantDigits: 3 });

const FORMATS = {
  count: (value) => value.toLocaleString("en", { notation: "compact" }),
  percent: (value) => `${digits(value)}%`,
  seconds: (value) => (value && value < 1 ? `${digits(value * 1000)} ms` : `${digits(value)} s`),
  bytes(value) {
    const power = value < 1 ? 0 : Math.floor(Math.log2(value) / 10);
    return `${digits(value / 1024 ** power)} ${["B", "KiB", "MiB", "GiB", "TiB", "PiB"][power]}`;
  },
};
// The allowed gaps between an axis's ticks. uPlot's defaults would put ticks at half a request or at 4.66 GiB.
const TICKS = {
  count: Array.from({ length: 36 }, (_, n) => [1, 2, 5][n % 3] * 10 ** Math.floor(n / 3)),
  bytes: Array.from({ length: 54 }, (_, n) => 2 ** n),
};

// Returns a CSS variable's colour in the current theme. A canvas cannot use the variable, so a spare property resolves it.
function colour(figure, name) {
  figure.style.caretColor = `var(--${name})`;
  return getComputedStyle(figure).caretColor;
}

// Returns the chart's data with its series reversed, so that the first is painted on top. CSS reverses the legend again.
function read(figure) {
  const chart = JSON.parse(figure.dataset.chart);
  return { ...chart, series: chart.series.toReversed() };
}

const columns = (chart) => [chart.times, ...chart.series.map((series) => series.values)];

// Returns the legend's value for a series: the value under the pointer, or else the latest value.
const shown = (plot, series, index) => (index == null ? plot.data[series].findLast((v) => v != null) : plot.data[series][index]);

function timeOf(seconds, isLong) {
  const fields = isLong ? { month: "short", day: "numeric" } : { hour: "2-digit", minute: "2-digit", hourCycle: "h23" };
  return new Date(seconds * 1000).toLocaleString(undefined, fields);
}

function draw(figure) {
  const chart = read(figure);
  const place = figure.querySelector(".plot");
  const format = (value) => (value == null ? "–" : FORMATS[chart.unit](value));
  const isLong = chart.times.at(-1) - chart.times[0] > 2 * 86400;
  const axis = { stroke: () => colour(figure, "muted"), font: "11px system-ui, sans-serif", ticks: { show: false } };
  const options = {
    width: place.clientWidth,
    height: HEIGHT,
    padding: [8, 14, 0, 0],
    cursor: { y: false, drag: { x: false }, sync: { key: "overview" } },
    legend: { markers: { width: 0, fill: (_, index) => `var(--${chart.series[index - 1]?.colour})` } },
    scales: { y: { range: (_, low, high) => [0, chart.unit === "percent" ? 100 : (high || 1) * 1.05] } },
    axes: [
      { ...axis, size: 22, space: 70, grid: { show: false }, values: (_, ticks) => ticks.map((t) => timeOf(t, isLong)) },
      {
        ...axis,
        size: 56,
        space: 24,
        grid: { stroke: () => colour(figure, "line"), width: 1 },
        values: (_, ticks) => ticks.map(format),
        ...(chart.unit in TICKS && { incrs: TICKS[chart.unit] }),
      },
    ],
    series: [
      { label: "", class: "when", value: (_, time) => (time ? `${isLong ? timeOf(time, true) : ""} ${timeOf(time)}` : "") },
      ...chart.series.map((series) => ({
        label: series.label,
        stroke: () => colour(figure, series.colour),
        width: 1.5,
        spanGaps: series.sparse ?? false,
        dash: series.limit ? [4, 4] : [],
        points: { show: false, filter: isolated, size: 4, fill: () => colour(figure, series.colour) },
        value: (plot, _, series, index) => format(shown(plot, series, index)),
      })),
    ],
  };
  const plot = new uPlot(options, columns(chart), place);
  new ResizeObserver(() => plot.setSize({ width: place.clientWidth, height: HEIGHT })).observe(place);
  addEventListener("refreshed", () => plot.setData(columns(read(figure))));
  addEventListener("themechange", () => plot.redraw(false, true));
  matchMedia("(prefers-color-scheme: dark)").addEventListener("change", () => plot.redraw(false, true));
}

// Returns the indices of the values that have a gap on both sides. No line may reach them, so they are drawn as dots.
function isolated(plot, series) {
  const values = plot.data[series];
  return [...values.keys()].filter((n) => values[n] != null && values[n - 1] == null && values[n + 1] == null);
}

document.querySelectorAll("[data-chart]").forEach(draw);
