// A drawing of any size in a scrolling box. Only the part in view is painted.
//
// A subclass gives `size(width)`, `paint(pen, view)`, and `find(x, y, view)`, whose result has a
// `tip` and perhaps a `click`.

const element = (id) => document.getElementById(id);
const colours = new Map();

function colour(name) {
  if (!colours.has(name)) colours.set(name, getComputedStyle(document.body).getPropertyValue(`--${name}`));
  return colours.get(name);
}

// The smallest of 1, 2, 4, ... at which labels that are `pitch` apart have `room`.
const labelStride = (pitch, room) => 2 ** Math.max(0, Math.ceil(Math.log2(room / pitch)));

class Pen {
  constructor(context) {
    this.context = context;
    context.font = "11px system-ui, sans-serif";
    context.textBaseline = "middle";
  }

  fill({ x, y, width, height }, name, alpha = 1) {
    this.path(alpha).fillStyle = colour(name);
    this.context.roundRect(x, y, width, height, Math.min(width, height) > 9 && height < 60 && width < 100 ? 3 : 0);
    this.context.fill();
  }

  outline({ x, y, width, height }, name, gap = 1.5) {
    this.path(1).roundRect(x - gap, y - gap, width + 2 * gap, height + 2 * gap, 3);
    this.stroke(name, 2);
  }

  text(words, x, y, name, align = "center", alpha = 1) {
    Object.assign(this.path(alpha), { fillStyle: name ? colour(name) : "#fff", textAlign: align }).fillText(words, x, y);
  }

  path(alpha) {
    this.context.globalAlpha = alpha;
    this.context.beginPath();
    return this.context;
  }

  stroke(name, lineWidth, dashes = []) {
    Object.assign(this.context, { strokeStyle: colour(name), lineWidth }).setLineDash(dashes);
    this.context.stroke();
  }
}

class Board {
  constructor(id) {
    this.box = element(id);
    this.box.className = "board";
    this.extent = this.box.appendChild(document.createElement("div"));
    this.canvas = this.extent.appendChild(document.createElement("canvas"));
    this.box.addEventListener("scroll", () => this.repaint());
    this.canvas.addEventListener("click", (event) => this.under(event)?.click?.());
    this.canvas.addEventListener("mousemove", (event) => this.hover(event));
    this.canvas.addEventListener("mouseleave", () => (element("tip").hidden = true));
  }

  get view() {
    const { scrollLeft: x, scrollTop: y, clientWidth: width, clientHeight: height } = this.box;
    return { x, y, width, height };
  }

  layOut() {
    // There is room for a scroll bar whether or not one comes.
    const [width, height] = this.size(this.box.offsetWidth - 12);
    Object.assign(this.extent.style, { width: `${width}px`, minWidth: "100%", height: `${height}px` });
    this.repaint();
  }

  repaint() {
    const { view, canvas } = this;
    for (const side of ["width", "height"]) {
      canvas[side] = view[side] * devicePixelRatio;
      canvas.style[side] = `${view[side]}px`;
    }
    const context = canvas.getContext("2d");
    context.scale(devicePixelRatio, devicePixelRatio);
    context.translate(-view.x, -view.y);
    this.paint(new Pen(context), view);
  }

  // Scrolls a rectangle to the middle, unless it is well in view.
  reveal({ x, y, width, height }) {
    const { view } = this;
    if (x < view.x + 120 || x + width > view.x + view.width) this.box.scrollLeft = x - view.width / 2;
    if (y < view.y + 24 || y + height > view.y + view.height) this.box.scrollTop = y - view.height / 2;
  }

  under({ clientX, clientY }) {
    const [{ view }, corner] = [this, this.canvas.getBoundingClientRect()];
    return this.find(view.x + clientX - corner.x, view.y + clientY - corner.y, view);
  }

  hover(event) {
    const [found, tip] = [this.under(event), element("tip")];
    this.canvas.style.cursor = found?.click ? "pointer" : "";
    Object.assign(tip, { hidden: !found, textContent: found?.tip });
    tip.style.left = `${Math.min(event.clientX + 14, innerWidth - tip.offsetWidth - 20)}px`;
    tip.style.top = `${Math.min(event.clientY + 16, innerHeight - tip.offsetHeight - 4)}px`;
  }
}

