// A task takes some queries of one head through the keys, a block at a time. Scores are keys by
// queries, so that only the queries and the result are ever transposed.

#include <utility>

#include "ir/products.h"
#include "passes/hidden_keys.h"
#include "support/algorithm.h"
#include "targets/cpu/elements.h"
#include "targets/cpu/memory.h"
#include "targets/cpu/score_mod.h"
#include "targets/cpu/step_builder.h"

namespace kiln::cpu {
namespace {

/// Where panels are narrow, several share each block of keys, which costs as much to fetch as one's
/// products.
constexpr int64_t kKeyBlock = 66, kQueryBlock = 64, kMostPanels = 16;
/// In floats of one head's keys and values, for each thread.
constexpr int64_t kMostCopied = 1 << 20;
enum Variable : uint8_t { Batch, Head, Query, Key };

/// Of [batch, heads, length, size]. Where sequences are packed, an item is a sequence's offset.
struct Heads {
  plan::Address address;
  DType dtype;
  Shape strides;

  Matrix of(const TaskFrame& frame, int64_t item, int64_t head) const {
    return Matrix{frame.at(address), dtype, frame(strides[2]), frame(strides[3])}.moved(
        item * frame(strides[0]) + head * frame(strides[1]));
  }
};

struct PlannedAttention {
  op::Attention op;
  Heads q, k, v, result;
  Shape scores;
  Dim groups, key_size, value_size;
  std::optional<TileProgram> bias;  ///< What computes the terms.
  std::vector<Register> terms;
  std::array<bool, 3> bias_varies{};
  std::optional<plan::Address> offsets;  ///< Of a packed attention.
  bool skips_hidden_keys;
  Arithmetic arithmetic;
  float certain_gap = static_cast<float>(kiln::certain_gap(op));
  /// A lone term that is added is its own mask, and is added within the softmax.
  bool is_additive = kiln::is_additive(op.score_mod);
};

/// The sizes of one run or, where sequences are packed, of one of those.
struct Problem {
  Problem(const PlannedAttention& planned, const TaskFrame& run, int64_t item = 0)
      : p(planned),
        frame(run),
        offsets(p.offsets ? frame.at<int64_t>(*p.offsets) : nullptr),
        heads(frame(p.scores[Head])),
        queries(offsets ? offsets[item + 1] - offsets[item] : frame(p.scores[Query])),
        keys(offsets ? queries : frame(p.scores[Key])),
        key_size(frame(p.key_size)),
        value_size(frame(p.value_size)) {}

  const PlannedAttention& p;
  const TaskFrame& frame;
  const VectorKernels& kernels = vector_kernels();
  const int64_t* offsets;
  int64_t heads, queries, keys, key_size, value_size;

  /// A long sequence has tasks to spare, and keys that do not stay in the cache.
  int64_t query_block() const { return queries >= 8 * kQueryBlock ? 2 * kQueryBlock : kQueryBlock; }
  int64_t tasks_of_item() const { return heads * ceil_div(queries, query_block()); }
  Matrix matrix_of(const Heads& x, int64_t item, int64_t head) const {
    return x.of(frame, offsets ? offsets[item] : item, head);
  }

  /// Whether the GEMMs of this many queries multiply in bfloat16.
  bool has_pairs(int64_t count) const {
    return p.arithmetic.allows_bf16 && count > 1 && is_in_pairs(DType::BF16, key_size);
  }
  /// Whole tiles of the GEMM that makes the scores. It is at most kKeyBlock.
  int64_t key_block() const {
    const bool uses_amx = kernels.has_amx && has_pairs(kQueryBlock);
    return uses_amx ? kKeyBlock - kKeyBlock % VectorKernels::kAmxRows : kKeyBlock;
  }
};

/// The running softmax of as many queries as a product has columns.
class Panel : Problem {
 public:
  static int64_t room_for(const Problem& x) {
    const int64_t planes = x.p.bias ? std::ssize(x.p.terms) + !x.p.is_additive : 0;
    return x.kernels.panel * (x.key_size + x.value_size + 3 + planes * x.keys);
  }

  Panel(const Problem& problem, float* room)
      : Problem(problem),
        q_(room),
        sums_(q_ + kernels.panel * key_size),
        total_(sums_ + kernels.panel * value_size),
        top_(total_ + kernels.panel),
        best_mask_(top_ + kernels.panel),
        masks_(best_mask_ + kernels.panel),
        terms_(masks_ + (p.bias && !p.is_additive ? plane_size() : 0)) {}

