// The view and its choices are in the address, after the #, so that they survive a reload and can be linked to.

export function currentAddress() {
  const [view, query] = location.hash.slice(1).split("?");
  return { page: view || "overview", ...Object.fromEntries(new URLSearchParams(query)) };
}

export function link({ page, ...choices }) {
  const query = new URLSearchParams(Object.entries(choices).filter(([, value]) => value)).toString();
  return `#${page}${query && "?"}${query}`;
}

export function goTo(changes) {
  location.hash = link({ ...currentAddress(), ...changes });
}
