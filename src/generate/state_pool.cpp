#include "generate/state_pool.h"

#include "generate/sizes.h"
#include "ir/linear_attention.h"
#include "ir/stored_copy.h"
#include "support/algorithm.h"

namespace kiln::generate {
namespace {

Value look_up(Builder& b, Value table, Value rows) {
  return b.take_rows(table, b.cast(rows, DType::I64));
}

Value add_pool(Builder& b, const StateForm& form) {
  const Value state = form.kind == StateForm::LinearAttention
                          ? form.node->inputs[op::LinearAttention::State]
                          : form.input;
  const DType dtype = (form.kind == StateForm::Recurrence ? form.input : form.node)->dtype();
  return b.add(op::Input{fmt::format("state {}", form.input->id)}, {},
               {dtype, {symbol(kStateSlots), state->type.count()}});
}

}  // namespace

StatePool::StatePool(Builder& builder, const StateForm& form, const PackedSequences& sequences)
    : form(form), b_(builder), sequences_(sequences), pool_(add_pool(builder, form)) {
  // Only a kernel that the update waits for may read the pool. Fusion would spread a plain gather
  // among all its readers, so the states are copied out.
  if (form.kind != StateForm::LinearAttention)
    old_states_ = stored_copy(b_, look_up(b_, pool_, sequences_.old_slots));
}

void StatePool::store(Value states) {
  const Value rows = b_.reshape(states, {symbol(kSequences), pool_->dim(1)});
  pool_ = b_.add(op::Update{}, {pool_, rows, sequences_.new_slots.as(DType::I64)}, pool_->type);
}

Formula StatePool::window_entry(Value entries, const Formula& tokens, const Formula& sequences,
                                int64_t number) const {
  const int64_t count = window_entries();
  const Formula token = tokens + (number - count);
  const Formula since_start = token - look_up(b_, sequences_.offsets, sequences);
  const Value old_entries = b_.reshape(old_states_, {symbol(kSequences) * count, entries->dim(1)});
  return (since_start < 0)
      .unsqueeze({1})
      .choose(look_up(b_, old_entries, sequences * count + (since_start.min(-1) + count)),
              look_up(b_, entries, token.max(0)));
}

// A pool's row has the entries one after another.
Value StatePool::slide(Value entries) {
  const Shape entry_shape = collapsed(form.input->shape(), {form.axis});
  const Value rows = b_.reshape(entries, {symbol(kTokens), product(entry_shape)});
  const auto all = [&](Size count) {
    return Formula(b_, b_.iota({symbol(count)}, 0)).as(DType::I32);
  };
  const Formula ends = sequences_.offsets.slice(0, 1, symbol(kSequences));
  // Joined right after the batch, as a convolution with its channels last takes them apart.
  const int time = std::min(form.axis, 1) + 1;
  Values before_tokens, after_sequences;
  for (int64_t number = 0; number < window_entries(); ++number) {
    before_tokens.push_back(window_entry(rows, all(kTokens), sequences_.sequence_of, number)
                                .reshape(joined({symbol(kTokens)}, entry_shape))
                                .move_axis(form.axis + 1, time));
    after_sequences.push_back(window_entry(rows, ends, all(kSequences), number).unsqueeze({1}));
  }
  store(b_.concat(after_sequences, 1));
  return b_.cast(b_.move_axis(b_.concat(before_tokens, time), time, form.axis + 1),
                 form.input->dtype());
}

Value StatePool::attend(const Values& operands) {
  const LinearAttentionSizes one(form.node);
  const Dim tokens = symbol(kTokens), state_rows = symbol(kSequences) * one.state_rows();
  const Values packed = mapped(operands, [&](Value x) {
    return b_.reshape(x, joined({1, tokens}, sublist(x->shape(), 3, x->rank())));
  });
  const Value states = b_.reshape(pool_, {symbol(kStateSlots), one.heads, one.depth, one.width});
  const Formula both(
      b_, b_.add(form.node->op, joined(packed, {states, sequences_.offsets, sequences_.old_slots}),
                 {pool_->dtype(), {state_rows + tokens * one.output_heads, one.width}}));
  store(both.slice(0, 0, state_rows));
  const Formula outputs = both.slice(0, state_rows, tokens * one.output_heads)
                              .reshape({tokens, one.output_heads, one.width});
  // The tokens that pad a step are in no sequence, and their outputs might be anything.
  const Formula token = Formula(b_, b_.line(outputs->shape(), 0)).as(DType::I32);
  return (token < sequences_.offsets.at(0, symbol(kSequences))).choose(outputs, 0);
}

Value StatePool::states_of_tokens() const {
  return b_.reshape(look_up(b_, old_states_, sequences_.sequence_of),
                    joined({symbol(kTokens)}, form.input->shape()));
}

void StatePool::replace(Value next_states) {
  const Formula starts = sequences_.offsets.slice(0, 0, symbol(kSequences));
  const Formula has_token = starts < sequences_.offsets.slice(0, 1, symbol(kSequences));
  const Value rows = b_.reshape(next_states, {symbol(kTokens), pool_->dim(1)});
  store(has_token.unsqueeze({1}).choose(look_up(b_, rows, starts.min(symbol(kTokens) - 1)),
                                        old_states_));
}

}  // namespace kiln::generate
