// The images and files that a recipe has logged. Each image is a call, so only those on show are fetched.

import { get, runPath } from "../api.js";
import { h, patch } from "../dom.js";
import { byteSize, count } from "../format.js";
import { pageParam } from "../place.js";
import { isLive } from "../poller.js";
import { card, nothing, pagedTable, pager, working } from "../widgets.js";
import { loggedBlob, saveFile } from "./downloads.js";

const IMAGE_NAMES_A_PAGE = 12;
const MOST_KEPT_IMAGES = 60;

export function filesTab() {
  const element = h("div.stack");
  /** By name, the batch that the user has picked. Without one, the newest image is shown. */
  const picked = new Map();
  /** By hash: {} while it is fetched, then {url} or {error}. */
  const pictures = new Map();
  let [files, cursor, warnings, run] = [[], 0, [], null];

  async function load({ id }) {
    const answer = await get(runPath(id, "files"), { cursor });
    if (answer.reset || !cursor || answer.warnings.length) warnings = answer.warnings;
    [files, cursor] = [answer.reset ? answer.files : [...files, ...answer.files], answer.cursor];
    for (const [hash, { error }] of pictures) if (error && error.status !== 409) pictures.delete(hash);
  }

  function pictureOf(file) {
    const picture = pictures.get(file.sha256) ?? {};
    if (!pictures.delete(file.sha256)) {
      loggedBlob(run.id, file)
        .then(pngUrl)
        .then(
          (url) => (picture.url = url),
          (error) => (picture.error = error),
        )
        .then(() => draw(run));
    }
    pictures.set(file.sha256, picture); // last, so that the first is the one that was shown longest ago
    if (pictures.size > MOST_KEPT_IMAGES) pictures.delete(pictures.keys().next().value);
    return picture;
  }

  function downloadButton(file) {
    const name = file.kind === "image" ? `${file.name}-${file.batch}.png` : file.file_name;
    return h("button", { onclick: working(async () => saveFile(name, await loggedBlob(run.id, file))) }, "Download");
  }

  function imageTile([name, images]) {
    const file = images.find(({ batch }) => batch === picked.get(name)) ?? images.at(-1);
    const { url, error } = pictureOf(file);
    const onchange = ({ target }) => {
      picked.set(name, images[target.valueAsNumber].batch);
      draw(run);
    };
    const slider = { type: "range", max: images.length - 1, value: images.indexOf(file), onchange };
    return h(
      "li",
      { key: name },
      h("b", { title: name }, name),
      url ? h("img", { src: url, alt: `${name} at batch ${file.batch}` }) : h("p.muted", error?.message ?? "Loading"),
      h("input", { ...slider, "aria-label": `Batch of ${name}`, disabled: images.length < 2 }),
      h("div", h("span.muted", `Batch ${count(file.batch)}, epoch ${count(file.epoch)}`), downloadButton(file)),
    );
  }

  function imageCard(images) {
    const named = [...Map.groupBy(images, ({ name }) => name)];
    const page = Math.min(pageParam("images"), Math.ceil(named.length / IMAGE_NAMES_A_PAGE));
    const shown = named.slice((page - 1) * IMAGE_NAMES_A_PAGE, page * IMAGE_NAMES_A_PAGE);
    return card(
      "Images",
      h("ul.images", shown.map(imageTile)),
      pager(page, IMAGE_NAMES_A_PAGE, named.length, "images"),
    );
  }

  function fileCard(others) {
    const columns = [
      { name: "name", label: "Name", style: "text", by: (each) => each.name, cell: (each) => each.name },
      { label: "File", style: "text", cell: (each) => each.file_name },
      { name: "batch", label: "Batch", style: "number", by: (each) => each.batch, cell: (each) => count(each.batch) },
      { label: "Epoch", style: "optional", cell: (each) => count(each.epoch) },
      { label: "Size", style: "optional", cell: (each) => byteSize(each.size) },
      { label: "Actions", style: "actions", cell: downloadButton },
    ];
    const keyOf = (each) => `${each.batch} ${each.name}`;
    return card("Files", pagedTable({ columns, rows: others.toReversed(), keyOf }));
  }

  function draw(latest) {
    run = latest;
    const { image: images, file: others } = Object.groupBy(files, ({ kind }) => kind);
    const none = isLive(run.status)
      ? "What the recipe gives to log_image and log_file is shown from the next checkpoint on."
      : "The recipe kept nothing with log_image or log_file.";
    patch(
      element,
      warnings.length > 0 && h("p.muted", warnings.join(" ")),
      images && imageCard(images),
      others && fileCard(others),
      !files.length && h("div.card", nothing(run.spec.search ? "A search's files are its winner's." : none)),
    );
  }

  return { element, load, draw };
}

/** The content security policy allows images only as data. The type is fixed, so no bytes are taken for SVG. */
function pngUrl(blob) {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result);
    reader.onerror = () => reject(reader.error);
    reader.readAsDataURL(new Blob([blob], { type: "image/png" }));
  });
}