  void start(int64_t item, int64_t head, Range own) {
    own_ = own;
    // A lone query has kernels of its own, which sum in another order.
    width_ =
        own.size() == 1 && !p.arithmetic.batch_invariant ? 1 : round_up(own.size(), kernels.lanes);
    if (p.bias) prepare_bias(item, head);
    Matrix q = matrix_of(p.q, item, head);
    std::swap(q.row_stride, q.column_stride);
    if (width_ > own.size()) std::fill_n(q_, key_size * width_, 0.F);
    copy_rows(q, {0, key_size}, own, q_, width_);
    auto scale = static_cast<float>(p.op.scale);
    kernels.function(ScalarOp::Mul)(grid(q_), {grid(q_), Grid{&scale}}, {1, key_size * width_});
    if (has_pairs(width_)) kernels.pair_rows(grid(q_), grid(q_), {key_size, width_});
    std::fill_n(sums_, value_size * width_, 0.F);
    std::fill_n(total_, width_, 0.F);
    std::fill_n(top_, width_, -HUGE_VALF);
  }

  /// Without the keys at either end whose mask is more than `gap` below the best, for every query.
  Range visible(Range block, float gap) const {
    const auto is_far_below = [&](float best, float mask) {
      return mask == -HUGE_VALF || mask < best - gap;
    };
    const auto is_hidden = [&](int64_t key) {
      return p.bias && p.skips_hidden_keys &&
             std::equal(best_mask_, best_mask_ + width_, masks_ + key * width_, is_far_below);
    };
    const int64_t first = block.first;
    while (block.size() > 0 && is_hidden(block.first)) ++block.first;
    while (block.size() > 0 && is_hidden(block.last - 1)) --block.last;
    // In bfloat16, keys are added in groups, which must not depend on the other queries.
    if (p.arithmetic.batch_invariant && has_pairs(width_) && block.size() > 0) block.first = first;
    return block;
  }

  /// `k` and `v` start at the first of these keys. `pairs` has room for either in bfloat16, twice.
  void attend(const Grid& k, const Grid& v, Range block, float* scores, float* pairs) {
    if (width_ == 1) {
      kernels.score_alone(q_, k, {block.size(), key_size}, scores);
    } else if (has_pairs(width_)) {
      kernels.round_to_pairs({pairs, key_size}, k, {block.size(), key_size});
      kernels.multiply_pairs(
          {block.size(), width_, key_size / 2, pairs, key_size / 2, 1, q_, {scores, width_}});
    } else {
      kernels.multiply(
          {block.size(), width_, key_size, k.row<float>(0), k.pitch, 1, q_, {scores, width_}});
    }
    const std::span logits(scores, block.size() * width_);
    const float* terms = p.bias ? terms_ + block.first * width_ : nullptr;
    const bool is_fused = p.is_additive && !p.op.rounds_masks;
    if (p.op.softcap != 0) apply_softcap(static_cast<float>(p.op.softcap), logits);
    if (!is_fused) apply_score_mod(p.op.score_mod, terms, plane_size(), logits);
    if (p.op.rounds_masks) round_masks(p.q.dtype, logits);
    const Weighing weighing{block.size(), width_, value_size, scores, is_fused ? terms : nullptr,
                            top_,         total_, sums_};
    if (width_ == 1) return kernels.weigh_alone(weighing, v);
    kernels.weigh(weighing);
    const Sink sink{sums_, width_, nullptr, sums_};
    if (!has_pairs(width_))
      return kernels.multiply(
          {value_size, width_, block.size(), v.row<float>(0), 1, v.pitch, scores, sink});
    kernels.pair_rows(grid(scores), grid(scores), {block.size(), width_});
    kernels.pair_rows({pairs, value_size}, v, {block.size(), value_size});
    const int64_t words = ceil_div(block.size(), 2);
    if (!kernels.has_amx)
      return kernels.multiply_pairs(
          {value_size, width_, words, pairs, 1, value_size, scores, sink});
    float* const transposed = pairs + words * value_size;
    kernels.transpose({transposed, words, true}, {pairs, value_size, true}, {words, value_size});
    kernels.multiply_pairs({value_size, width_, words, transposed, words, 1, scores, sink});
  }

