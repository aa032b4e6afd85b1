// Requests to the admin API, and the credential that they carry. There is no cookie, so another site has nothing to use.

const READ_TIMEOUT_MS = 15000;
/** Longer than the appliance gives an exchange. */
const CHANGE_TIMEOUT_MS = 65000;
const CREDENTIAL = "rocewell-credential";

/** Only ever in memory, to renew the ticket. */
let token = "";

export class Refusal extends Error {
  /** @param {{code: string, error: string, field?: string}} body */
  constructor({ code, error, field }) {
    super(error);
    this.code = code;
    this.field = field;
  }
}

/** @type {(error: unknown, ...codes: string[]) => boolean} */
export const isRefusal = (error, ...codes) => error instanceof Refusal && codes.includes(error.code);

/**
 * A template tag that keeps each name within its own segment of a route.
 * @type {(parts: TemplateStringsArray, ...names: (string | number)[]) => string}
 */
export const route = (parts, ...names) => String.raw(parts, ...names.map(encodeURIComponent));

/** @typedef {{body?: object, query?: Record<string, unknown>, tag?: string | null, headers?: Record<string, string>}} Options */
/** @typedef {{status: number, headers: Headers, tag: string | null, body: any}} Answer */

/** @type {(method: string, path: string, options?: Options) => Promise<Answer>} */
export async function request(method, path, { body, query = {}, tag, headers = authorization() } = {}) {
  // A browser would resolve these, and so reach another route.
  if (path.split("/").some((segment) => /^\.{0,2}$/.test(segment))) {
    throw new Refusal({ code: "invalid", error: "a name cannot be empty, or be one or two dots" });
  }
  const url = new URL(`api/v1/${path}`, location.href);
  for (const [name, value] of Object.entries(query)) if (value !== null) url.searchParams.set(name, String(value));
  const response = await fetch(url, {
    method,
    headers: { ...headers, ...(tag && { "If-Match": tag }), ...(body && { "Content-Type": "application/json" }) },
    body: body && JSON.stringify(body),
    cache: "no-store",
    credentials: "omit",
    redirect: "error",
    signal: AbortSignal.timeout(method === "GET" ? READ_TIMEOUT_MS : CHANGE_TIMEOUT_MS),
  });
  const isJson = response.headers.get("Content-Type")?.includes("json");
  const answer = await (isJson ? response.json() : response.text());
  const { ok, status } = response;
  if (!ok && !response.headers.has("rocewell-proof")) {
    throw new Refusal(isJson ? answer : { code: "unavailable", error: `the answer has status ${status}` });
  }
  // As a proxy's own page would be.
  if (!isJson && answer && path !== "config") {
    throw new Refusal({ code: "unavailable", error: "something other than the appliance has answered" });
  }
  return { status, headers: response.headers, tag: response.headers.get("ETag"), body: answer };
}

/** @type {(answer: Promise<Answer>) => Promise<Answer | null>} */
export const unlessUnauthorized = (answer) =>
  answer.catch((error) => (isRefusal(error, "unauthorized") ? null : Promise.reject(error)));

/** @returns {Record<string, string>} */
function authorization() {
  return credential() ? { Authorization: `Bearer ${credential()}` } : {};
}

export const credential = () => sessionStorage.getItem(CREDENTIAL);

export function signOut() {
  token = "";
  sessionStorage.removeItem(CREDENTIAL);
}

/** @type {(secret: string, ...words: string[]) => Promise<string>} */
async function mac(secret, ...words) {
  const bytes = (/** @type {string} */ text) => new TextEncoder().encode(text);
  const key = await crypto.subtle.importKey("raw", bytes(secret), { name: "HMAC", hash: "SHA-256" }, false, ["sign"]);
  const digest = new Uint8Array(await crypto.subtle.sign("HMAC", key, bytes(words.join(" "))));
  return Array.from(digest, (byte) => byte.toString(16).padStart(2, "0")).join("");
}

/**
 * The commands' exchange (api/proof.rs). The appliance proves that it has the token, and is then sent a ticket that
 * only its present process takes. So whoever has the port next learns nothing of use.
 * @type {(secret: string) => Promise<string | null>}
 */
async function ticketFor(secret) {
  const nonce = crypto.randomUUID();
  const headers = { "rocewell-challenge": `${nonce} ${await mac(secret, "challenge", nonce)}` };
  const answer = await unlessUnauthorized(request("GET", "log-level", { headers }));
  const [address, run, proof] = answer?.headers.get("rocewell-proof")?.split(" ") ?? [];
  return proof === (await mac(secret, "proof", nonce, address, run)) ? mac(secret, "ticket", run) : null;
}

/**
 * Which token it was. One that is wrong changes nothing.
 * @type {(secret: string) => Promise<Status["token"]>}
 */
export async function signIn(secret) {
  // A header can hold only such characters, and so can a token.
  if (!/^[!-~]+$/.test(secret)) return "none";
  // Browsers have no HMAC on plain HTTP, except on loopback.
  const bearer = isSecureContext ? await ticketFor(secret) : secret;
  if (!bearer) return "none";
  const status = await unlessUnauthorized(request("GET", "status", { headers: { Authorization: `Bearer ${bearer}` } }));
  if (!status || status.body.token === "none") return "none";
  token = secret;
  sessionStorage.setItem(CREDENTIAL, bearer);
  return status.body.token;
}

/**
 * A restart ends a ticket, and the appliance would record the old one as a wrong token.
 * @returns {Promise<boolean>} False if the appliance no longer has the token.
 */
export async function renewTicket() {
  const secret = token;
  if (!secret || !isSecureContext) return true;
  const ticket = await ticketFor(secret);
  // The operator may have signed in anew meanwhile.
  if (token !== secret) return true;
  if (ticket) sessionStorage.setItem(CREDENTIAL, ticket);
  return ticket !== null;
}
