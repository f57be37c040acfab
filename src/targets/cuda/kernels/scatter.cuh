// Applies updates to a copy of the data. Sorted, those for one row are neighbours, and one thread
// takes them in their order: so there are no atomics, and every run gives the same bits.
//
// The file that includes this one defines Element, Number, REPLACES and join().

struct Problem {
  const Element *data, *updates;
  const i64 *positions, *order;
  Element* result;
  i64 rows, width, count;
};

DEVICE void scatter(const Problem& p) {
  const i64 thread = i64(block_index()) * THREADS + thread_index(), column = thread % p.width;
  i64 turn = thread / p.width;
  await_previous_kernel();
  if (turn >= p.count) return;
  const i64 row = p.positions[p.order[turn]];
  const auto is_for_row = [&](i64 i) {
    return i >= 0 && i < p.count && p.positions[p.order[i]] == row;
  };
  // A bad index has been reported already, and must do no harm.
  if (row < 0 || row >= p.rows || is_for_row(REPLACES ? turn + 1 : turn - 1)) return;
  Element& target = p.result[row * p.width + column];
  if constexpr (REPLACES) {
    target = p.updates[p.order[turn] * p.width + column];
  } else {
    Number value = target;
    for (; is_for_row(turn); ++turn)
      value = join(value, p.updates[p.order[turn] * p.width + column]);
    target = op::cast<Element>(value);
  }
}
