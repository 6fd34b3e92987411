// Tables with a row for each rank. A subclass gives `columns`, `paintCell` and `findCell`.

const MARGIN = { x: 28, y: 18 };

class Grid extends Board {
  constructor(id, widest, tallest) {
    super(id);
    Object.assign(this, { widest, tallest });
  }

  size(width) {
    const within = (most, room, count) => Math.max(5, Math.min(most, Math.floor(room / count)));
    const room = parseFloat(getComputedStyle(this.box).maxHeight) - MARGIN.y - 4;
    this.pitch = { x: within(this.widest, width - MARGIN.x + 6, this.columns), y: within(this.tallest, room, ranks.length) };
    return [MARGIN.x + this.columns * this.pitch.x + 2, MARGIN.y + ranks.length * this.pitch.y + 2];
  }

  rectangle(row, column) {
    const { x, y } = this.pitch;
    const gap = Math.min(x, y) > 12 ? 2 : 1;
    return { x: MARGIN.x + column * x, y: MARGIN.y + row * y, width: x - gap, height: y - gap };
  }

  paint(pen, view) {
    const range = (axis, length, count) => {
      const first = Math.floor(view[axis] / this.pitch[axis]);
      const end = Math.min(count, first + Math.ceil(length / this.pitch[axis]) + 1);
      return Array.from({ length: end - first }, (_, index) => first + index);
    };
    const [rows, columns] = [range("y", view.height, ranks.length), range("x", view.width, this.columns)];
    for (const row of rows) for (const column of columns) this.paintCell(pen, this.rectangle(row, column), row, column);
    this.paintMarks?.(pen);
    pen.fill({ ...view, width: MARGIN.x - 3 }, "card");
    pen.fill({ ...view, height: MARGIN.y - 3 }, "card");
    for (const row of rows.filter((each) => each % labelStride(this.pitch.y, 14) === 0)) {
      pen.text(row, view.x + MARGIN.x - 6, MARGIN.y + (row + 0.5) * this.pitch.y, "muted", "right");
    }
    const stride = labelStride(this.pitch.x, 8 + 7 * `${this.columns - 1}`.length);
    for (const column of columns.filter((each) => each % stride === 0)) {
      pen.text(column, MARGIN.x + (column + 0.5) * this.pitch.x, view.y + 8, "muted");
    }
  }

  find(x, y, view) {
    const [row, column] = [(y - MARGIN.y) / this.pitch.y, (x - MARGIN.x) / this.pitch.x].map(Math.floor);
    const isInside = x >= view.x + MARGIN.x && y >= view.y + MARGIN.y && row < ranks.length && column < this.columns;
    return isInside ? this.findCell(row, column) : null;
  }
}

// The chunks of every rank's input or output.
class Chunks extends Grid {
  constructor() {
    super("chunks", 44, 22);
  }

  get buffer() {
    return element("chooser").elements.buffer.value;
  }

  get columns() {
    return data.run[this.buffer][0].length;
  }

  paintCell(pen, box, rank, index) {
    const chunk = [rank, this.buffer, index];
    const move = moveOf(chunk);
    if (faultyChunks.has(chunk.join())) pen.fill(box, "bad");
    else if (!move) pen.fill(box, "stripe");
    else pen.fill(box, "accent", choice.path?.moves.has(move) ? 1 : 0.25);
  }

  paintMarks(pen) {
    const [rank, buffer, index] = choice.chunk ?? [];
    if (buffer === this.buffer) pen.outline(this.rectangle(rank, index), "ink", 1);
  }

  findCell(rank, index) {
    const chunk = [rank, this.buffer, index];
    return { tip: chunkName(chunk), click: () => chooseChunk(chunk) };
  }
}

// The bytes from each rank to each other one.
class Traffic extends Grid {
  constructor() {
    super("traffic", ranks.length > 16 ? 16 : 84, 30);
    this.columns = ranks.length;
    this.links = new Map(data.links.map(([from, to, chunks, bytes]) => [`${from},${to}`, { chunks, bytes }]));
    this.most = greatest([...this.links.values()], (link) => link.chunks);
    const busiest = [...this.links.values()].find((link) => link.chunks === this.most);
    const scale = busiest ? ` The strongest colour is ${busiest.bytes}. Links off a chosen path are grey.` : "";
    element("traffic-hint").textContent = `Rows send, and columns receive.${scale}`;
  }

  paintCell(pen, box, from, to) {
    const link = this.links.get(`${from},${to}`);
    if (!link) return pen.fill(box, "stripe");
    const isFaint = choice.path && !choice.path.links.has(`${from},${to}`);
    const strength = isFaint ? 0.22 : 0.25 + (0.75 * link.chunks) / this.most;
    pen.fill(box, isFaint ? "local" : "send", strength);
    if (box.width > 48) pen.text(link.bytes, box.x + box.width / 2, box.y + box.height / 2, strength > 0.7 ? null : "ink");
  }

  findCell(from, to) {
    const link = this.links.get(`${from},${to}`);
    return { tip: `Rank ${from} to rank ${to}: ${link ? `${link.bytes} in ${counted(link.chunks, "chunk")}` : "nothing"}` };
  }
}

