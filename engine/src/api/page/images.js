// The images of the message that is being written: chosen, pasted or dropped. Each is a data URL.

import { byId, element } from "./dom.js";

/** Every turn sends all earlier images again, so a larger file is redrawn with at most so many pixels. */
const PLAIN_BYTES = 1 << 20;
const MOST_PIXELS = 1 << 22;

let attached = [];

export const thumbnail = (url) => element("img", { src: url, alt: "Attached image" });

function show(problem) {
  const entry = (url, index) => {
    const remove = () => setImages(attached.toSpliced(index, 1));
    return element("button", { type: "button", ariaLabel: "Remove image", title: "Remove", onclick: remove }, thumbnail(url));
  };
  const alert = problem ? [element("p", { className: "error", role: "alert" }, problem)] : [];
  byId("attached").replaceChildren(...attached.map(entry), ...alert);
}

export const images = () => attached;

export function setImages(urls) {
  attached = urls;
  show();
}

async function read(file) {
  const bitmap = await createImageBitmap(file);
  if (file.size <= PLAIN_BYTES && /^image\/(png|jpeg|webp|gif)$/.test(file.type)) {
    const reader = new FileReader();
    reader.readAsDataURL(file);
    return new Promise((resolve) => (reader.onload = () => resolve(reader.result)));
  }
  const scale = Math.min(1, Math.sqrt(MOST_PIXELS / (bitmap.width * bitmap.height)));
  const canvas = element("canvas", { width: Math.ceil(scale * bitmap.width), height: Math.ceil(scale * bitmap.height) });
  const context = Object.assign(canvas.getContext("2d"), { fillStyle: "white", imageSmoothingQuality: "high" });
  context.fillRect(0, 0, canvas.width, canvas.height);
  context.drawImage(bitmap, 0, 0, canvas.width, canvas.height);
  return canvas.toDataURL("image/jpeg", 0.92);
}

async function attach(files) {
  for (const file of [...files]) {
    try {
      const url = await read(file);
      setImages([...attached, url]);
    } catch {
      return show(`${file.name} is no image that this browser can read.`);
    }
  }
}

/** Takes the files of a paste or a drop, if the model can see. */
function take(event, transfer) {
  if (byId("attach").hidden || !transfer.files.length) return;
  event.preventDefault();
  attach(transfer.files);
}

byId("attach").onclick = () => byId("files").click();
byId("files").onchange = ({ target }) => attach(target.files).then(() => (target.value = ""));
// An office program copies text together with a picture of it.
byId("message").onpaste = (event) => {
  if (!event.clipboardData.types.includes("text/plain")) take(event, event.clipboardData);
};
document.ondrop = (event) => take(event, event.dataTransfer);
document.ondragover = (event) => {
  if (!byId("attach").hidden && event.dataTransfer.types.includes("Files")) event.preventDefault();
};
