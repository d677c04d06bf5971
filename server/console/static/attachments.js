// The playground's images: pasted, dropped or chosen.

import { box, button, element, paragraph, span } from "./dom.js";

// `onImages` gets each image as `{reference, name, url}`, where the URL holds the whole file.
export function acceptPastedAndDropped(onImages, signal) {
  const take = (event, { files }) => {
    if (files.length === 0) return; // Text is pasted and dropped as usual.
    event.preventDefault();
    readImages(files).then(onImages);
  };
  // A spreadsheet copies its cells both as text and as a picture. In a field, the text is what is meant.
  const isText = ({ target, clipboardData }) => target.matches?.("input, textarea") && clipboardData.types.includes("text/plain");
  addEventListener("paste", (event) => isText(event) || take(event, event.clipboardData), { signal });
  addEventListener("drop", (event) => take(event, event.dataTransfer), { signal });
  addEventListener("dragover", (event) => event.dataTransfer.types.includes("Files") && event.preventDefault(), { signal });
}

export function attachments(images, readsImages, onImages, onRemove) {
  const chooser = element("input", { type: "file", accept: "image/*", multiple: true, hidden: true });
  chooser.onchange = () => readImages(chooser.files).then(onImages);
  return [
    images.length > 0 && box("attachments", images.map((image, index) => element("figure", {},
      element("img", { src: image.url, alt: "No preview" }),
      element("figcaption", { className: "muted" }, image.reference ?? image.name),
      button("Remove", () => onRemove(index))))),
    readsImages && box("row actions", chooser, button("Choose an image", () => chooser.click()), span("muted", "Or paste one, or drop one on this page.")),
    !readsImages && images.length > 0 && paragraph("warn", "This decider reads only text, so it will refuse a request with images."),
  ];
}

function readImages(files) {
  const read = (file) => new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve({ reference: null, name: file.name, url: reader.result });
    reader.onerror = () => reject(new Error(`${file.name} cannot be read.`));
    reader.readAsDataURL(file);
  });
  return Promise.all([...files].map(read));
}
