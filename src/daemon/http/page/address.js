// Keeps what the reader has chosen in the page's address, after the `#`, so that it survives a reload and can be
// shared. An example is `#view=topic&name=orders&partitions.sort=size_bytes`.

export const address = () => new URLSearchParams(location.hash.slice(1));

/** Returns the `href` of the view that these keys describe. */
export const link = (keys) => `#${new URLSearchParams(keys)}`;

/** Sets keys of the address, or removes those that are null or empty. This adds no step to the browser's history. */
export function changeAddress(changes) {
  const keys = address();
  for (const [key, value] of Object.entries(changes)) {
    if (value === null || value === "") keys.delete(key);
    else keys.set(key, value);
  }
  history.replaceState(null, "", link(keys));
  dispatchEvent(new HashChangeEvent("hashchange"));
}

/** Calls `listener` after each change of the address, until `signal` aborts. */
export const onAddressChange = (listener, signal) => addEventListener("hashchange", listener, { signal });

/** Returns the attributes of a button that calls `changeAddress` with these changes. */
export const changingAddress = (changes) => ({ type: "button", "data-changes": JSON.stringify(changes) });

document.addEventListener("click", (event) => {
  const button = event.target.closest("[data-changes]");
  if (button && button.ariaDisabled !== "true") changeAddress(JSON.parse(button.dataset.changes));
});