  void finish(const Matrix& result, float* room) {
    for (int64_t lane = 0; lane < width_; ++lane) {
      const bool is_hidden = total_[lane] == 0 && (p.op.zero_hidden_rows || keys == 0);
      if (!is_hidden && !(p.op.zero_nan_rows && std::isnan(total_[lane]))) continue;
      total_[lane] = 1;
      for (int64_t i = 0; i < value_size; ++i) sums_[i * width_ + lane] = 0;
    }
    kernels.function(ScalarOp::Div)(
        grid(sums_), {grid(sums_), Grid{total_, 0, width_ > 1}},
        width_ > 1 ? Extent{value_size, width_} : Extent{1, value_size});
    copy_rows({reinterpret_cast<const char*>(sums_), DType::F32, 1, width_}, {0, own_.size()},
              {0, value_size}, room, value_size);
    const Converter put = converter(DType::F32, result.dtype);
    for (int64_t i = 0; i < own_.size(); ++i)
      put(room + i * value_size, 1,
          const_cast<char*>(result.moved((own_.first + i) * result.row_stride).data), 1,
          value_size);
  }

 private:
  Grid grid(float* rows) const { return {rows, width_, true}; }
  int64_t plane_size() const { return kernels.panel * keys; }

  void prepare_bias(int64_t item, int64_t head) {
    const std::array<int64_t, 4> wanted = {item * p.bias_varies[Batch], head * p.bias_varies[Head],
                                           own_.first * p.bias_varies[Query], own_.size()};
    if (std::exchange(biased_, wanted) == wanted) return;
    Tile tile(*p.bias, frame);
    tile.at[Batch] = item;
    tile.at[Head] = head;
    tile.at[Query] = own_.first;
    const int64_t height = std::min(kTileElements / own_.size(), kMostTileRows);
    for (int64_t first = 0; first < keys; first += height) {
      tile.at[Key] = first;
      tile.extent = {std::min(height, keys - first), own_.size()};
      tile.run(p.bias->stores);
      for (int64_t i = 0; i < std::ssize(p.terms); ++i)
        copy_term(tile[p.terms[i]], tile.extent.rows, terms_ + i * plane_size() + first * width_);
    }
    if (!p.is_additive) {
      const std::span masks(masks_, keys * width_);
      std::ranges::fill(masks, 0.F);
      apply_score_mod(p.op.score_mod, terms_, plane_size(), masks);
    }
    if (width_ == 1) {
      *best_mask_ = kernels.fold(ScalarOp::Max, masks_, keys);
      return;
    }
    const Grid best{best_mask_, 0, true};
    std::fill_n(best_mask_, width_, -HUGE_VALF);
    kernels.function(ScalarOp::Max)(best, {best, grid(masks_)}, {keys, width_});
  }

  /// The spare lanes repeat the first query's.
  void copy_term(const Grid& values, int64_t rows, float* to) const {
    for (int64_t row = 0; row < rows; ++row, to += width_) {
      const float* from = values.row<float>(row);
      std::fill(values.by_lane ? std::copy_n(from, own_.size(), to) : to, to + width_, *from);
    }
  }

  float *q_, *sums_, *total_, *top_, *best_mask_, *masks_, *terms_;
  Range own_{};
  int64_t width_ = 0;
  std::array<int64_t, 4> biased_{};  ///< What `terms_` are for.
};

/// One thread's share of the tasks.
class Worker : Problem {
 public:
  explicit Worker(const Problem& problem) : Problem(problem) {
    thread_local Scratch room;
    const int64_t count = ceil_div(std::min(queries, query_block()), kernels.panel);
    scores_ = room.room_for<float>(kKeyBlock * kernels.panel + count * Panel::room_for(problem) +
                                   kKeyBlock * (key_size + value_size) +
                                   kKeyBlock * std::max(key_size, value_size) + key_size);
    k_ = scores_ + kKeyBlock * kernels.panel;
    for (int64_t i = 0; i < count; ++i)
      panels_.at(i).emplace(problem, std::exchange(k_, k_ + Panel::room_for(problem)));
    v_ = k_ + kKeyBlock * key_size;
    pairs_ = v_ + kKeyBlock * value_size;
    peaks_ = pairs_ + kKeyBlock * std::max(key_size, value_size);
  }

