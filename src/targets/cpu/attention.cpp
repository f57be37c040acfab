// A task takes one panel of queries of one head through the keys, a block at a time. Scores are
// keys by queries, so that only the queries and the result are ever transposed.

#include <utility>

#include "support/algorithm.h"
#include "targets/cpu/elements.h"
#include "targets/cpu/memory.h"
#include "targets/cpu/step_builder.h"

namespace kiln::cpu {
namespace {

constexpr int64_t kKeyBlock = 66;
enum Variable : uint8_t { Batch, Head, Query, Key };

/// Of [batch, heads, length, size].
struct Heads {
  plan::Address address;
  DType dtype;
  Shape strides;

  Matrix of(const Frame& frame, int64_t item, int64_t head) const {
    return Matrix{frame.at(address), dtype, frame(strides[2]), frame(strides[3])}.moved(
        item * frame(strides[0]) + head * frame(strides[1]));
  }
};

struct PlannedAttention {
  op::Attention op;
  Heads q, k, v, result;
  Shape scores;
  Dim groups, key_size, value_size;
  std::optional<TileProgram> bias;
  Register bias_value;
  std::array<bool, 3> bias_varies{};
  bool skips_hidden_keys;
};

/// One thread's share of the tasks.
class Worker {
 public:
  Worker(const PlannedAttention& p, const Frame& frame)
      : p_(p),
        frame_(frame),
        heads_(frame(p.scores[Head])),
        queries_(frame(p.scores[Query])),
        keys_(frame(p.scores[Key])),
        key_size_(frame(p.key_size)),
        value_size_(frame(p.value_size)) {
    thread_local Scratch room;
    const int64_t panel = kernels_.panel;
    q_ = room.room_for<float>(panel *
                                  (key_size_ + kKeyBlock + value_size_ + 3 + (p.bias ? keys_ : 0)) +
                              kKeyBlock * std::max(key_size_, value_size_));
    scores_ = q_ + panel * key_size_, sums_ = scores_ + panel * kKeyBlock,
    total_ = sums_ + panel * value_size_;
    top_ = total_ + panel, best_bias_ = top_ + panel, bias_ = best_bias_ + panel,
    block_ = bias_ + panel * (p.bias ? keys_ : 0);
  }

  void run(int64_t task) {
    // Neighbouring tasks share their bias if that is worth it, and otherwise their keys.
    const int64_t panels = ceil_div(queries_, kernels_.panel), item = task / (panels * heads_);
    const bool goes_by_head = p_.bias_varies[Query] && !p_.bias_varies[Head];
    const int64_t head = (goes_by_head ? task : task / panels) % heads_,
                  panel = (goes_by_head ? task / heads_ : task) % panels;
    const Range queries{panel * kernels_.panel, std::min((panel + 1) * kernels_.panel, queries_)};
    width_ = round_up(queries.size(), kernels_.lanes);
    if (p_.bias) prepare_bias(item, head, queries);
    start(p_.q.of(frame_, item, head), queries);
    const int64_t group = head / (heads_ / frame_(p_.groups));
    const Matrix k = p_.k.of(frame_, item, group), v = p_.v.of(frame_, item, group);
    for (Range keys = next_block(0); keys.size() > 0; keys = next_block(keys.last))
      attend(k, v, keys);
    finish(p_.result.of(frame_, item, head), queries);
  }

 private:
  Grid grid(float* rows) const { return {rows, width_, true}; }

  void prepare_bias(int64_t item, int64_t head, Range queries) {
    const std::array<int64_t, 4> wanted = {item * p_.bias_varies[Batch],
                                           head * p_.bias_varies[Head],
                                           queries.first * p_.bias_varies[Query], queries.size()};
    if (std::exchange(biased_, wanted) == wanted) return;
    Tile tile(*p_.bias, frame_);
    tile.at[Batch] = item, tile.at[Head] = head, tile.at[Query] = queries.first;
    const int64_t height = std::min(kTileElements / queries.size(), kMostTileRows);
    for (int64_t first = 0; first < keys_; first += height) {
      tile.at[Key] = first, tile.extent = {std::min(height, keys_ - first), queries.size()};
      tile.run(p_.bias->stores);
      const Grid values = tile[p_.bias_value];
      for (int64_t row = 0; row < tile.extent.rows; ++row) {
        const float* from = values.row<float>(row);
        float* to = bias_ + (first + row) * width_;
        std::fill(values.by_lane ? std::copy_n(from, queries.size(), to) : to, to + width_, *from);
      }
    }
    const Grid best{best_bias_, 0, true};
    std::fill_n(best_bias_, width_, -HUGE_VALF);
    kernels_.function(ScalarOp::Max)(best, {best, grid(bias_)}, {keys_, width_});
  }

  /// A key is hidden if its bias is far below the best for every query. No block begins or ends so.
  Range next_block(int64_t first) const {
    const auto is_hidden = [&](int64_t key) {
      const auto is_far_below = [](float best, float bias) {
        return bias < best + op::Attention::kMasking;
      };
      return p_.bias && p_.skips_hidden_keys &&
             std::equal(best_bias_, best_bias_ + width_, bias_ + key * width_, is_far_below);
    };
    while (first < keys_ && is_hidden(first)) ++first;
    int64_t last = std::min(first + kKeyBlock, keys_);
    while (last > first && is_hidden(last - 1)) --last;
    return {first, last};
  }

