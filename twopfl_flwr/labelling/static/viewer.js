// Shows one image, with zoom and pan. Each new image starts fitted.

const MAX_ZOOM = 32;

export class Viewer {
  #image = null;
  #zoom = 1;
  #x = 0;
  #y = 0;

  constructor(stage, caption) {
    this.stage = stage;
    this.caption = caption;
    new ResizeObserver(() => this.#fit()).observe(stage);
    stage.onwheel = (event) => {
      event.preventDefault();
      this.zoomBy(Math.exp(-event.deltaY / 500), event.offsetX, event.offsetY);
    };
    stage.ondblclick = (event) => this.toggle(event.offsetX, event.offsetY);
    stage.onpointerdown = (event) => stage.setPointerCapture(event.pointerId);
    stage.onpointermove = (event) => {
      if (!stage.hasPointerCapture(event.pointerId)) return;
      this.#x += event.movementX;
      this.#y += event.movementY;
      this.#place();
    };
  }

  show(image) {
    this.#image = image;
    this.stage.replaceChildren(image ?? "");
    this.caption.textContent = "";
    this.#fit();
  }

  // The point at x, y stays where it is.
  zoomBy(factor, x = this.stage.clientWidth / 2, y = this.stage.clientHeight / 2) {
    if (!this.#image) return;
    const least = Math.min(this.#fitted, 1);
    const zoom = clamp(this.#zoom * factor, least, Math.max(this.#fitted, MAX_ZOOM));
    this.#x = x - ((x - this.#x) * zoom) / this.#zoom;
    this.#y = y - ((y - this.#y) * zoom) / this.#zoom;
    this.#zoom = zoom;
    this.#place();
  }

  toggle(x, y) {
    if (this.#image && this.#zoom === this.#fitted) this.zoomBy(1 / this.#zoom, x, y);
    else this.#fit();
  }

  get #fitted() {
    const { naturalWidth, naturalHeight } = this.#image;
    return Math.min(this.stage.clientWidth / naturalWidth, this.stage.clientHeight / naturalHeight);
  }

  #fit() {
    if (!this.#image) return;
    this.#zoom = this.#fitted;
    this.#place();
  }

  #place() {
    if (!this.#image) return;
    const { naturalWidth: width, naturalHeight: height, style } = this.#image;
    // Centred where it is smaller than the stage; otherwise it may not be dragged off it.
    const within = (offset, spare) => (spare > 0 ? spare / 2 : clamp(offset, spare, 0));
    this.#x = within(this.#x, this.stage.clientWidth - width * this.#zoom);
    this.#y = within(this.#y, this.stage.clientHeight - height * this.#zoom);
    style.transform = `translate(${this.#x}px, ${this.#y}px) scale(${this.#zoom})`;
    this.caption.textContent = `${width}×${height}, ${Math.round(100 * this.#zoom)}%`;
  }
}

function clamp(value, low, high) {
  return Math.min(Math.max(value, low), high);
}
