// Calls to the server, and the form that asks for a key when one is refused. The key lasts as long as the tab.

const keyForm = document.getElementById("key-form");
const keyField = document.getElementById("key");

export function onNewKey(callback) {
  keyForm.onsubmit = (event) => {
    event.preventDefault();
    sessionStorage.setItem("key", keyField.value.trim());
    keyField.value = "";
    callback();
  };
}

export function hideKeyForm() {
  keyForm.hidden = true;
}

export function get(route, parameters = {}) {
  const given = Object.entries(parameters).filter(([, value]) => value !== null && value !== undefined);
  return call(`${route}?${new URLSearchParams(given)}`, { method: "GET" });
}

export const post = (route, json) => call(route, { method: "POST", body: json });

async function call(route, options) {
  // A header cannot hold other characters, so such a key is simply a wrong one.
  const key = (sessionStorage.getItem("key") ?? "").replace(/[^\x20-\x7e]/g, "?");
  const headers = { "content-type": "application/json", authorization: `Bearer ${key}` };
  const response = await fetch(`console/${route}`, { ...options, headers }).catch(() => {
    throw new Error("The server cannot be reached.");
  });
  const reply = await response.json().catch(() => ({}));
  if (response.ok) return reply;
  const error = new Error(messageIn(reply) ?? `The server replied ${response.status}.`);
  if (response.status === 401) {
    error.needsKey = true;
    askForKey(error.message, key);
  }
  throw error;
}

function askForKey(refusal, triedKey) {
  const forCallers = triedKey ? "That key is wrong." : "Enter an API key, or the operator's key.";
  document.getElementById("key-problem").textContent = refusal.includes("operator") ? refusal : forCallers;
  if (keyForm.hidden) {
    keyForm.hidden = false;
    keyField.focus();
  }
}

function messageIn({ detail }) {
  if (!Array.isArray(detail)) return detail?.message;
  return detail.map((problem) => `${problem.loc.slice(1).join(".")}: ${problem.msg}`).join("; ");
}