  void run(int64_t task) {
    const int64_t blocks = ceil_div(queries, query_block()), item = task / (blocks * heads);
    const int64_t head = (goes_by_head_ ? task : task / blocks) % heads,
                  first = (goes_by_head_ ? task / heads : task) % blocks * query_block();
    const Range own{first, std::min(first + query_block(), queries)};
    const std::span panels(panels_.data(), ceil_div(own.size(), kernels.panel));
    for (int64_t i = 0, query = first; i < std::ssize(panels); ++i, query += kernels.panel)
      panels[i]->start(item, head, {query, std::min(query + kernels.panel, queries)});
    const int64_t group = head / (heads / frame(p.groups));
    const auto [k, v] = keys_and_values(item, group);
    std::optional<bool> is_small;
    const auto has_small_scores = [&] {
      if (!is_small) {
        const float bound =
            length_bound(matrix_of(p.q, item, head), own) * length_bound(k, {0, keys});
        is_small = std::fabs(p.op.scale) * bound <= small_score(p.op);
      }
      return *is_small;
    };
    for (int64_t key = 0; key < keys; key += key_block())
      attend(panels, k, v, {key, std::min(key + key_block(), keys)}, has_small_scores);
    for (std::optional<Panel>& panel : panels) panel->finish(matrix_of(p.result, item, head), v_);
  }

 private:
  /// Heads lie interleaved, so fetching one's rows misses the cache at each. Where several tasks in
  /// a row read them, they are copied together once.
  std::pair<Matrix, Matrix> keys_and_values(int64_t item, int64_t group) {
    const Matrix k = matrix_of(p.k, item, group), v = matrix_of(p.v, item, group);
    if (!copies_heads_) return {k, v};
    thread_local Scratch room;
    float *const own_keys = room.room_for<float>(keys * (key_size + value_size)),
                 *const own_values = own_keys + keys * key_size;
    if (const std::pair wanted(item, group); std::exchange(copied_, wanted) != wanted) {
      copy_rows(k, {0, keys}, {0, key_size}, own_keys, key_size);
      copy_rows(v, {0, keys}, {0, value_size}, own_values, value_size);
    }
    return {{reinterpret_cast<const char*>(own_keys), DType::F32, key_size, 1},
            {reinterpret_cast<const char*>(own_values), DType::F32, value_size, 1}};
  }

  /// At least the length of each of these rows of queries or keys. By Cauchy-Schwarz, the product
  /// of two such bounds every score.
  float length_bound(const Matrix& x, Range rows) {
    const Grid block{k_, key_size, true}, peaks{peaks_, 0, true};
    std::fill_n(peaks_, key_size, 0.F);
    for (int64_t first = rows.first; first < rows.last; first += kKeyBlock) {
      const Range some{first, std::min(first + kKeyBlock, rows.last)};
      copy_rows(x, some, {0, key_size}, k_, key_size);
      kernels.function(ScalarOp::Mul)(block, {block, block}, {1, some.size() * key_size});
      kernels.function(ScalarOp::Max)(peaks, {peaks, block}, {some.size(), key_size});
    }
    return std::sqrt(kernels.fold(ScalarOp::Add, peaks_, key_size));
  }

  void attend(std::span<std::optional<Panel>> panels, const Matrix& k, const Matrix& v, Range block,
              const auto& has_small_scores) {
    // Bounding the scores costs about as much as attending to this many keys.
    const int64_t break_even = std::min(keys / 16, kKeyBlock / 2);
    std::array<Range, kMostPanels> seen{};
    Range needed{block.last, block.first};
    for (size_t i = 0; i < panels.size(); ++i) {
      seen[i] = panels[i]->visible(block, p.certain_gap);
      const Range prominent = panels[i]->visible(seen[i], kSmallestHidingGap);
      if (seen[i].size() - prominent.size() > break_even && has_small_scores()) seen[i] = prominent;
      if (seen[i].size() > 0)
        needed = {std::min(needed.first, seen[i].first), std::max(needed.last, seen[i].last)};
    }
    if (needed.size() <= 0) return;
    const FloatRows own_keys = fetch(k, needed, key_size, k_);
    const FloatRows own_values = fetch(v, needed, value_size, v_);
    for (size_t i = 0; i < panels.size(); ++i) {
      const auto from = [&](const FloatRows& x) {
        return Grid{const_cast<float*>(x.data) + (seen[i].first - needed.first) * x.pitch, x.pitch};
      };
      if (seen[i].size() > 0)
        panels[i]->attend(from(own_keys), from(own_values), seen[i], scores_, pairs_);
    }
  }

  /// A dense copy is kinder to the cache, unless it is read only once.
  FloatRows fetch(const Matrix& x, Range rows, int64_t size, float* room) const {
    if (queries == 1 || has_pairs(queries) || copies_heads_)
      return read_rows(x, rows, {0, size}, room);
    copy_rows(x, rows, {0, size}, room, size);
    return {room, size};
  }

