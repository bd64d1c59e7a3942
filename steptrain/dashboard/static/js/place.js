// The current page and its parameters. They are in the URL's fragment, which can be shared and never reaches the server.

export function here() {
  const [, path, query] = location.hash.match(/^#?\/?([^?]*)\??(.*)$/s);
  return { path, params: new URLSearchParams(query) };
}

export const param = (name) => here().params.get(name) ?? "";
export const listParam = (name) => [
  ...new Set(
    param(name)
      .split(/[\s,]+/)
      .filter(Boolean),
  ),
];
export const pageParam = (name) => Math.min(1e6, Math.max(1, Number.parseInt(param(name), 10) || 1));

export function linkTo(path, values = {}) {
  const query = new URLSearchParams(Object.entries(values).filter(([, value]) => value));
  return `#/${path}${query.size ? "?" : ""}${String(query).replaceAll("%2C", ",")}`;
}

export const runLink = (id, values) => linkTo(`runs/${id}`, values);

/** This place with some parameters changed. An empty value removes one. */
export function linkWith(changes) {
  const { path, params } = here();
  return linkTo(path, { ...Object.fromEntries(params), ...changes });
}

const placeItem = (path) => `steptrain.place.${path === "runs" ? "" : path}`;

export function rememberPlace() {
  const { path, params } = here();
  sessionStorage.setItem(placeItem(path), params);
}

/** The parameters with which this tab last showed a page. */
export const lastParams = (path) =>
  Object.fromEntries(new URLSearchParams(sessionStorage.getItem(placeItem(path)) ?? ""));

/** A link back to a page as it was left, with its filters, order and ticks, but for these changes. */
export const linkBack = (path, changes) => linkTo(path, { ...lastParams(path), ...changes });

/** Change parameters without adding to the browser's history. */
export function adjust(changes) {
  location.replace(linkWith(changes));
}
