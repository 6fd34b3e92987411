// The timeline: ranks down, time across. An unfolded rank has a row for each block; a folded one has a
// single row, which the steps of one moment share.

const RULER = 20;
const ROW = 24;
// Beyond these limits, rows and lines would hide more than they show.
const UNFOLDED_ROWS = 40;
const FAINT_LINES = 200;

class Timeline extends Board {
  constructor() {
    super("timeline");
    this.moments = greatest(steps, (step) => step.time) + 1;
    this.transfers = steps.filter((step) => step.sender).map((step) => [step.sender, step]);
    this.foldedRow = Math.max(9, Math.min(40, Math.floor(580 / ranks.length)));
    const faultyRanks = new Set([...faultySteps].map((step) => step.rank));
    for (const rank of ranks) {
      rank.isOpen = data.blocks.length <= UNFOLDED_ROWS || (faultyRanks.size <= 2 && faultyRanks.has(rank));
      rank.steps = rank.blocks.flatMap((block) => block.steps);
      for (const peers of Map.groupBy(rank.steps, (step) => step.time).values()) {
        peers.forEach((step, lane) => Object.assign(step, { lane, lanes: peers.length }));
      }
    }
  }

  size(width) {
    this.gutter = ranks.some((rank) => rank.isOpen) ? 150 : 62;
    this.column = this.zoom ?? Math.max(5, Math.min(120, (width - this.gutter) / this.moments));
    element("zoom").value = this.column;
    element("fold").textContent = ranks.every((rank) => rank.isOpen) ? "Fold all" : "Unfold all";
    const row = data.blocks.length <= 12 ? 1.5 * ROW : ROW;
    let y = RULER;
    for (const rank of ranks) {
      Object.assign(rank, { y, height: rank.isOpen ? row * Math.max(1, rank.blocks.length) : this.foldedRow });
      y += rank.height;
    }
    return [this.gutter + this.moments * this.column, y + 4];
  }

  rectangle(step) {
    const { rank } = step;
    const row = rank.isOpen ? rank.height / rank.blocks.length : rank.height;
    const margin = Math.floor(row / 6);
    const height = (row - 2 * margin) / (rank.isOpen ? 1 : step.lanes);
    const width = this.column > 30 ? Math.max(26, 0.55 * this.column) : this.column - 1;
    const x = this.gutter + step.time * this.column + (this.column - width) / 2;
    const y = rank.y + margin + (rank.isOpen ? step.block.id * row : step.lane * height);
    return { x, y, width, height: !rank.isOpen && step.lanes > 1 && height > 3 ? height - 1 : height };
  }

  paint(pen, view) {
    const visible = ranks.filter((rank) => rank.y + rank.height > view.y && rank.y < view.y + view.height);
    const { path } = choice;
    for (const rank of visible) if (rank.id % 2) pen.fill({ ...view, y: rank.y, height: rank.height }, "stripe");
    if (path) {
      this.connect(pen, path.edges, "ink", Math.max(0.3, Math.min(0.8, 30 / path.edges.length)));
    } else if (this.transfers.length <= FAINT_LINES) {
      this.connect(pen, this.transfers, "muted", 0.45);
    }
    const faulty = [];
    for (const step of visible.flatMap((rank) => rank.steps)) {
      const box = this.rectangle(step);
      if (box.x + box.width < view.x || box.x > view.x + view.width) continue;
      const isFaint = path ? !path.steps.has(step) : step.isStuck && !faultySteps.has(step);
      const alpha = !isFaint ? 1 : step.isStuck ? 0.3 : 0.14;
      // A step on the path stays visible among many others.
      pen.fill(path && !isFaint ? { ...box, height: Math.max(box.height, 3) } : box, KINDS[step.kind].colour, alpha);
      if (box.width >= 22 && box.height >= 12) {
        const ink = isFaint || step.kind === "nop" ? "ink" : null;
        pen.text(step.kind, box.x + box.width / 2, box.y + box.height / 2, ink, "center", isFaint ? 0.5 : 1);
      }
      if (faultySteps.has(step)) faulty.push(box);
    }
    for (const box of faulty) pen.outline(box, "bad");
    for (const { step, other } of culprits) if (other) this.accuse(pen, other, step);
    if (choice.step && !faultySteps.has(choice.step)) pen.outline(this.rectangle(choice.step), "ink");
    this.label(pen, view, visible);
  }

