// A task takes one run of tokens through its keys, a page at a time, for some heads of one GQA
// group. Those heads take turns at each page, so it comes from memory once.
//
// In a long run, a token has a lane of the vectors, as a query has in attention.cpp. The tokens of
// a short one are taken singly, with a head's elements along the lanes.

#include "support/algorithm.h"
#include "support/arithmetic.h"
#include "targets/cpu/elements.h"
#include "targets/cpu/memory.h"
#include "targets/cpu/score_mod.h"
#include "targets/cpu/step_builder.h"

namespace kiln::cpu {
namespace paged {
namespace {

using Op = op::PagedAttention;

constexpr int64_t kBlock = Op::kPageUnit, kMostTokensTakenSingly = 4;
/// The axes of the terms, and the numbers of their variables.
enum TermAxis : uint8_t { kToken, kHead, kQuery, kKey };

struct Strided {
  plan::Address address;
  Shape strides;
};

struct Planned {
  op::Attention op;
  DType dtype;
  std::vector<Strided> operands;  ///< Q, K, V and the tables.
  plan::Address result;
  Dim runs, heads, groups, page_length, key_size, value_size;
  std::optional<TileProgram> term_program;
  std::vector<Register> terms;
};

/// The operands in one run of the plan.
struct Operands {
  Operands(const Planned& planned, const TaskFrame& run)
      : p(planned),
        frame(run),
        heads(frame(p.heads)),
        key_size(frame(p.key_size)),
        value_size(frame(p.value_size)) {}

  int64_t entry(Op::Table table, int64_t row, int64_t column = 0) const {
    const auto& [address, strides] = p.operands[3 + table];
    return frame.at<int32_t>(address)[row * frame(strides[0]) + column * frame(strides.back())];
  }

  /// Element [i, j] is element j of this head's query for token i.
  Matrix queries(int64_t head) const {
    const auto& [address, strides] = p.operands[0];
    return Matrix{frame.at(address), p.dtype, frame(strides[0]), frame(strides[3])}.moved(
        head * frame(strides[1]));
  }

  /// The keys or values of a group in one page.
  Matrix page(int operand, int64_t number, int64_t group) const {
    const auto& [address, strides] = p.operands[operand];
    return Matrix{frame.at(address), p.dtype, frame(strides[2]), frame(strides[3])}.moved(
        number * frame(strides[0]) + group * frame(strides[1]));
  }

  const Planned& p;
  const TaskFrame& frame;
  const VectorKernels& kernels = vector_kernels();
  int64_t heads, key_size, value_size;
};

/// The online softmax of one head for a few neighbouring tokens. Scores are keys by tokens.
class Softmax {
 public:
  static int64_t room_for(const Operands& in, int64_t width) {
    return width * (in.key_size + in.value_size + 2);
  }

  Softmax(const Operands& in, int64_t head, Range tokens, int64_t width, float* room)
      : in_(in),
        head_(head),
        tokens_(tokens),
        width_(width),
        q_(room),
        sums_(q_ + width * in.key_size),
        total_(sums_ + width * in.value_size),
        top_(total_ + width) {
    std::fill(q_, top_, 0.F);
    std::fill_n(top_, width, -HUGE_VALF);
    Matrix q = in.queries(head);
    std::swap(q.row_stride, q.column_stride);
    copy_rows(q, {0, in.key_size}, tokens, q_, width);
    for (float* x = q_; x != sums_; ++x) *x *= static_cast<float>(in.p.op.scale);
  }

