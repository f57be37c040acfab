// Linear attention. A task takes a strip of columns of one output head, through all tokens. Output
// heads that share a state each keep a copy of it.

#include "ir/linear_attention.h"

#include "support/algorithm.h"
#include "targets/cpu/memory.h"
#include "targets/cpu/step_builder.h"

namespace kiln::cpu {

Task lower_linear_attention(TaskBuilder& b, const Anchor& anchor) {
  using enum op::LinearAttention::Operand;
  const Value node = anchor.node;
  const auto& in = node->inputs;
  const auto addresses =
      mapped(anchor.operands, [&](const StridedView& x) { return b.read(x.base); });
  // For each operand that has tokens: its heads, and the elements of one.
  const auto forms = mapped(sublist(in, 0, State), [](Value x) {
    return Extent{x->dim(2).offset(), x->rank() == 4 ? x->dim(3).offset() : 1};
  });
  return [addresses, forms, result = b.write(node), sizes = LinearAttentionSizes(node),
          corrects = node->as<op::LinearAttention>()->corrects](const TaskFrame& frame) {
    const int64_t sequences = frame(sizes.sequences), length = frame(sizes.length),
                  depth = sizes.depth, heads = sizes.heads, width = sizes.width,
                  outputs = sizes.output_heads;
    const auto entry = [&](size_t table, int64_t item, int64_t unpacked) {
      return sizes.is_packed ? frame.at<int32_t>(addresses[table])[item] : unpacked;
    };
    const auto start_of = [&](int64_t item) {
      return entry(LinearAttentionSizes::kOffsets, item, item * length);
    };
    const int64_t strip = int64_t{StateStrip::kVectors} * vector_kernels().lanes,
                  strips = ceil_div(width, strip);
    auto* const last_states = frame.at<float>(result);
    float* const results = last_states + sequences * heads * depth * width;
    const auto run_strip = [&](int64_t item, int64_t output, int64_t column) {
      thread_local Scratch room;
      const int64_t start = start_of(item), slot = entry(LinearAttentionSizes::kSlots, item, item);
      const auto by_token = [&](int operand, int64_t offset = 0) {
        const auto [count, size] = forms[operand];
        const int64_t head = start * count + output * count / outputs;
        return Grid{frame.at<float>(addresses[operand]) + head * size + offset, count * size,
                    size > 1};
      };
      const auto state = [&](int64_t number) {
        return (number * heads + output * heads / outputs) * depth * width + column;
      };
      const bool is_first_sharer = output % (outputs / heads) == 0;
      vector_kernels().attend_linearly(
          {.tokens = start_of(item + 1) - start,
           .depth = depth,
           .columns = std::min(strip, width - column),
           .corrects = corrects,
           .queries = by_token(Queries),
           .keys = by_token(Keys),
           .values = by_token(Values, column),
           .decay = by_token(Decay),
           .beta = by_token(Beta),
           .outputs = {results + (start * outputs + output) * width + column, outputs * width},
           .first_state = {frame.at<float>(addresses[State]) + state(slot), width},
           .last_state = {is_first_sharer ? last_states + state(item) : nullptr, width},
           .room = room.room_for<float>(depth * strip)});
    };
    const int64_t mean_length = frame(sizes.tokens) / std::max<int64_t>(sequences, 1);
    share_out(frame.team, sequences * outputs * strips, (mean_length + 1) * depth * strip,
              [&](Range tasks) {
                for (int64_t task = tasks.first; task < tasks.last; ++task)
                  run_strip(task / strips / outputs, task / strips % outputs,
                            task % strips * strip);
              });
  };
}

}  // namespace kiln::cpu