  void start(Matrix q, Range queries) {
    std::swap(q.row_stride, q.column_stride);
    if (width_ > queries.size()) std::fill_n(q_, key_size_ * width_, 0.F);
    copy_rows(q, {0, key_size_}, queries, q_, width_);
    auto scale = static_cast<float>(p_.op.scale);
    kernels_.function(ScalarOp::Mul)(grid(q_), {grid(q_), Grid{&scale}}, {key_size_, width_});
    std::fill_n(sums_, value_size_ * width_, 0.F), std::fill_n(total_, width_, 0.F),
        std::fill_n(top_, width_, -HUGE_VALF);
  }

  void attend(const Matrix& k, const Matrix& v, Range keys) {
    copy_rows(k, keys, {0, key_size_}, block_, key_size_);
    kernels_.multiply(
        {keys.size(), width_, key_size_, block_, key_size_, 1, q_, {scores_, width_}});
    kernels_.weigh({keys.size(), width_, value_size_, scores_,
                    p_.bias ? bias_ + keys.first * width_ : nullptr,
                    static_cast<float>(p_.op.softcap), p_.op.caps_bias, top_, total_, sums_});
    copy_rows(v, keys, {0, value_size_}, block_, value_size_);
    kernels_.multiply({value_size_,
                       width_,
                       keys.size(),
                       block_,
                       1,
                       value_size_,
                       scores_,
                       {sums_, width_, nullptr, sums_}});
  }

  void finish(const Matrix& result, Range queries) {
    if (p_.op.zero_hidden_rows || keys_ == 0) std::replace(total_, total_ + width_, 0.F, 1.F);
    kernels_.function(ScalarOp::Div)(grid(sums_), {grid(sums_), Grid{total_, 0, true}},
                                     {value_size_, width_});
    copy_rows({reinterpret_cast<const char*>(sums_), DType::F32, 1, width_}, {0, queries.size()},
              {0, value_size_}, block_, value_size_);
    const Converter put = converter(DType::F32, result.dtype);
    for (int64_t i = 0; i < queries.size(); ++i)
      put(block_ + i * value_size_, 1,
          const_cast<char*>(result.moved((queries.first + i) * result.row_stride).data), 1,
          value_size_);
  }

  const VectorKernels& kernels_ = vector_kernels();
  const PlannedAttention& p_;
  const Frame& frame_;
  int64_t heads_, queries_, keys_, key_size_, value_size_, width_ = 0;
  std::array<int64_t, 4> biased_{};  ///< What `bias_` is for.
  float *q_, *scores_, *sums_, *total_, *top_, *best_bias_, *bias_, *block_;
};

}  // namespace

Task lower_attention(StepBuilder& b, const Group& group, const kernel::Kernel& bias,
                     bool skips_hidden_keys) {
  const Value node = group.root, q = node->inputs[0], k = node->inputs[1];
  const auto heads = [&](const Layout& layout) {
    return Heads{b.read(layout.base, layout.offset), node->dtype(), layout.strides};
  };
  const Shape strides = strides_of(group.destination->shape());
  const op::Attention& attention = *node->as<op::Attention>();
  const auto planned = std::make_shared<PlannedAttention>(
      PlannedAttention{attention,
                       heads(group.operands[0]),
                       heads(group.operands[1]),
                       heads(group.operands[2]),
                       {b.write(group.destination), node->dtype(),
                        group.destination == node ? select(strides, {0, 2, 1, 3}) : strides},
                       {q->dim(0), q->dim(1), q->dim(2), k->dim(2)},
                       k->dim(1),
                       k->dim(3),
                       node->dim(3)});
  // Inside a cap, a high bias no longer leaves the others far behind.
  planned->skips_hidden_keys =
      skips_hidden_keys && !(attention.softcap != 0 && attention.caps_bias);
  if (!bias.stores.empty()) {
    Coordinates variables = variables_over(planned->scores);
    for (const int i : {Batch, Head, Query, Key}) {
      if (variables[i] == 0) variables[i] = Dim::index(i, 2);  // It is never mentioned.
      if (i != Key) planned->bias_varies[i] = bias.varies_with(variables[i]);
    }
    planned->bias =
        compile_value(bias, b.wire(bias, false), {variables, 4, Key, Query}, planned->bias_value);
  }
  b.step.flops = 2 * product(planned->scores) * (planned->key_size + planned->value_size);
  return [planned](const Frame& frame) {
    const Shape& scores = planned->scores;
    const int64_t tasks = frame(scores[Batch]) * frame(scores[Head]) *
                          ceil_div(frame(scores[Query]), vector_kernels().panel);
    share_out(frame.team, tasks, (frame(scores[Key]) + 1) * frame(planned->value_size) * 4,
              [&](Range own) {
                Worker worker(*planned, frame);
                for (int64_t task = own.first; task < own.last; ++task) worker.run(task);
              });
  };
}

}  // namespace kiln::cpu
