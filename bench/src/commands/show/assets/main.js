// Joins the boards, the lists and the controls.

const LISTED_MOVES = 300;

const timeline = new Timeline();
const chunks = data.run && new Chunks();
const boards = data.run ? [timeline, chunks, new Traffic()] : [timeline];

function makeClickable(item, action) {
  item.tabIndex = 0;
  item.addEventListener("click", action);
  item.addEventListener("keydown", (event) => event.key === "Enter" && action());
}

function swatch(name) {
  const mark = Object.assign(document.createElement("span"), { className: "swatch" });
  mark.style.background = `var(--${name})`;
  return mark;
}

function revealStep(step) {
  choice.step = step;
  timeline.reveal(timeline.rectangle(step));
  timeline.repaint();
}

function choose(chosen, caption = "Click a chunk: a row is a rank. An output shows where it comes from, and an input where it goes.") {
  choice = chosen;
  for (const board of boards) board.layOut();
  if (!data.run) return;
  const passed = [...(choice.path?.moves ?? [])].filter((move) => move.step);
  passed.sort((a, b) => a.step.time - b.step.time || a.step.rank.id - b.step.rank.id);
  const items = passed.slice(0, LISTED_MOVES).map(({ step, offset }) => {
    const item = document.createElement("li");
    item.append(swatch(KINDS[step.kind].colour), `Rank ${step.rank.id}: ${effectOf(step, offset, 1)}`);
    item.title = Timeline.describe(step);
    makeClickable(item, () => revealStep(step));
    return item;
  });
  element("path").replaceChildren(...items);
  if (passed.length > LISTED_MOVES) element("path").append(`and ${passed.length - LISTED_MOVES} more`);
  Object.assign(element("chosen"), { textContent: caption, className: choice.path ? "" : "muted" });
}

function chooseStep(step) {
  if (step.moves.length === 0) return choose({ step });
  choose({ step, path: follow(step.moves, step.moves) }, `${stepName(step)}: where its chunks come from and go`);
}

function chooseChunk(chunk) {
  const fields = element("chooser").elements;
  [fields.rank.value, fields.buffer.value, fields.chunk.value] = chunk;
  const [move, isInput] = [moveOf(chunk), chunk[1] === "i"];
  const path = isInput ? follow([], [move]) : follow([move], []);
  const untouched = isInput ? "is never read" : "is never written";
  const story = `${isInput ? "passes through" : "is made by"} ${counted(path.steps.size, "step")}`;
  choose({ chunk, path }, `${chunkName(chunk)} ${path.steps.size ? story : untouched}, ${data.placement}`);
  chunks.reveal(chunks.rectangle(chunk[0], chunk[2]));
  const end = isInput ? move?.users[0]?.step : move?.step;
  if (end) timeline.reveal(timeline.rectangle(end));
}

function chooseCulprit({ step, chunk }) {
  if (chunk) chooseChunk(chunk);
  else choose({});
  if (step) revealStep(step);
}

function connectChooser() {
  const form = element("chooser");
  const { rank, buffer, chunk } = form.elements;
  form.addEventListener("input", () => {
    [rank.max, chunk.max] = [ranks.length - 1, chunks.columns - 1];
    chunks.layOut();
  });
  form.addEventListener("submit", (event) => {
    event.preventDefault();
    chooseChunk([rank.valueAsNumber, buffer.value, chunk.valueAsNumber]);
  });
  element("clear").addEventListener("click", () => choose({}));
}

for (const name of new Set(Object.values(KINDS).map((kind) => kind.colour))) {
  element("legend").appendChild(document.createElement("span")).append(swatch(name), name);
}
if (faultySteps.size) element("legend").appendChild(document.createElement("span")).append(swatch("bad"), "at fault");
if (steps.some((step) => step.isStuck)) element("timeline-hint").append(" Faded steps never run.");
element("zoom").addEventListener("input", (event) => {
  timeline.zoom = event.target.valueAsNumber;
  timeline.layOut();
});
element("fold").addEventListener("click", () => timeline.fold(ranks, !ranks.every((rank) => rank.isOpen)));
document.querySelectorAll("#findings li").forEach((item, index) => {
  // The findings that name a step or a chunk come first, and in the culprits' order.
  const { step, chunk } = culprits[index] ?? {};
  if (step || chunk) makeClickable(item, () => chooseCulprit(culprits[index]));
});
addEventListener("resize", () => boards.forEach((board) => board.layOut()));
matchMedia("(prefers-color-scheme: dark)").addEventListener("change", () => {
  colours.clear();
  boards.forEach((board) => board.repaint());
});

if (data.run) {
  connectChooser();
} else {
  element("follow").remove();
  element("links").remove();
  element("timeline-hint").textContent = "The file is malformed, so its steps are only listed in order.";
}
chooseCulprit(culprits[0] ?? {});
element("chooser")?.dispatchEvent(new Event("input"));
