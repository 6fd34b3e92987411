// The schedule as objects, and the paths of chunks through it.
//
// In `data`, steps are numbered through by rank, block and position. A move is one chunk's passage
// through one step, or with no step a chunk's initial content. `data.run` is null for a malformed
// schedule; its `i` and `o` give the move behind each input and output chunk of each rank.

const KINDS = {
  s: { colour: "send", effect: (src) => `send ${src}` },
  r: { colour: "receive", effect: (_, dst) => `${dst} = received` },
  rcs: { colour: "forward", effect: (_, dst) => `${dst} = received, and send it` },
  rrs: { colour: "sum", effect: (src) => `send received + ${src}` },
  rrc: { colour: "sum", effect: (src, dst) => `${dst} = received + ${src}` },
  rrcs: { colour: "sum", effect: (src, dst) => `${dst} = received + ${src}, and send it` },
  re: { colour: "sum", effect: (src, dst) => `${dst} += ${src}` },
  cpy: { colour: "local", effect: (src, dst) => `${dst} = ${src}` },
  nop: { colour: "wait", effect: () => "only waits" },
};

const ranks = Array.from({ length: data.ranks }, (_, id) => ({ id, blocks: [] }));
const steps = [];
for (const block of data.blocks) {
  const rank = ranks[block.rank];
  block.id = rank.blocks.push(block) - 1;
  let time = -1;
  block.steps = block.steps.map(([kind, src, dst, count, wait, line], position) => {
    const isStuck = data.run?.times[steps.length] === null;
    time = data.run?.times[steps.length] ?? time + 1;
    const step = { kind, src, dst, count, wait, line, position, block, rank, time, isStuck, moves: [] };
    steps.push(step);
    return step;
  });
}
data.run?.senders.forEach((sender, id) => (steps[id].sender = steps[sender]));

const moves = [];
for (const [id, sources] of data.run?.moves ?? []) {
  const move = { step: steps[id], sources: sources.map((source) => moves[source]), users: [] };
  move.offset = move.step && move.step.moves.push(move) - 1;
  for (const source of move.sources) source.users.push(move);
  moves.push(move);
}

const culprits = data.culprits.map(([step, other, chunk]) => ({ step: steps[step], other: steps[other], chunk }));
const faultySteps = new Set(culprits.flatMap(({ step, other }) => [step, other]).filter(Boolean));
const faultyChunks = new Set(culprits.map(({ chunk }) => chunk?.join()));

const greatest = (items, measure) => items.reduce((most, item) => Math.max(most, measure(item)), 0);
const counted = (number, noun) => `${number} ${noun}${number === 1 ? "" : "s"}`;
const chunkName = ([rank, buffer, index]) => `Rank ${rank}'s ${buffer}[${index}]`;
const stepName = (step) => `Rank ${step.rank.id} block ${step.block.id} step ${step.position}`;
const moveOf = ([rank, buffer, index]) => moves[data.run[buffer][rank][index]];

function effectOf(step, offset = 0, count = step.count) {
  const operand = (at) => at && `${at[0]}[${at[1] + offset}${count > 1 ? `..${at[1] + offset + count - 1}` : ""}]`;
  return KINDS[step.kind].effect(operand(step.src), operand(step.dst));
}

// The moves that lead to those in `backwards` or from those in `forwards`, with their steps and links.
function follow(backwards, forwards) {
  const closure = (start, direction) => {
    const reached = new Set(start.filter(Boolean));
    for (const move of reached) for (const next of move[direction]) reached.add(next);
    return reached;
  };
  const all = new Set([...closure(backwards, "sources"), ...closure(forwards, "users")]);
  const path = { moves: all, steps: new Set(), edges: [], links: new Set() };
  for (const { step, sources } of all) {
    if (!step) continue;
    path.steps.add(step);
    for (const from of sources.filter((source) => source.step && all.has(source))) {
      path.edges.push([from.step, step]);
      if (from.step.rank !== step.rank) path.links.add(`${from.step.rank.id},${step.rank.id}`);
    }
  }
  return path;
}

// What the reader has clicked on: a `step` or a `chunk`, and the `path` that it stands for.
let choice = {};

