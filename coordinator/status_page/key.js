// The API key, and the dialog that asks for it.

import { byId } from "./dom.js";

const STORED_AS = "sfi-api-key";
let key = "";
let asking = null; // settles when the dialog is answered

// Browsers that block storage throw. The key then lasts until the page is reloaded.
function withStorage(use) {
  try {
    use(sessionStorage);
  } catch (error) {
    if (error.name !== "SecurityError") throw error;
  }
}

withStorage((storage) => (key = storage.getItem(STORED_AS) ?? ""));

// A header holds bytes, one in each character.
export function authorization() {
  return `Bearer ${String.fromCharCode(...new TextEncoder().encode(key))}`;
}

// Resolves once there is another key to try than the one in `refused`.
export async function replaceKey(refused) {
  if (refused !== authorization()) return;
  asking ??= new Promise((resolve) => {
    const dialog = byId("key-dialog");
    byId("key-error").textContent = key
      ? "That key is wrong. Enter the one that the server was started with: its --api-key, " +
        "--api-key-file or SFI_API_KEY."
      : "";
    dialog.onclose = () => asking && dialog.showModal(); // nothing works without the key
    byId("key-form").onsubmit = (event) => {
      event.preventDefault();
      key = byId("key").value.trim();
      byId("key").value = "";
      withStorage((storage) => storage.setItem(STORED_AS, key));
      asking = null;
      dialog.close();
      resolve();
    };
    dialog.showModal();
  });
  await asking;
}
