// A step of an RNN, a GRU or an LSTM to a launch. A warp takes one unit, for a TILE of the batch.
// It reads that unit's weights while the step before still runs.
//
// The file that includes this one defines Element, Number, TILE, the operator's GATES, REVERSES,
// IS_VARIANT and CLIP, the sizes DIRECTIONS and WIDTH, and activate(number, x).

constexpr int STATES = GATES == 4 ? 2 : 1, FUNCTIONS = GATES == 1 ? 1 : GATES - 1;
// Such a GRU needs the reset gate of every unit before it can go on with any.
constexpr int PHASES = GATES == 3 && !IS_VARIANT ? 2 : 1;
constexpr int V = WIDTH % 2 == 0 && sizeof(Element) == 2 ? 2 : 1;
constexpr int NEEDED = (WIDTH + 32 * V - 1) / (32 * V), MOST = sizeof(Element) == 8 ? 4 : 12;
constexpr int ITEMS = NEEDED < MOST ? NEEDED : MOST;

// Of the states in full precision: two for the outputs in turn, and what passes between phases.
enum Plane { CELL = 2, UPDATE_GATE = 2, RESET_OUTPUT = 3 };

struct Problem {
  const Element *inputs, *weights, *extras, *first_states;
  const i64* lengths;
  Element* result;
  void* states;
  i64 steps, batch, round;

  DEVICE i64 plane_size() const { return DIRECTIONS * batch * WIDTH; }
  DEVICE Number* plane(i64 number) const {
    return static_cast<Number*>(states) + number * plane_size();
  }
};

DEVICE void start_states(const Problem& p) {
  const i64 at = i64(block_index()) * THREADS + thread_index();
  await_previous_kernel();
  if (at >= p.plane_size()) return;
  EACH(state, STATES) {
    const Element value = p.first_states[state * p.plane_size() + at];
    p.plane(state == 0 ? 0 : CELL)[at] = value,
                             p.result[(p.steps + state) * p.plane_size() + at] = value;
  }
}

// Leaves each lane the totals for item lane / (32 / TILE) of the tile, in sums[0]. Lanes halve
// their share of the tile as they pair up, which takes far fewer shuffles than a total for each.
DEVICE void total_lanes(Number (&sums)[TILE][GATES]) {
  EACH(level, 5) {
    const int distance = 16 >> level, half_share = TILE >> (level + 1);
    const bool is_upper = thread_index() & distance;
    EACH(g, GATES) {
      if (half_share == 0) sums[0][g] += shuffled(sums[0][g], distance);
      EACH(i, TILE / 2) {
        if (i >= half_share) continue;
        const Number lower = sums[i][g], upper = sums[i + half_share][g];
        sums[i][g] = (is_upper ? upper : lower) + shuffled(is_upper ? lower : upper, distance);
      }
    }
  }
}

// Adds the products of a unit's rows of weights with `rows` vectors of states.
DEVICE void multiply(Number (&sums)[TILE][GATES], const Element* weights, const Number* states,
                     int rows) {
  NO_UNROLL for (int first = 0; first < WIDTH; first += 32 * V * ITEMS) {
    const int own = first + thread_index() % 32 * V;
    Vector<Element, V> held[ITEMS][GATES];
    EACH(k, ITEMS)
      EACH(g, GATES) {
        held[k][g] = load(
            reinterpret_cast<const Vector<Element, V>*>(weights + i64(g) * WIDTH * WIDTH + own) +
                32 * k,
            0, own + 32 * V * k < WIDTH);
      }
    if (first == 0) await_previous_kernel();
    EACH(k, ITEMS)
      EACH(i, TILE) {
        Number state[V];
        load(state, states, op::min(i, rows - 1) * WIDTH + own + 32 * V * k,
             own + 32 * V * k < WIDTH);
        EACH(g, GATES)
          EACH(e, V) sums[i][g] += Number(held[k][g].elements[e]) * state[e];
      }
  }
}

// One unit of one sequence.
struct Unit {
  const Problem& p;
  int direction, unit;
  i64 item, step, at = (direction * p.batch + item) * WIDTH + unit;

