#include "ir/evaluate_extern.h"

#include <cmath>

#include "ir/evaluate_lowered.h"
#include "ir/linear_attention.h"
#include "ir/sampling.h"
#include "ir/scalar_math.h"
#include "support/algorithm.h"
#include "support/error.h"
#include "support/parallel.h"

namespace kiln {
namespace {

using Vector = std::vector<double>;

/// In float32, which is what decides a box on the very threshold in other engines.
bool overlaps_beyond(const double* a, const double* b, double threshold) {
  const auto side = [](double from, double to) {
    return std::max(static_cast<float>(to - from), 0.0F);
  };
  const auto area = [&](const double* box) { return side(box[0], box[2]) * side(box[1], box[3]); };
  const float shared = side(std::max(a[0], b[0]), std::min(a[2], b[2])) *
                       side(std::max(a[1], b[1]), std::min(a[3], b[3]));
  return shared > 0 && shared / (area(a) + area(b) - shared) > threshold;
}

/// One sequence, in one direction.
struct Cell {
  const op::Recurrent& op;
  int64_t width, direction;
  const double *weights, *extras;
  Vector h, c;

  double function(int which, double x) const {
    const int64_t i = direction * std::max(op.gates - 1, 1) + which;
    return activation(op.activations[i], x, op.alphas[i], op.betas[i]);
  }
  double gate(int which, double x) const {
    return function(which, op.clip > 0 ? std::clamp(x, -op.clip, op.clip) : x);
  }
  double recur(int gate_number, int64_t unit, const Vector& state) const {
    return std::inner_product(state.begin(), state.end(),
                              weights + (gate_number * width + unit) * width, 0.0);
  }

