// The storefront and live view. Server data is inserted only as text, never as HTML.

/**
 * @typedef {{id: number, name: string, category: string, description: string, price_cents: number,
 *   stock: number, rating: number | null}} Product
 * @typedef {{db_queries: number, p50_ms: number, p99_ms: number, errors: number, timeouts: number}} DropReport
 * @typedef {{requests: number, db_queries: number, p99_ms: number}} Sample
 */

const currencyFormat = new Intl.NumberFormat("en", { style: "currency", currency: "USD" });

/** @type {(count: number) => string} */
const formatCount = (count) => count.toLocaleString("en");

/** @type {(ms: number) => string} */
const formatDuration = (ms) => (ms >= 1000 ? `${(ms / 1000).toFixed(1)} s` : `${ms.toFixed(ms < 10 ? 1 : 0)} ms`);

/** @type {(selector: string, parent?: ParentNode) => HTMLElement} */
const getElement = (selector, parent = document) => /** @type {HTMLElement} */ (parent.querySelector(selector));

/** @type {(id: string) => DocumentFragment} */
const cloneTemplate = (id) =>
  document.importNode(/** @type {HTMLTemplateElement} */ (getElement(`#${id}`)).content, true);

/** @type {(parent: ParentNode, fields: Record<string, string>) => void} */
function setFields(parent, fields) {
  for (const [name, text] of Object.entries(fields)) getElement(`[data-field="${name}"]`, parent).textContent = text;
}

/** @type {(path: string, init?: RequestInit) => Promise<Response>} */
async function fetchOrThrow(path, init) {
  const response = await fetch(path, { cache: "no-store", ...init });
  if (response.ok) return response;
  const body = await response.json().catch(() => ({}));
  throw new Error(body.error ?? `The server returned status ${response.status}.`, { cause: response.status });
}

/** @type {(action: () => Promise<unknown>) => Promise<void>} */
async function runWithErrorDisplay(action) {
  getElement("#error").textContent = "";
  try {
    await action();
  } catch (error) {
    getElement("#error").textContent = error instanceof Error ? error.message : String(error);
  }
}

/** @type {(cacheStatus: string) => string} */
function parseCacheSource(cacheStatus) {
  if (cacheStatus.includes("stale")) return "stale copy";
  if (cacheStatus.includes("detail=memory")) return "memory";
  if (cacheStatus.includes("detail=redis")) return "Redis";
  return cacheStatus.includes("collapsed") ? "shared query" : "database";
}

/** @type {(card: HTMLElement, id: number) => Promise<void>} */
async function loadProduct(card, id) {
  const started = performance.now();
  const response = await fetchOrThrow(`/api/products/${id}`);
  /** @type {Product} */
  const product = await response.json();
  const source = parseCacheSource(response.headers.get("cache-status") ?? "");
  card.dataset.source = source;
  setFields(card, {
    name: product.name,
    category: product.category,
    description: product.description,
    details: `★ ${product.rating?.toFixed(1) ?? "–"} · ${product.stock ? `${formatCount(product.stock)} left` : "sold out"}`,
    price: currencyFormat.format(product.price_cents / 100),
    source: `${source} · ${formatDuration(performance.now() - started)}`,
  });
  getElement("button", card).toggleAttribute("disabled", product.stock === 0);
}

/** @type {(product: Product) => Promise<HTMLElement>} */
async function createProductCard({ id }) {
  const card = getElement("article", cloneTemplate("product"));
  getElement("button", card).onclick = () =>
    runWithErrorDisplay(() =>
      fetchOrThrow(`/api/products/${id}/purchase`, { method: "POST" }).finally(() => loadProduct(card, id)),
    );
  await loadProduct(card, id);
  return card;
}

/** @type {() => Promise<void>} */
async function loadProducts() {
  const sort = /** @type {HTMLSelectElement} */ (getElement("#sort")).value;
  /** @type {{products: Product[]}} */
  const { products } = await (await fetchOrThrow(`/api/products?per_page=8&sort=${sort}`)).json();
  getElement(".products").replaceChildren(...(await Promise.all(products.map(createProductCard))));
}

/** @type {Record<string, string>} */
const adminHeaders = {};

/** @type {(mode: string) => Promise<Response>} */
async function startDrop(mode) {
  try {
    return await fetchOrThrow(`/demo/drop/${mode}`, { method: "POST", headers: adminHeaders });
  } catch (error) {
    const token = error instanceof Error && error.cause === 403 && prompt("Admin token");
    if (!token) throw error;
    adminHeaders.authorization = `Bearer ${token}`;
    return startDrop(mode);
  }
}

/** @type {(panel: HTMLElement) => Promise<void>} */
async function runDrop(panel) {
  const buttons = document.querySelectorAll(".drops button");
  for (const button of buttons) button.toggleAttribute("disabled", true);
  getElement("button", panel).textContent = "Running…";
  try {
    /** @type {DropReport} */
    const report = await (await startDrop(panel.dataset.mode ?? "")).json();
    setFields(panel, {
      db_queries: formatCount(report.db_queries),
      unit: report.db_queries === 1 ? "database query" : "database queries",
      p50: formatDuration(report.p50_ms),
      p99: formatDuration(report.p99_ms),
      failed: formatCount(report.errors + report.timeouts),
    });
  } finally {
    for (const button of buttons) button.toggleAttribute("disabled", false);
    getElement("button", panel).textContent = "Run the drop";
  }
}

/** @type {[keyof Sample, string, (value: number) => string][]} */
const series = [
  ["requests", "Requests a second", formatCount],
  ["db_queries", "Database queries a second", formatCount],
  ["p99_ms", "p99 latency", formatDuration],
];

/** @type {() => Promise<void>} */
async function drawCharts() {
  /** @type {Sample[]} */
  const samples = await (await fetchOrThrow("/demo/timeline")).json();
  const charts = series.map(([name, title, format]) => {
    const chart = getElement("figure", cloneTemplate("chart"));
    const peak = Math.max(...samples.map((sample) => sample[name]));
    const bars = samples.map(({ [name]: value }, index) =>
      value ? `M${index * 10} 100v-${2 + (98 * value) / peak}h8V100z` : "",
    );
    chart.dataset.series = name;
    setFields(chart, { title, peak: `peak ${format(peak)}` });
    getElement("path", chart).setAttribute("d", bars.join(""));
    return chart;
  });
  getElement(".charts").replaceChildren(...charts);
}

for (const panel of /** @type {NodeListOf<HTMLElement>} */ (document.querySelectorAll("[data-mode]"))) {
  panel.append(cloneTemplate("drop"));
  getElement("button", panel).onclick = () => runWithErrorDisplay(() => runDrop(panel));
}
getElement("#sort").onchange = getElement("#reload").onclick = () => runWithErrorDisplay(loadProducts);
runWithErrorDisplay(() => Promise.all([loadProducts(), drawCharts()]));
setInterval(async () => {
  const [errorElement, offlineMessage] = [getElement("#error"), "The server is not responding."];
  try {
    await drawCharts();
    if (errorElement.textContent === offlineMessage) errorElement.textContent = "";
  } catch {
    errorElement.textContent = offlineMessage;
  }
}, 1000);
