// Attention's softmax. With a query to each lane, it needs no sum across lanes. Part of
// kernels.cpp.

void weigh(const Weighing& weighing) {
  const Weighing w = weighing;
  const int64_t end = w.keys * w.width;
  for (int64_t lane = 0; lane < w.width; lane += kLanes) {
    const Vector old_top = load(w.top + lane);
    Vector top = old_top;
    for (int64_t i = lane; i < end; i += w.width) {
      const Vector score = load(w.scores + i), bias = w.bias ? load(w.bias + i) : splat(0);
      const Vector logit = score + bias;
      store(w.scores + i, logit);
      top = hn::Max(logit, top);
    }
    store(w.top + lane, top);
    // Until a query has seen a key, its weights are zeros rather than NaN.
    top = hn::IfThenZeroElse(top == splat(-HUGE_VALF), top);
    const Vector shrink = decay(old_top - top);
    Vector total = splat(0);
    for (int64_t i = lane; i < end; i += w.width) {
      const Vector weight = decay(load(w.scores + i) - top);
      store(w.scores + i, weight);
      total += weight;
    }
    store(w.total + lane, hn::MulAdd(load(w.total + lane), shrink, total));
    for (int64_t i = lane; i < w.value_size * w.width; i += w.width)
      store(w.sums + i, load(w.sums + i) * shrink);
  }
}

// One query would leave all lanes but one idle. So these two have keys, or a head, along the lanes.

/// The KV cache comes from memory at each step.
constexpr int kKeysAhead = 16;

HWY_FLATTEN void score_alone(const float* query, const Grid& keys, Extent extent, float* scores) {
  for (int64_t key = 0; key < extent.rows; ++key) {
    const float* row = keys.row<float>(key);
    Vector sum = splat(0);
    for_vectors(extent.lanes, [&](int64_t i, int64_t count) HWY_ATTR {
      __builtin_prefetch(row + i + kKeysAhead * keys.pitch);
      sum = hn::MulAdd(load(query + i, count), load(row + i, count), sum);
    });
    scores[key] = hn::ReduceSum(kFloats, sum);
  }
}

template <int Vectors>
HWY_INLINE void add_values(const Weighing& w, const Grid& values, Vector shrink, int64_t first,
                           int64_t count) {
  std::array<Vector, Vectors> sums;
  EACH(v, Vectors) sums[v] = load(w.sums + first + v * kLanes, count) * shrink;
  for (int64_t key = 0; key < w.keys; ++key) {
    const float* row = values.row<float>(key) + first;
    EACH(v, Vectors) __builtin_prefetch(row + v * kLanes + kKeysAhead * values.pitch);
    EACH(v, Vectors)
      sums[v] = hn::MulAdd(splat(w.scores[key]), load(row + v * kLanes, count), sums[v]);
  }
  EACH(v, Vectors) store(w.sums + first + v * kLanes, sums[v], count);
}

void weigh_alone(const Weighing& w, const Grid& values) {
  const auto logits = [&](int64_t i) HWY_ATTR {
    const Vector scores = hn::LoadNOr(splat(-HUGE_VALF), kFloats, w.scores + i, w.keys - i);
    return w.bias ? scores + load(w.bias + i, w.keys - i) : scores;
  };
  const Vector old_top = splat(*w.top);
  Vector top = old_top;
  for (int64_t i = 0; i < w.keys; i += kLanes) top = hn::Max(logits(i), top);
  *w.top = hn::ReduceMax(kFloats, top);
  top = splat(*w.top == -HUGE_VALF ? 0 : *w.top);
  const Vector shrink = decay(old_top - top);
  Vector total = splat(0);
  for (int64_t i = 0; i < w.keys; i += kLanes) {
    const Vector weights = decay(logits(i) - top);
    store(w.scores + i, weights, w.keys - i);
    total += weights;
  }
  *w.total = *w.total * hn::GetLane(shrink) + hn::ReduceSum(kFloats, total);
  constexpr int kChains = 4;
  int64_t i = 0;
  for (; i + kChains * kLanes <= w.value_size; i += kChains * kLanes)
    add_values<kChains>(w, values, shrink, i, kLanes);
  for (; i < w.value_size; i += kLanes) add_values<1>(w, values, shrink, i, w.value_size - i);
}