  /// Neighbouring tasks share their bias if that is worth it, and otherwise their keys.
  bool goes_by_head_ = p.bias_varies[Query] && !p.bias_varies[Head];
  bool copies_heads_ = !goes_by_head_ &&
                       queries > query_block() && keys*(key_size + value_size) <= kMostCopied;
  std::optional<std::pair<int64_t, int64_t>> copied_;  ///< Which item and group.
  std::array<std::optional<Panel>, kMostPanels> panels_;
  float *scores_, *k_, *v_, *peaks_, *pairs_;
};

int64_t cost_of_task(const PlannedAttention& planned, const TaskFrame& frame) {
  return (frame(planned.scores[Key]) + 1) * frame(planned.value_size) * 4;
}

void attend_padded(const PlannedAttention& planned, const TaskFrame& frame) {
  const Problem problem(planned, frame);
  const int64_t tasks = frame(planned.scores[Batch]) * problem.tasks_of_item();
  share_out(frame.team, tasks, cost_of_task(planned, frame), [&](Range own) {
    Worker worker(problem);
    for (int64_t task = own.first; task < own.last; ++task) worker.run(task);
  });
}

/// A task takes as long as its sequence is, so threads share out the keys that all tasks visit.
void attend_packed(const PlannedAttention& planned, const TaskFrame& frame) {
  const int64_t batch = frame(planned.scores[Batch]);
  const auto visits_of = [](const Problem& x) { return x.tasks_of_item() * x.keys; };
  int64_t visits = 0;
  for (int64_t item = 0; item < batch; ++item) visits += visits_of({planned, frame, item});
  share_out(frame.team, visits, kQueryBlock * frame(planned.value_size), [&](Range own) {
    for (int64_t item = 0, first = 0; item < batch && first < own.last; ++item) {
      const Problem sequence(planned, frame, item);
      const int64_t count = sequence.tasks_of_item();
      const auto tasks_before = [&](int64_t visit) {
        return std::min(ceil_div(std::max<int64_t>(visit - first, 0), sequence.keys), count);
      };
      const Range tasks{tasks_before(own.first), tasks_before(own.last)};
      first += visits_of(sequence);
      if (tasks.size() == 0) continue;
      Worker worker(sequence);
      for (int64_t task = tasks.first; task < tasks.last; ++task) worker.run(item * count + task);
    }
  });
}

}  // namespace

Task lower_attention(TaskBuilder& b, const Anchor& anchor, const kernel::Kernel& bias,
                     bool skips_hidden_keys) {
  const Value node = anchor.node, q = node->inputs[0], k = node->inputs[1];
  const bool is_packed = node->is_packed_attention();
  const auto heads = [&](const StridedView& layout) {
    return Heads{b.read(layout.base, layout.offset), node->dtype(),
                 strides_by_heads(layout.strides)};
  };
  const Shape strides = strides_by_heads(strides_of(anchor.destination->shape()));
  const bool has_heads_first = is_packed || anchor.destination != node;
  const op::Attention& attention = *node->as<op::Attention>();
  const auto planned = std::make_shared<PlannedAttention>(PlannedAttention{
      attention,
      heads(anchor.operands[0]),
      heads(anchor.operands[1]),
      heads(anchor.operands[2]),
      {b.write(anchor.destination), node->dtype(),
       has_heads_first ? strides : select(strides, {0, 2, 1, 3})},
      is_packed ? terms_of(node)[0]->shape() : Shape{q->dim(0), q->dim(1), q->dim(2), k->dim(2)},
      k->dim(1),
      k->dim(-1),
      node->dim(-1)});
  if (is_packed) planned->offsets = b.read(anchor.operands[3].base, anchor.operands[3].offset);
  planned->skips_hidden_keys = skips_hidden_keys;
  planned->arithmetic = b.arithmetic;
  if (!bias.stores.empty()) {
    Coordinates variables = variables_over(planned->scores);
    for (const int i : {Batch, Head, Query, Key}) {
      if (variables[i] == 0) variables[i] = Dim::index(i, 2);  // It is never mentioned.
      if (i != Key) planned->bias_varies[i] = bias.varies_with(variables[i]);
    }
    planned->bias =
        compile_values(bias, b.wire(bias, false), {variables, 4, Key, Query}, planned->terms);
  }
  b.step.flops = attention_flops(node);
  return [planned](const TaskFrame& frame) {
    (planned->offsets ? attend_packed : attend_padded)(*planned, frame);
  };
}

}  // namespace kiln::cpu
