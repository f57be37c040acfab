// Running sums or products along rows. A warp takes a part of a row, and starts from the totals of
// the parts before it.
//
// The file that includes this one defines Element, Number, join(), its NEUTRAL value, and PART.

struct Problem {
  const Element* input;
  Element* result;
  void* totals;
  i64 rows, length;
};

struct Part {
  i64 number, in_row, first, end;  // The last two count elements of the whole matrix.

  DEVICE explicit Part(const Problem& p)
      : number(i64(block_index()) * (THREADS / 32) + thread_index() / 32) {
    const i64 per_row = (p.length + PART - 1) / PART, row = number / per_row;
    in_row = number % per_row, first = row * p.length + in_row * PART;
    end = row < p.rows ? op::min(first + PART, (row + 1) * p.length) : first;
  }
};

// Returns the total of the lanes before this one, and makes `total` that of all.
DEVICE Number scan_lanes(Number& total) {
  Number before = NEUTRAL;
  UNROLL for (int distance = 1; distance < 32; distance *= 2) {
    const Number other = shuffled(total, distance);
    if (thread_index() & distance) before = join(other, before);
    total = join(total, other);
  }
  return before;
}

template <class T>
DEVICE Number total_of(const T* values, i64 first, i64 end) {
  Number total = NEUTRAL;
  for (i64 i = first + thread_index() % 32; i < end; i += 32) total = join(total, values[i]);
  scan_lanes(total);
  return total;
}

DEVICE void total_parts(const Problem& p) {
  const Part part(p);
  await_previous_kernel();
  const Number total = total_of(p.input, part.first, part.end);
  if (part.first < part.end && thread_index() % 32 == 0)
    static_cast<Number*>(p.totals)[part.number] = total;
}

DEVICE void scan_parts(const Problem& p) {
  constexpr int ITEMS = 4;
  const Part part(p);
  await_previous_kernel();
  if (part.first == part.end) return;
  Number carry =
      total_of(static_cast<const Number*>(p.totals), part.number - part.in_row, part.number);
  for (i64 first = part.first; first < part.end; first += 32 * ITEMS) {
    const i64 own = first + thread_index() % 32 * ITEMS;
    Number sums[ITEMS], total = NEUTRAL;
    EACH(i, ITEMS) sums[i] = total = own + i < part.end ? join(total, p.input[own + i]) : total;
    const Number before = join(carry, scan_lanes(total));
    EACH(i, ITEMS) store(p.result, own + i, join(before, sums[i]), own + i < part.end);
    carry = join(carry, total);
  }
}