  /// `old` is the last output, as the weights meet it.
  void step(const double* x, const Vector& old) {
    const auto sum = [&](int gate_number, int64_t unit) {
      return x[gate_number * width + unit] + recur(gate_number, unit, old);
    };
    Vector reset(width), scaled(width);
    for (int64_t i = 0; op.gates == 3 && i < width; ++i) {
      reset[i] = gate(0, sum(1, i));
      scaled[i] = reset[i] * old[i];
    }
    for (int64_t i = 0; i < width; ++i) {
      if (op.gates == 1) {
        h[i] = gate(0, sum(0, i));
      } else if (op.gates == 3) {
        const double memory = op.is_variant ? reset[i] * (recur(2, i, old) + extras[i])
                                            : recur(2, i, scaled) + extras[i];
        const double update = gate(0, sum(0, i));
        h[i] = (1 - update) * gate(1, x[2 * width + i] + memory) + update * old[i];
      } else {
        const double input = gate(0, sum(0, i) + extras[i] * c[i]);
        const double forget =
            op.is_variant ? 1 - input : gate(0, sum(2, i) + extras[2 * width + i] * c[i]);
        c[i] = forget * c[i] + input * gate(1, sum(3, i));
        h[i] = gate(0, sum(1, i) + extras[width + i] * c[i]) * function(2, c[i]);
      }
    }
  }
};

/// The weights [K, N] of one group, as numbers.
Vector weights_of_group(const op::GroupedMatMul& op, const Tensor& all, int64_t group,
                        int64_t depth, int64_t columns) {
  const Extents shape = sublist(all.shape(), 1, all.rank());
  const Tensor own = Tensor::at(all.bytes().data() + group * count_of(shape) * size_of(all.dtype()),
                                kHost, all.dtype(), shape, all.owner());
  if (op.bits) {
    Tensor unpacked(DType::F64, {depth, columns});
    const op::Unpack unpack{*op.bits, static_cast<int>(depth / shape[0]), false, op.zero_point};
    evaluate_into(unpacked, unpack, {own});
    return unpacked.values<double>();
  }
  const Vector stored = own.values<double>();
  Vector turned(stored.size());
  for (int64_t i = 0; i < depth * columns; ++i)
    turned[i] = stored[i % columns * depth + i / columns];
  return turned;
}

}  // namespace

double activation(int kind, double x, double alpha, double beta) {
  switch (static_cast<op::Recurrent::Activation>(kind)) {
    case op::Recurrent::Sigmoid: return 1 / (1 + std::exp(-x));
    case op::Recurrent::Tanh: return std::tanh(x);
    case op::Recurrent::Relu: return std::max(x, 0.0);
    case op::Recurrent::Affine: return alpha * x + beta;
    case op::Recurrent::LeakyRelu: return x < 0 ? alpha * x : x;
    case op::Recurrent::ThresholdedRelu: return x > alpha ? x : 0;
    case op::Recurrent::ScaledTanh: return alpha * std::tanh(beta * x);
    case op::Recurrent::HardSigmoid: return std::clamp(alpha * x + beta, 0.0, 1.0);
    case op::Recurrent::Elu: return x < 0 ? alpha * std::expm1(x) : x;
    case op::Recurrent::Softsign: return x / (1 + std::fabs(x));
    case op::Recurrent::Softplus: return std::max(x, 0.0) + std::log1p(std::exp(-std::fabs(x)));
  }
  internal_error("unknown activation");
}

void fake_quantise(std::span<float> values) {
  float low = 0, high = 0;
  for (const float x : values) {
    low = std::min(low, x);
    high = std::max(high, x);
  }
  const float scale = high == low ? 1 : (high - low) / 255, zero = std::nearbyint(-low / scale);
  for (float& x : values) x = std::clamp(std::nearbyint(x / scale), -zero, 255 - zero) * scale;
}

void evaluate_into(Tensor& out, const op::Scan& op, const std::vector<Tensor>& in) {
  with_number_type(out.dtype(), [&]<class T>(T) {
    std::vector<T> values = in[0].values<T>();
    for (int64_t i = 0; i < out.count(); ++i) {
      if (i % out.shape()[1] > 0)
        values[i] = apply_scalar<T>(function_of(op.reducer), values[i - 1], values[i], 0);
    }
    out.write<T>(0, values);
  });
}

void evaluate_into(Tensor& out, const op::SegmentIds&, const std::vector<Tensor>& in) {
  const Extents offsets = in[0].values<int64_t>();
  Extents ids;
  for (int64_t id = 0; id + 1 < std::ssize(offsets); ++id) ids.resize(offsets[id + 1], id);
  ensure(std::ssize(ids) == out.count(), "a device size has the wrong value");
  out.write<int64_t>(0, ids);
}

void evaluate_into(Tensor& out, const op::TileList& op, const std::vector<Tensor>& in) {
  const Extents offsets = in[0].values<int64_t>();
  Extents list(op::TileList::kColumns);
  for (int64_t id = 0; id + 1 < std::ssize(offsets); ++id) {
    const int64_t length = offsets[id + 1] - offsets[id];
    for (int64_t row = 0; row < length; row += op.rows) {
      list.insert(list.end(), {id, row, offsets[id], length});
      ++list[0];
    }
  }
  list.resize(out.count());
  out.write<int64_t>(0, list);
}

void evaluate_into(Tensor& out, const op::Sort& op, const std::vector<Tensor>& in) {
  const int64_t length = in[0].shape()[1], width = in[0].shape()[2];
  with_number_type(in[0].dtype(), [&]<class T>(T) {
    const std::vector<T> keys = in[0].values<T>();
    const auto is_below = [](T a, T b) { return a < b || (std::isnan(b) && !std::isnan(a)); };
    for (int64_t first = 0; first < out.count(); first += length) {
      Extents order(length);
      std::iota(order.begin(), order.end(), 0);
      const auto precedes = [&](int64_t i, int64_t j) {
        if (op.descending) std::swap(i, j);
        const T *a = keys.data() + (first + i) * width, *b = keys.data() + (first + j) * width;
        return std::lexicographical_compare(a, a + width, b, b + width, is_below);
      };
      std::ranges::sort(
          order, [&](int64_t i, int64_t j) { return i < j ? !precedes(j, i) : precedes(i, j); });
      out.write<int64_t>(first, order);
    }
  });
}

void evaluate_into(Tensor& out, const op::Scatter& op, const std::vector<Tensor>& in) {
  const int64_t width = out.shape()[1];
  const Extents positions = in[2].values<int64_t>();
  with_number_type(out.dtype(), [&]<class T>(T) {
    std::vector<T> values = in[0].values<T>();
    const std::vector<T> updates = in[1].values<T>();
    for (int64_t i = 0; i < std::ssize(updates); ++i) {
      T& value = values.at(positions[i / width] * width + i % width);
      value =
          op.replaces ? updates[i] : apply_scalar<T>(function_of(op.reducer), value, updates[i], 0);
    }
    out.write<T>(0, values);
  });
}

void evaluate_into(Tensor& out, const op::Update&, const std::vector<Tensor>& in) {
  const int64_t width = out.shape()[1] * size_of(out.dtype());
  const Extents slots = in[2].values<int64_t>();
  in[0].bytes().copy(out.writable_bytes(), out.bytes().size());
  for (int64_t row = 0; row < std::ssize(slots); ++row) {
    ensure(slots[row] >= 0 && slots[row] < out.shape()[0], "an update does not fit its buffer");
    in[1].bytes().copy(out.writable_bytes() + slots[row] * width, width, row * width);
  }
}

void evaluate_into(Tensor& out, const op::Sample&, const std::vector<Tensor>& in) {
  const int64_t vocabulary = in[0].shape()[1];
  const auto words_of = [](const Tensor& x) {
    return mapped(x.values<int64_t>(), [](int64_t word) { return static_cast<int32_t>(word); });
  };
  const std::vector<int32_t> words = words_of(in[1]), earlier = words_of(in[2]);
  Extents tokens;
  Vector logits(vocabulary);
  for (int64_t row = 0; row < out.count(); ++row) {
    in[0].read<double>(row * vocabulary, logits);
    std::vector<float> scores(logits.begin(), logits.end());
    tokens.push_back(sample_row(scores, row, words.data(), earlier.data()));
  }
  out.write<int64_t>(0, tokens);
}

void evaluate_into(Tensor& out, const op::Nms&, const std::vector<Tensor>& in) {
  const Vector boxes = in[0].values<double>();
  const Extents counts = in[1].values<int64_t>();
  const double threshold = in[2].values<double>()[0];
  Extents is_kept(out.count());
  for (int64_t group = 0; group < std::ssize(counts); ++group) {
    std::vector<const double*> kept;
    for (int64_t first = group * out.shape()[1], i = first; i < first + counts[group]; ++i) {
      is_kept[i] = std::ranges::none_of(
          kept, [&](const double* box) { return overlaps_beyond(box, &boxes[4 * i], threshold); });
      if (is_kept[i]) kept.push_back(&boxes[4 * i]);
    }
  }
  out.write<int64_t>(0, is_kept);
}

void evaluate_into(Tensor& out, const op::Recurrent& op, const std::vector<Tensor>& in) {
  const int64_t directions = out.shape()[1], batch = out.shape()[2], width = out.shape()[3];
  const int64_t steps = out.shape()[0] - op.states(), plane = directions * batch * width;
  const Vector inputs = in[0].values<double>(), weights = in[1].values<double>(),
               extras = in[2].values<double>(), first = in[3].values<double>();
  const Extents lengths = in[4].values<int64_t>();
  Vector results(out.count());
  const auto row = [&](const Vector& values, int64_t i) {
    return sublist(values, i * width, (i + 1) * width);
  };
  const auto put = [&](int64_t slot, int64_t i, const Vector& values) {
    std::ranges::copy(values, &results[slot * plane + i * width]);
  };
  std::vector<Cell> cells;
  for (int64_t i = 0; i < directions * batch; ++i) {
    const int64_t direction = i / batch;
    cells.push_back({op, width, direction, &weights[direction * op.gates * width * width],
                     &extras[direction * 3 * width], row(first, i),
                     row(first, (op.states() - 1) * directions * batch + i)});
  }
  for (int64_t step = 0; step < steps; ++step) {
    Vector old(plane);
    for (int64_t i = 0; i < std::ssize(cells); ++i) {
      if (step <= lengths[i % batch]) std::ranges::copy(cells[i].h, &old[i * width]);
    }
    for (int64_t direction = 0; op.quantises_state && direction < directions; ++direction) {
      const auto own = old.begin() + direction * batch * width;
      std::vector<float> rounded(own, own + batch * width);
      fake_quantise(rounded);
      std::ranges::copy(rounded, own);
    }
    parallel_for(std::ssize(cells), 1, [&](int64_t i, int64_t) {
      const int64_t direction = i / batch, length = lengths[i % batch];
      if (step >= length) return;
      const int64_t time = op.reverses && direction == directions - 1 ? length - 1 - step : step;
      cells[i].step(&inputs[((direction * steps + time) * batch + i % batch) * op.gates * width],
                    row(old, i));
      put(time, i, cells[i].h);
    });
  }
  for (int64_t i = 0; i < std::ssize(cells); ++i) {
    put(steps, i, cells[i].h);
    if (op.states() == 2) put(steps + 1, i, cells[i].c);
  }
  out.write<double>(0, results);
}

void evaluate_into(Tensor& out, const op::LinearAttention& op, const std::vector<Tensor>& in) {
  using enum op::LinearAttention::Operand;
  const Extents& state_shape = in[State].shape();
  const int64_t heads = state_shape[1], depth = state_shape[2], width = state_shape[3],
                length = in[Queries].shape()[1], outputs = std::max(in[Queries].shape()[2], heads);
  const auto numbers = mapped(in, [](const Tensor& x) { return x.values<double>(); });
  const bool is_packed = in.size() > LinearAttentionSizes::kSlots;
  const int64_t sequences = in[is_packed ? LinearAttentionSizes::kSlots : 0].shape()[0],
                state_size = depth * width;
  const auto entry = [&](size_t table, int64_t sequence, int64_t unpacked) {
    return is_packed ? static_cast<int64_t>(numbers[table][sequence]) : unpacked;
  };
  const auto start_of = [&](int64_t sequence) {
    return entry(LinearAttentionSizes::kOffsets, sequence, sequence * length);
  };
  Vector results(out.count());
  parallel_for(sequences * heads, 1, [&](int64_t item, int64_t) {
    const int64_t own = item / heads, head = item % heads,
                  slot = entry(LinearAttentionSizes::kSlots, own, own);
    double* const state = &results[item * state_size];
    std::copy_n(&numbers[State][(slot * heads + head) * state_size], state_size, state);
    const auto read_state = [&](const double* with, int64_t column) {
      double sum = 0;
      for (int64_t i = 0; i < depth; ++i) sum += with[i] * state[i * width + column];
      return sum;
    };
    for (int64_t token = start_of(own); token < start_of(own + 1); ++token) {
      // What an operand has for this token, and for one head of so many.
      const auto row = [&](int operand, int64_t wanted, int64_t of) {
        const Extents& shape = in[operand].shape();
        return &numbers[operand][(token * shape[2] + wanted * shape[2] / of) *
                                 (operand == Beta ? 1 : shape[3])];
      };
      const double *key = row(Keys, head, heads), *value = row(Values, head, heads),
                   *decay = row(Decay, head, heads), beta = *row(Beta, head, heads);
      for (int64_t i = 0; i < depth * width; ++i)
        state[i] *= decay[i / width % in[Decay].shape()[3]];
      for (int64_t j = 0; j < width; ++j) {
        const double change = beta * (value[j] - (op.corrects ? read_state(key, j) : 0));
        for (int64_t i = 0; i < depth; ++i) state[i * width + j] += key[i] * change;
        for (int64_t o = head * outputs / heads; o < (head + 1) * outputs / heads; ++o)
          results[sequences * heads * state_size + (token * outputs + o) * width + j] =
              read_state(row(Queries, o, outputs), j);
      }
    }
  });
  out.write<double>(0, results);
}

void evaluate_into(Tensor& out, const op::GroupedMatMul& op, const std::vector<Tensor>& in) {
  const int64_t depth = in[0].shape()[2], columns = out.shape()[2],
                experts_per_row = out.shape()[1] / in[0].shape()[1];
  const Vector rows = in[0].values<double>();
  const Extents groups = in[2].values<int64_t>();
  for (int64_t group = 0; group < in[1].shape()[0]; ++group) {
    if (!contains(groups, group)) continue;
    const Vector weights = weights_of_group(op, in[1], group, depth, columns);
    for (int64_t row = 0; row < std::ssize(groups); ++row) {
      if (groups[row] != group) continue;
      Vector sums(columns);
      for (int64_t i = 0; i < depth * columns; ++i)
        sums[i % columns] += rows[row / experts_per_row * depth + i / columns] * weights[i];
      out.write<double>(row * columns, sums);
    }
  }
}

}  // namespace kiln
