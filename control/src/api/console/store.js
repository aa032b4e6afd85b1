// What the console knows of the appliance. It asks once a second, for the status, the counters, and whatever else the
// present view has read.

import { credential, Refusal, renewTicket, request, signOut, unlessUnauthorized } from "./api.js";
import { announce, redraw } from "./dom.js";

const INTERVAL_MS = 1000;
/** An answer that takes longer than this makes the figures stale. */
const PATIENCE_MS = 4000;

export const store = {
  /** Views are drawn only once there is one. */
  status: /** @type {Status} */ (/** @type {unknown} */ (null)),
  /** The last two readings of the counters, if rates can be had from them. */
  readings: /** @type {[Stats, Stats] | null} */ (null),
  stats: /** @type {Stats | null} */ (null),
  /** When the appliance last answered. */
  time: 0,
  isStale: false,
  /** Why the last round failed, if the appliance itself said why. */
  failure: "",
  /** When the console first saw the health `down`, while that lasts. */
  downSince: 0,
  /** Even reading needs a token. */
  isLocked: false,
};

/** @type {Map<string, any>} */
const answers = new Map();
/** @type {Set<string>} */
let wanted = new Set();

/**
 * The latest answer of a route, which is kept fresh for as long as the view reads it. It is undefined until the first
 * has come, and may be a `Refusal`.
 * @param {string} path
 */
export function watch(path) {
  if (!answers.has(path)) {
    answers.set(path, undefined);
    load(path).then(redraw, () => {});
  }
  wanted.add(path);
  return answers.get(path);
}

/** @type {(path: string) => any[] | undefined} */
export function watchList(path) {
  const answer = watch(path);
  return answer instanceof Refusal ? [] : answer;
}

/**
 * Runs `draw`, and forgets the routes that it no longer watches.
 * @param {() => void} draw
 */
export function watching(draw) {
  wanted = new Set();
  draw();
  for (const path of answers.keys()) if (!wanted.has(path)) answers.delete(path);
}

/** @param {string} path */
async function load(path) {
  const answer = await request("GET", path).then(
    ({ body }) => body,
    (error) => (error instanceof Refusal ? error : Promise.reject(error)),
  );
  if (answers.has(path)) answers.set(path, answer);
}

function endSession() {
  signOut();
  announce("You are signed out, because the appliance has restarted or its token has changed.");
}

/** @returns {Promise<void>} */
async function readAll() {
  // Each try would be logged as a refusal, for as long as the tab is open.
  if (store.isLocked && !credential()) return;
  if (!(await renewTicket())) endSession();
  const sent = credential();
  /** @type {Status | undefined} */
  const status = (await unlessUnauthorized(request("GET", "status")))?.body;
  if (sent && sent === credential() && (status?.token ?? "none") === "none") {
    // It may have restarted between the two requests.
    if ((await renewTicket()) && credential() !== sent) return readAll();
    endSession();
  }
  store.isLocked = !status;
  if (!status) return;
  const [{ body: stats }] = await Promise.all([request("GET", "stats"), ...[...answers.keys()].map(load)]);
  // Counters begin again with their process, and another token is shown other names.
  const origin = (/** @type {Status} */ { processes, token }) => JSON.stringify([processes, token]);
  const isContinuous = store.stats && !store.isStale && origin(store.status) === origin(status);
  store.readings = isContinuous && store.stats ? [store.stats, stats] : null;
  store.downSince = status.health === "down" ? store.downSince || Date.now() : 0;
  Object.assign(store, { status, stats, time: Date.now() });
}

/** @param {unknown} [error] */
function goStale(error) {
  Object.assign(store, { isStale: true, readings: null, failure: error instanceof Refusal ? error.message : "" });
  redraw();
}

let round = Promise.resolve();
let timer = 0;

/** Ends with a round that began after the call. */
export function refresh() {
  round = round.then(async () => {
    clearTimeout(timer);
    const patience = setTimeout(goStale, PATIENCE_MS);
    await readAll().then(() => {
      store.isStale = false;
      dispatchEvent(new Event("reading"));
      redraw();
    }, goStale);
    clearTimeout(patience);
    timer = setTimeout(refresh, INTERVAL_MS);
  });
  return round;
}