  /// `k` and `v` start at the first of these keys. `scores` has room for those and for each term.
  void attend(const Grid& k, const Grid& v, Range keys, float* scores) {
    keys.last = std::min(keys.last, in_.entry(Op::kEnd, tokens_.last - 1));
    if (keys.size() <= 0) return;
    const VectorKernels& kernels = in_.kernels;
    if (width_ == 1) {
      kernels.score_alone(q_, k, {keys.size(), in_.key_size}, scores);
    } else {
      kernels.multiply(
          {keys.size(), width_, in_.key_size, k.row<float>(0), k.pitch, 1, q_, {scores, width_}});
    }
    make_logits(keys, scores);
    const Weighing weighing{keys.size(), width_, in_.value_size, scores,
                            nullptr,     top_,   total_,         sums_};
    if (width_ == 1) return kernels.weigh_alone(weighing, v);
    kernels.weigh(weighing);
    const Sink sink{sums_, width_, nullptr, sums_};
    kernels.multiply(
        {in_.value_size, width_, keys.size(), v.row<float>(0), 1, v.pitch, scores, sink});
  }

  /// `row` has room for a head of values.
  void store(float* row) const {
    const op::Attention& op = in_.p.op;
    for (int64_t lane = 0; lane < tokens_.size(); ++lane) {
      const float total = total_[lane];
      const bool is_zero =
          (op.zero_hidden_rows && total == 0) || (op.zero_nan_rows && std::isnan(total));
      for (int64_t i = 0; i < in_.value_size; ++i)
        row[i] = is_zero ? 0 : sums_[i * width_ + lane] / total;
      const int64_t place = ((tokens_.first + lane) * in_.heads + head_) * in_.value_size;
      converter(DType::F32, in_.p.dtype)(
          row, 1, in_.frame.at(in_.p.result) + place * size_of(in_.p.dtype), 1, in_.value_size);
    }
  }

 private:
  void make_logits(Range keys, float* scores) const {
    const op::Attention& op = in_.p.op;
    const std::span logits(scores, keys.size() * width_);
    float* terms = scores + logits.size();
    if (op.softcap != 0) apply_softcap(static_cast<float>(op.softcap), logits);
    if (in_.p.term_program) compute_terms(keys, terms);
    apply_score_mod(op.score_mod, terms, std::ssize(logits), logits);
    if (op.rounds_masks) round_masks(in_.p.dtype, logits);
    for (int64_t lane = 0; lane < tokens_.size(); ++lane) {
      const auto hide = [&](int64_t first, int64_t last) {
        for (int64_t key = std::max(first, keys.first); key < std::min(last, keys.last); ++key)
          scores[(key - keys.first) * width_ + lane] = -HUGE_VALF;
      };
      hide(0, in_.entry(Op::kFirst, tokens_.first + lane));
      hide(in_.entry(Op::kEnd, tokens_.first + lane), keys.last);
    }
  }

  void compute_terms(Range keys, float* to) const {
    Tile tile(*in_.p.term_program, in_.frame);
    tile.at[kToken] = tokens_.first;
    tile.at[kHead] = head_;
    const int64_t height = kTileElements / tokens_.size();
    for (int64_t first = 0; first < keys.size(); first += height) {
      tile.at[kKey] = keys.first + first;
      tile.extent = {std::min(height, keys.size() - first), tokens_.size()};
      tile.run(in_.p.term_program->stores);
      for (int64_t term = 0; term < std::ssize(in_.p.terms); ++term) {
        const Grid& values = tile[in_.p.terms[term]];
        for (int64_t key = 0; key < tile.extent.rows; ++key) {
          float* lanes = to + (term * keys.size() + first + key) * width_;
          std::fill_n(lanes, width_, *values.row<float>(key));
          if (values.by_lane) std::copy_n(values.row<float>(key), tokens_.size(), lanes);
        }
      }
    }
  }