  // Transfers are solid lines, and chunks that stay in a rank's memory are dotted ones.
  connect(pen, edges, name, alpha) {
    for (const isTransfer of [true, false]) {
      const context = pen.path(alpha);
      for (const [from, to] of edges.filter(([a, b]) => (a.rank !== b.rank) === isTransfer)) {
        const [a, b] = [this.rectangle(from), this.rectangle(to)];
        context.moveTo(a.x + a.width, a.y + a.height / 2);
        context.lineTo(b.x, b.y + b.height / 2);
      }
      pen.stroke(name, 1.1, isTransfer ? [] : [2, 3]);
    }
  }

  // An arrow from the step that is waited for or raced with to the one at fault.
  accuse(pen, from, to) {
    const [a, b] = [this.rectangle(from), this.rectangle(to)];
    // The arrow leaves and arrives on the sides that face each other, or within a column on the right.
    const [leaves, arrives] = [a.x > b.x ? -1 : 1, a.x < b.x ? -1 : 1];
    const edge = (box, side) => [box.x + box.width / 2 + side * (box.width / 2 + 3), box.y + box.height / 2];
    const [start, end] = [edge(a, leaves), edge(b, arrives)];
    // A short arrow is a small one, so that those of thin rows stay apart.
    const scale = Math.min(1, Math.hypot(end[0] - start[0], end[1] - start[1]) / 24 + 0.1);
    const context = pen.path(1);
    context.moveTo(...start);
    context.bezierCurveTo(start[0] + 30 * scale * leaves, start[1], end[0] + 30 * scale * arrives, end[1], ...end);
    context.moveTo(end[0] + 7 * scale * arrives, end[1] - 4 * scale);
    context.lineTo(...end);
    context.lineTo(end[0] + 7 * scale * arrives, end[1] + 4 * scale);
    pen.stroke("bad", 0.6 + scale);
  }

  label(pen, view, visible) {
    for (const rank of visible) {
      pen.fill({ x: view.x, y: rank.y, width: this.gutter - 4, height: rank.height }, rank.id % 2 ? "stripe" : "card");
    }
    for (const rank of visible) {
      const row = rank.isOpen ? rank.height / Math.max(1, rank.blocks.length) : rank.height;
      const top = Math.min(Math.max(rank.y, view.y + RULER), rank.y + rank.height - row);
      if (rank.id % labelStride(row, 12) === 0) {
        pen.text(`${rank.isOpen ? "▾" : "▸"} rank ${rank.id}`, view.x + 2, top + row / 2, "ink", "left");
      }
      for (const { id, recv, send } of rank.isOpen ? rank.blocks : []) {
        const peers = [recv === null ? "" : `←${recv}`, send === null ? "" : `→${send}`];
        pen.text(`b${id} ${peers.join(" ")}`, view.x + 64, rank.y + (id + 0.5) * row, "muted", "left");
      }
    }
    pen.fill({ ...view, height: RULER - 2 }, "card");
    for (let time = 0; time < this.moments; time += labelStride(this.column, 36)) {
      const x = this.gutter + (time + 0.5) * this.column;
      if (x > view.x + this.gutter && x < view.x + view.width) pen.text(time, x, view.y + 9, "muted");
    }
  }

  find(x, y, view) {
    const rank = y > view.y + RULER && ranks.find((each) => y < each.y + each.height);
    if (!rank) return null;
    if (x < view.x + this.gutter) {
      const click = () => this.fold([rank], !rank.isOpen);
      return { tip: `Rank ${rank.id}: ${counted(rank.blocks.length, "block")}`, click };
    }
    const step = rank.steps.find((each) => {
      const box = this.rectangle(each);
      return x >= box.x && x <= box.x + box.width + 1 && y >= box.y && y <= box.y + box.height + 1;
    });
    return step && { tip: Timeline.describe(step), click: () => chooseStep(step) };
  }

  fold(some, isOpen) {
    for (const rank of some) rank.isOpen = isOpen;
    this.layOut();
  }

  static describe(step) {
    return [
      `${stepName(step)} (${step.kind}), line ${step.line}`,
      effectOf(step),
      step.sender && `receives from rank ${step.sender.rank.id} on channel ${step.block.channel}`,
      step.wait && `waits for block ${step.wait[0]} step ${step.wait[1]}`,
      step.isStuck && "never runs",
    ].filter(Boolean).join("\n");
  }
}

