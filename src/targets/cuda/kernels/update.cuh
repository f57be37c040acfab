// Writes a part into each row of a buffer, which is the result too.
//
// The file that includes this one defines Element.

struct Problem {
  const Element *buffer, *part;
  const i64* start;
  Element* result;
  i64 count, part_row, buffer_row, width;
};

DEVICE void update(const Problem& p) {
  const i64 thread = i64(block_index()) * THREADS + thread_index();
  await_previous_kernel();
  if (thread >= p.count) return;
  p.result[thread / p.part_row * p.buffer_row + *p.start * p.width + thread % p.part_row] =
      p.part[thread];
}