  const Operands& in_;
  int64_t head_;
  Range tokens_;
  int64_t width_;
  float *q_, *sums_, *total_, *top_;
};

void attend_run(const Operands& in, int64_t run, Range heads) {
  const int64_t first_token = in.entry(Op::kRuns, run, 0), count = in.entry(Op::kRuns, run, 1);
  if (count == 0) return;
  const bool goes_singly = count <= kMostTokensTakenSingly;
  const int64_t widest = goes_singly ? 1 : in.kernels.panel;
  const int64_t score_room = kBlock * widest * (1 + std::ssize(in.p.terms));
  thread_local Scratch scratch;
  auto* scores = scratch.room_for<float>(score_room + kBlock * (in.key_size + in.value_size) +
                                         heads.size() * ceil_div(count, widest) *
                                             Softmax::room_for(in, widest));
  float* key_room = scores + score_room;
  float* value_room = key_room + kBlock * in.key_size;
  float* room = value_room + kBlock * in.value_size;

  std::vector<Softmax> softmaxes;
  Range keys{INT64_MAX, in.entry(Op::kEnd, first_token + count - 1)};
  for (int64_t i = 0; i < count; ++i)
    keys.first = std::min(keys.first, in.entry(Op::kFirst, first_token + i) / kBlock * kBlock);
  for (int64_t head = heads.first; head < heads.last; ++head) {
    for (int64_t i = 0; i < count; i += widest, room += Softmax::room_for(in, widest)) {
      const Range tokens{first_token + i, first_token + std::min(i + widest, count)};
      softmaxes.emplace_back(in, head, tokens,
                             goes_singly ? 1 : round_up(tokens.size(), in.kernels.lanes), room);
    }
  }

  const int64_t page_length = in.frame(in.p.page_length);
  const int64_t group = heads.first / (in.heads / in.frame(in.p.groups));
  for (int64_t key = keys.first; key < keys.last; key += kBlock) {
    const Range block{key, std::min(key + kBlock, keys.last)};
    const Range rows{key % page_length, key % page_length + block.size()};
    const auto fetch = [&](int operand, int64_t size, float* to) {
      const Matrix page = in.page(operand, in.entry(Op::kPages, run, key / page_length), group);
      const FloatRows found = read_rows(page, rows, {0, size}, to);
      return Grid{const_cast<float*>(found.data), found.pitch};
    };
    const Grid k = fetch(1, in.key_size, key_room), v = fetch(2, in.value_size, value_room);
    for (Softmax& softmax : softmaxes) softmax.attend(k, v, block, scores);
  }
  for (const Softmax& softmax : softmaxes) softmax.store(value_room);
}

void attend_all(const Planned& p, const TaskFrame& frame) {
  const Operands in(p, frame);
  // With too few groups to keep the threads busy, their heads are shared out too.
  const int64_t runs = frame(p.runs), groups = frame(p.groups);
  const int64_t parts =
      runs * groups < 4 * frame.team.threads() && frame.team.threads() > 1 ? in.heads : groups;
  const int64_t keys = in.entry(Op::kEnd, in.entry(Op::kRuns, 0, 0));
  share_out(frame.team, runs * parts, (keys + kBlock) * in.value_size * 4, [&](Range tasks) {
    for (int64_t task = tasks.first; task < tasks.last; ++task)
      attend_run(in, task % runs, Range{0, in.heads}.part(task / runs, parts));
  });
}

}  // namespace
}  // namespace paged

Task lower_paged_attention(TaskBuilder& b, const Anchor& anchor, const kernel::Kernel& terms) {
  const Value node = anchor.node, k = node->inputs[1];
  const auto operands = mapped(anchor.operands, [&](const StridedView& view) {
    return paged::Strided{b.read(view.base, view.offset), view.strides};
  });
  const auto planned = std::make_shared<paged::Planned>(paged::Planned{
      *node->attention(), node->dtype(), operands, b.write(node), node->inputs.back()->dim(0),
      node->dim(2), k->dim(1), k->dim(2), k->dim(3), node->dim(3)});
  if (!terms.stores.empty()) {
    Coordinates variables = variables_over(terms_of(node)[0]->shape());
    for (int axis = 0; axis < std::ssize(variables); ++axis) {
      if (variables[axis] == 0) variables[axis] = Dim::index(axis, 2);  // It is never mentioned.
    }
    planned->term_program = compile_values(
        terms, b.wire(terms, false), {variables, 4, paged::kKey, paged::kToken}, planned->terms);
  }
  return [planned](const TaskFrame& frame) { paged::attend_all(*planned, frame); };
}

}  // namespace kiln::cpu