  DEVICE Number function(int which, Number x) const {
    return activate(direction * FUNCTIONS + which, x);
  }
  DEVICE Number gate(int which, Number x) const {
    return function(which, CLIP > 0 ? op::min(op::max(x, -CLIP), CLIP) : x);
  }
  DEVICE Number extra(int which) const { return p.extras[(3 * direction + which) * WIDTH + unit]; }
  DEVICE void put(i64 slot, Number value) const {
    store(p.result, slot * p.plane_size() + at, value, true);
  }

  DEVICE Number next_output(const Number* x, const Number* sums, Number old) const {
    if (GATES == 1) return gate(0, x[0] + sums[0]);
    if (GATES == 3) {
      const Number update = PHASES == 2 ? p.plane(UPDATE_GATE)[at] : gate(0, x[0] + sums[0]);
      const Number reset = PHASES == 2 ? 1 : gate(0, x[1] + sums[1]);
      return (1 - update) * gate(1, x[2] + reset * (sums[2] + extra(0))) + update * old;
    }
    Number cell = p.plane(CELL)[at];
    const Number input = gate(0, x[0] + sums[0] + extra(0) * cell);
    const Number forget = IS_VARIANT ? 1 - input : gate(0, x[2] + sums[2] + extra(2) * cell);
    p.plane(CELL)[at] = cell = forget * cell + input * gate(1, x[3] + sums[3]);
    put(p.steps + 1, cell);
    return gate(0, x[1] + sums[1] + extra(1) * cell) * function(2, cell);
  }

  DEVICE void advance(const Number* sums, bool is_last_phase) const {
    const i64 length = p.lengths[item],
              time = REVERSES && direction == DIRECTIONS - 1 ? length - 1 - step : step;
    const Number old = p.plane(step % 2)[at];
    if (step >= length) {
      p.plane(1 - step % 2)[at] = p.plane(RESET_OUTPUT)[at] = 0;  // Nothing comes of these.
      return put(step, 0);
    }
    Number x[4] = {};
    EACH(g, GATES)
      x[g] = p.inputs[(((direction * p.steps + time) * p.batch + item) * GATES + g) * WIDTH + unit];
    if (!is_last_phase) {
      p.plane(UPDATE_GATE)[at] = gate(0, x[0] + sums[0]);
      p.plane(RESET_OUTPUT)[at] = gate(0, x[1] + sums[1]) * old;
      return;
    }
    const Number output = p.plane(1 - step % 2)[at] = next_output(x, sums, old);
    put(time, output), put(p.steps, output);
  }
};

DEVICE void take_step(const Problem& p) {
  constexpr u32 WARPS = THREADS / 32, BLOCKS_ACROSS = (WIDTH + WARPS - 1) / WARPS;
  const int unit = block_index() % BLOCKS_ACROSS * WARPS + thread_index() / 32;
  const int direction = block_index() / BLOCKS_ACROSS % DIRECTIONS;
  const i64 first = i64(block_index() / BLOCKS_ACROSS / DIRECTIONS) * TILE, step = p.round / PHASES;
  if (unit >= WIDTH) return await_previous_kernel();

  // The weights were complete before start_states() ran, which is why they need not wait.
  Number sums[TILE][GATES] = {};
  const Number* states = p.plane(p.round % PHASES == 1 ? RESET_OUTPUT : step % 2) +
                         (direction * p.batch + first) * WIDTH;
  multiply(sums, p.weights + (i64(direction) * GATES * WIDTH + unit) * WIDTH, states,
           int(op::min<i64>(p.batch - first, TILE)));
  total_lanes(sums);
  Number totals[4] = {};
  EACH(g, GATES) totals[g] = sums[0][g];
  const i64 item = first + thread_index() % 32 / (32 / TILE);
  if (item < p.batch && thread_index() % (32 / TILE) == 0)
    Unit{p, direction, unit, item, step}.advance(totals, p.round % PHASES == PHASES - 1);
}
