// Tests the live view in headless Chromium. CATALOG and CHROMIUM are the paths of the two binaries. If SCREENSHOTS
// is set to a directory, the test saves a screenshot there for each viewport width.

import assert from "node:assert/strict";
import { spawn } from "node:child_process";
import { mkdtemp, rm } from "node:fs/promises";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { createInterface } from "node:readline";
import { test } from "node:test";
import { chromium } from "playwright-core";

/** @type {(t: import("node:test").TestContext) => Promise<string>} */
async function startCatalog(t) {
  const directory = await mkdtemp(join(tmpdir(), "catalog-"));
  const server = spawn(process.env.CATALOG ?? "catalog", ["--listen", "127.0.0.1:0", "--db", join(directory, "db")], {
    env: { ...process.env, CATALOG_ADMIN_TOKEN: "secret" },
    stdio: ["ignore", "pipe", "inherit"],
  });
  t.after(() => server.kill("SIGKILL") && rm(directory, { recursive: true, force: true }));
  for await (const line of createInterface(server.stdout)) return line.replace("Listening on ", "");
  throw new Error("the catalog exited before it started listening");
}

test("live view renders products, cache sources and the results of all three drop modes", async (t) => {
  const url = await startCatalog(t);
  const browser = await chromium.launch({ executablePath: process.env.CHROMIUM });
  t.after(() => browser.close());
  const page = await browser.newPage({ viewport: { width: 1180, height: 900 } });
  /** @type {string[]} */
  const errors = [];
  page.on("pageerror", (error) => errors.push(error.message));
  page.on("console", (message) => message.type() === "error" && errors.push(message.text()));
  page.on("request", (request) => request.url().startsWith(url) || errors.push(request.url()));
  const firstCard = page.locator(".products article").first();

  await page.goto(url);
  await firstCard.getByText(/^database/).waitFor();
  await page.getByRole("button", { name: "Reload" }).click();
  await firstCard.getByText(/^memory/).waitFor();

  /** @type {Record<string, number>} */
  const queryCounts = {};
  for (const mode of ["none", "ttl", "layer"]) {
    const panel = page.locator(`[data-mode="${mode}"]`);
    await panel.getByRole("button").click();
    queryCounts[mode] = Number(await panel.locator("strong", { hasText: /\d/ }).textContent());
  }
  assert.ok(queryCounts.none > 10 && queryCounts.ttl > 1, JSON.stringify(queryCounts));
  assert.equal(queryCounts.layer, 1);
  await page.locator('[data-series="requests"] strong', { hasText: /\d{3}/ }).waitFor();
  assert.equal(await page.locator(".charts path[d^=M]").count(), 3);

  for (const width of [1180, 375]) {
    await page.setViewportSize({ width, height: 900 });
    assert.equal(await page.evaluate(() => document.documentElement.scrollWidth), width);
    if (process.env.SCREENSHOTS) {
      await page.waitForTimeout(2000);
      await page.screenshot({ path: join(process.env.SCREENSHOTS, `live-${width}.png`), fullPage: true });
    }
  }

  const name = "<img src=x onerror=alert(1)><b>bold</b>";
  const headers = { authorization: "Bearer secret" };
  await fetch(`${url}/api/products/1`, { method: "PUT", headers, body: JSON.stringify({ name, stock: 1 }) });
  await firstCard.getByRole("button", { name: "Buy" }).click();
  await firstCard.getByText("sold out").waitFor();
  assert.equal(await firstCard.locator("h3").textContent(), name);
  assert.equal(await firstCard.locator("img, b").count(), 0);
  assert.deepEqual(errors, []);
});
