// The pictures that wait to be sent with the next message. They come by the button, a paste or a drop.

import { byId, element, setAttributes } from "./dom.js";

const TYPES = ["image/jpeg", "image/png", "image/webp"];

// The page's content security policy allows an image from a data URL, and none from a blob.
function dataUrl(file) {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result);
    reader.onerror = () => reject(reader.error);
    reader.readAsDataURL(file);
  });
}

// An <img> whose `src` is what the server gets. The error that it throws is for the user.
async function pictureOf(file) {
  if (!TYPES.includes(file.type)) throw new Error(`${file.name} is not a JPEG, PNG or WebP picture.`);
  const picture = element("img", "picture");
  try {
    picture.src = await dataUrl(file);
    await picture.decode();
  } catch {
    throw new Error(`${file.name} cannot be read as a picture.`);
  }
  picture.alt = file.name;
  picture.draggable = false; // or a slip of the mouse would attach it again
  return picture;
}

export class Pictures {
  #list = byId("pictures");
  #reads = 0; // under way
  #refusal = "";
  #complain;
  #onChange;

  // `complain` gets the reason why files were not attached, or an empty text if they all were.
  constructor(panel, complain, onChange) {
    this.#complain = complain;
    this.#onChange = onChange;
    this.#takeFromButton();
    this.#takePastes(panel);
    this.#takeDrops(panel);
  }

  get all() {
    return [...this.#list.querySelectorAll("img")];
  }

  get reading() {
    return this.#reads > 0;
  }

  // Takes no more, for this reason. An empty one allows them again.
  refuse(why) {
    this.#refusal = why;
    byId("attach").ariaDisabled = Boolean(why);
  }

  add(picture) {
    const remove = element("button", "remove", "×");
    setAttributes(remove, { type: "button", "aria-label": `Remove ${picture.alt}` });
    const item = element("li", "", picture, remove);
    remove.addEventListener("click", () => {
      item.remove();
      byId("message").focus();
      this.#complain("");
      this.#onChange();
    });
    this.#list.append(item);
    this.#onChange();
  }

  clear() {
    this.#list.replaceChildren();
  }

  #takeFromButton() {
    const chooser = byId("picture-files");
    chooser.accept = TYPES.join();
    byId("attach").addEventListener("click", () => {
      if (this.#refusal) this.#complain(this.#refusal);
      else chooser.click();
    });
    chooser.addEventListener("change", () => {
      this.#attach([...chooser.files]);
      chooser.value = ""; // so that choosing the same file again is a change
    });
  }

  #takePastes(panel) {
    panel.addEventListener("paste", (event) => {
      const { files, types } = event.clipboardData;
      // Office programs add a picture of the text that was copied.
      const isText = types.includes("text/plain") && types.includes("text/html");
      if (isText || !files.length) return;
      event.preventDefault();
      this.#attach([...files]);
    });
  }

  #takeDrops(panel) {
    panel.addEventListener("dragover", (event) => {
      if (!event.dataTransfer.types.includes("Files")) return;
      event.preventDefault();
      panel.classList.add("dropping");
    });
    panel.addEventListener("dragleave", () => panel.classList.remove("dropping"));
    panel.addEventListener("drop", (event) => {
      panel.classList.remove("dropping");
      if (!event.dataTransfer.files.length) return;
      event.preventDefault();
      this.#attach([...event.dataTransfer.files]);
    });
  }

  async #attach(files) {
    if (this.#refusal) {
      this.#complain(this.#refusal);
      return;
    }
    this.#reads += 1;
    const results = await Promise.allSettled(files.map(pictureOf));
    this.#reads -= 1;
    for (const { value } of results) if (value) this.add(value);
    this.#complain(results.flatMap(({ reason }) => reason?.message ?? []).join(" "));
    byId("message").focus();
  }
}
