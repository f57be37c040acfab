// The recurrence of linear attention. Columns of the state are independent, so a strip of them
// stays in the first cache for all tokens. Part of kernels.cpp.

void attend_linearly(const StateStrip& s) {
  constexpr int kVectors = StateStrip::kVectors;
  using Row = std::array<Vector, kVectors>;
  const auto read = [&](const float* from) {
    Row row;
    EACH(v, kVectors) {
      const int64_t left = s.columns - int64_t{v} * kLanes;
      row[v] = left > 0 ? load(from + int64_t{v} * kLanes, left) : splat(0);
    }
    return row;
  };
  const auto write = [&](float* to, const Row& row) {
    for (int64_t v = 0; v * kLanes < s.columns; ++v)
      store(to + v * kLanes, row[v], s.columns - v * kLanes);
  };
  const auto state = [&](int64_t i, int v) { return s.room + (i * kVectors + v) * kLanes; };
  for (int64_t i = 0; i < s.depth; ++i) {
    const Row row = read(s.first_state.row<float>(i));
    EACH(v, kVectors) store(state(i, v), row[v]);
  }
  const int64_t decay_step = s.decay.by_lane ? 1 : 0;
  for (int64_t token = 0; token < s.tokens; ++token) {
    const float *query = s.queries.row<float>(token), *key = s.keys.row<float>(token),
                *decay = s.decay.row<float>(token);
    Row change = read(s.values.row<float>(token)), output;
    for (int64_t i = 0; s.corrects && i < s.depth; ++i) {
      const Vector factor = splat(key[i] * decay[i * decay_step]);
      EACH(v, kVectors) change[v] = hn::NegMulAdd(factor, load(state(i, v)), change[v]);
    }
    EACH(v, kVectors) {
      change[v] = change[v] * splat(*s.beta.row<float>(token));
      output[v] = splat(0);
    }
    for (int64_t i = 0; i < s.depth; ++i) {
      const Vector kept = splat(decay[i * decay_step]), written = splat(key[i]),
                   asked = splat(query[i]);
      EACH(v, kVectors) {
        const Vector next = hn::MulAdd(written, change[v], load(state(i, v)) * kept);
        store(state(i, v), next);
        output[v] = hn::MulAdd(asked, next, output[v]);
      }
    }
    write(s.outputs.row<float>(token), output);
  }
  for (int64_t i = 0; s.last_state.data && i < s.depth; ++i)
    std::copy_n(state(i, 0), s.columns, s.last_state.row<float>(i));
}
