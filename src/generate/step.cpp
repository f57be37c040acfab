// Each node of the decoder is copied twice. KvWindow takes the cache's length out of its shapes,
// and Packer then gives it an axis of tokens.

#include "generate/step.h"

#include "generate/known_elements.h"
#include "generate/kv_window.h"
#include "generate/packing.h"
#include "generate/sizes.h"
#include "generate/state_pool.h"
#include "ir/linear_attention.h"
#include "ir/sampling.h"
#include "kernel/indexing.h"
#include "passes/hidden_keys.h"
#include "passes/match.h"
#include "support/algorithm.h"
#include "support/error.h"

namespace kiln::generate {
namespace {

Dim window_length() { return symbol(kCacheWindow) + 1; }

Dim length_of(Field field) {
  switch (field) {
    case Field::SampledRows: return symbol(kSampled) * (sizeof(SampledRow) / sizeof(int32_t));
    case Field::Sampled: return symbol(kSampled);
    case Field::RingStart: return 1;
    case Field::Offsets: return symbol(kSequences) + 1;
    case Field::OldSlots:
    case Field::NewSlots: return symbol(kSequences);
    case Field::Runs: return 2 * symbol(kRuns);
    case Field::RowOfRun: return symbol(kRuns);
    case Field::Pages: return symbol(kRuns) * pages_in_window();
    default: return symbol(kTokens);
  }
}

int axis_of(Value cache) { return cache->as<op::Concat>()->axis; }

/// Of one token's entry.
Shape entry_shape(Value cache) { return collapsed(cache->shape(), {axis_of(cache)}); }

/// The KV cache that an attention's keys or values are, with a token's heads side by side. They may
/// be repeated for each head of a GQA group. Null, if they are anything else.
Value cache_behind(Value operand, const Values& caches) {
  const Coordinates own = variables_over(operand->shape());
  Coordinates at = own;
  Value cache = operand;
  for (; cache->is_view(); cache = cache->inputs[0]) at = through_view(cache, at);
  if (!contains(caches, cache) || operand->dim(2) != cache->dim(axis_of(cache))) return nullptr;
  const Dim key = std::exchange(at[axis_of(cache)], 0), size = operand->dim(3);
  const auto groups = exact_div(product(entry_shape(cache)), size);
  const auto repeats = groups ? exact_div(operand->dim(1), *groups) : std::nullopt;
  if (!repeats || key != own[2]) return nullptr;
  const Dim wanted = floor_div(own[1], *repeats) * size + own[3];
  const bool is_in_order = expand_remainders(flatten(entry_shape(cache), at) - wanted) == 0;
  return is_in_order ? cache : nullptr;
}

/// The LM head and the norm before it, which only the sampled tokens need.
std::vector<bool> find_head(const Decoder& decoder) {
  const Values& nodes = decoder.graph.nodes();
  // What the head reads but is no part of it, and what leads to its matmul.
  std::vector<bool> is_head(nodes.size()), is_body(nodes.size()), feeds_matmul(nodes.size());
  is_head[decoder.logits->id] = true;
  for (const Value cache : decoder.caches) is_body[cache->id] = true;
  for (const Decoder::State& state : decoder.states) is_body[state.next->id] = true;
  for (size_t id = nodes.size(); id-- > 0;) {
    const Value node = nodes[id];
    const bool can_be_head = node->is_view() || node->is<op::Elementwise, op::Norm>() ||
                             (node->is<op::MatMul>() && !feeds_matmul[id]);
    if (is_head[id] && !can_be_head) is_body[id] = true;
    is_head[id] = is_head[id] && !is_body[id];
    for (const Value operand : is_head[id] || is_body[id] ? node->inputs : Values()) {
      (is_head[id] && !node->is<op::Norm>() ? is_head : is_body)[operand->id] = true;
      if (feeds_matmul[id] || node->is<op::MatMul>()) feeds_matmul[operand->id] = true;
    }
  }
  return is_head;
}

/// On a GPU, a run with all the heads of a group fills the rows of a tile. The cpu target adds in
/// another order for a longer run than for one token.
int longest_run_for(const Decoder& decoder, const CompileOptions& options) {
  constexpr int64_t kTileRows = 64;
  if (options.target != Target::Gpu) return options.batch_invariant ? 1 : kTileRows;
  int64_t group = 1;
  for (const Value node : decoder.graph.nodes()) {
    if (node->is<op::Attention>())
      group = std::max(group, floor_div(node->dim(2), node->inputs[1]->dim(1)).offset());
  }
  return static_cast<int>(std::max<int64_t>(kTileRows / group, 1));
}

class DecoderStepBuilder {
 public:
  DecoderStepBuilder(const Decoder& decoder, const PassSet& passes, DecoderStep& step)
      : decoder_(decoder),
        step_(step),
        b_(step.graph, passes.builder_options()),
        words_(input("description", {DType::I32, {symbol(kWords)}})),
        ring_(input("ring", {DType::I32, {2 * kMostSampled, 1}})),
        packer_(b_, field(Field::RowOf), field(Field::Sampled)),
        window_(one_, leaf({DType::I64, {}}, field(Field::Lengths).as(DType::I64) - 1)),
        is_head_(find_head(decoder)),
        copies_(decoder.graph.size()) {
    for_one_token_.origins = decoder.graph.origins;
  }

  void run() {
    add_inputs();
    const std::vector<bool> is_needed = find_needed();
    for (const Value old : decoder_.graph.nodes()) {
      if (is_needed[old->id] && !old->is<op::Input>()) copy_of(old);
    }
    for (StatePool& state : states_) {
      if (state.form.kind == StateForm::Recurrence) state.replace(for_each_token(state.form.node));
    }
    b_.origins = {};
    const Value logits = packer_.at(copy_of(decoder_.logits), Level::Sampled);
    const Value tokens = b_.add(op::Sample{}, {logits, words_, ring_.squeeze({1})},
                                {DType::I32, {symbol(kSampled)}});
    const Formula places = field(Field::RingStart).as(DType::I64) + b_.iota(tokens->shape(), 0);
    const Value ring =
        b_.add(op::Update{}, {ring_, b_.unsqueeze(tokens, {1}), places}, ring_->type);
    step_.graph.outputs =
        joined({logits, ring}, mapped(decoder_.caches, [&](Value x) { return pools_.at(x); }));
    for (const StatePool& state : states_) step_.graph.outputs.push_back(state.tensor());
    step_.vocabulary = logits->dim(1).offset();
    step_.logits_type = logits->dtype();
    step_.checks = joined(step_.checks, decoder_.checks);
    step_.table_condition = decoder_.table_condition;
    step_.window_checks = window_.checks;
  }

 private:
  Formula input(const std::string& name, const Type& type) {
    return {b_, b_.add(op::Input{name}, {}, type)};
  }

  Formula field(Field which) const { return words_.slice(0, start_of(which), length_of(which)); }

  /// A node of the graph for one token, which stands for `packed`.
  Value leaf(const Type& type, Value packed, Level level = Level::Token) {
    const Value single = one_.add(op::Input{}, {}, type);
    packer_.bind(single, packed, level);
    return single;
  }

  void add_inputs() {
    for (const Value cache : decoder_.caches) {
      const Dim width = product(entry_shape(cache));
      if (cache->dim(axis_of(cache)) != symbol(kCachedTokens) + 1 || !width.is_constant())
        reject("{}: a cache must grow by an entry of a fixed size for each token, found {}",
               decoder_.graph.origin_of(cache), cache->type.to_string());
      pools_[cache] = input(fmt::format("cache {}", cache->id),
                            {cache->dtype(), {symbol(kPoolPages) * kPageTokens, width}});
      step_.caches.push_back({cache->dtype(), width.offset()});
    }
    add_states();
    for (const auto& [old, is_per_row] : decoder_.others) {
      Type type = old->type;
      if (is_per_row) type.shape[0] = symbol(kRows);
      const std::string& name = old->as<op::Input>()->name;
      const Formula given = input(name, type);
      step_.others.emplace_back(name, type);
      copies_[old->id] = is_per_row ? leaf(old->type, given.unsqueeze({1}), Level::Row)
                                    : leaf(old->type, given, Level::Shared);
    }
    if (const Value old = decoder_.table_switch)
      copies_[old->id] = leaf(old->type, field(Field::TableConditions) > 0);
    const Formula ids = field(Field::Ids);
    const Value unseen = b_.take(ring_.squeeze({1}), 0, (-1 - ids).max(0));
    copies_[decoder_.token->id] =
        leaf(decoder_.token->type, (ids < 0).choose(unseen, ids).as(DType::I64));
  }

  void add_states() {
    const PackedSequences sequences{field(Field::Offsets), field(Field::SequenceOf),
                                    field(Field::OldSlots), field(Field::NewSlots)};
    for (const StateForm& form : find_state_forms(decoder_)) {
      const Value pool = states_.emplace_back(b_, form, sequences).tensor();
      step_.states.push_back({pool->dtype(), pool->dim(1).offset()});
      if (form.kind == StateForm::Recurrence)
        step_.stepwise_state = form.input->as<op::Input>()->name;
    }
  }

  /// The state that has a node as its input, or as its form's node. Null if there is none.
  StatePool* state_with(Value StateForm::* part, Value old, StateForm::Kind kind) {
    const auto found = std::ranges::find_if(states_, [&](const StatePool& state) {
      return state.form.*part == old && state.form.kind == kind;
    });
    return found == states_.end() ? nullptr : &*found;
  }

  /// Whether the copy of a node is made without that operand.
  bool ignores(Value old, size_t operand) {
    return KvWindow::ignores(old, operand) || (operand == 0 && contains(decoder_.caches, old)) ||
           (operand == op::LinearAttention::State &&
            state_with(&StateForm::node, old, StateForm::LinearAttention));
  }

  /// What no output needs is dropped first: the model's own KV cache inputs, for one, have no copy.
  std::vector<bool> find_needed() {
    std::vector<bool> is_needed(decoder_.graph.size());
    for (const Value root : joined(decoder_.caches, {decoder_.logits})) is_needed[root->id] = true;
    for (const StatePool& state : states_) is_needed[state.form.node->id] = true;
    for (size_t id = is_needed.size(); id-- > 0;) {
      const Value node = decoder_.graph.nodes()[id];
      for (size_t i = 0; is_needed[id] && i < node->inputs.size(); ++i) {
        if (!ignores(node, i)) is_needed[node->inputs[i]->id] = true;
      }
    }
    return is_needed;
  }

  /// Nodes are copied in their order, except that a window's entries come before its first reader.
  Value copy_of(Value old) {
    if (copies_[old->id]) return copies_[old->id];
    Values operands;
    for (const Value operand : old->inputs)
      operands.push_back(ignores(old, operands.size()) ? nullptr : copy_of(operand));
    if (const StatePool* window = state_with(&StateForm::input, old, StateForm::Window))
      copy_of(window->form.node);
    one_.origins = b_.origins = old->origins;
    within(decoder_.graph.origin_of(old), [&] {
      copies_[old->id] = copy(old, operands);
      packer_.pack(copies_[old->id], is_head_[old->id] ? Level::Sampled : Level::Shared);
    });
    return copies_[old->id];
  }

  Value for_each_token(Value old) { return packer_.at(copy_of(old), Level::Token); }

  Value read_state(Value input) {
    if (StatePool* state = state_with(&StateForm::input, input, StateForm::Window))
      return leaf(input->type, state->slide(for_each_token(state->form.node)));
    if (const StatePool* state = state_with(&StateForm::input, input, StateForm::Recurrence))
      return leaf(input->type, state->states_of_tokens());
    reject("the KV cache '{}' is also read apart from the new keys and values",
           input->as<op::Input>()->name);
  }

  /// Zeros stand for the rows of the last state, which nothing reads.
  Value attend_linearly(Value old, StatePool& state) {
    const LinearAttentionSizes sizes(old);
    const Values operands = mapped(sublist(old->inputs, 0, op::LinearAttention::State),
                                   [&](Value x) { return for_each_token(x); });
    return one_.concat(
        {one_.splat({old->dtype(), {sizes.state_rows(), sizes.width}}, 0),
         leaf({old->dtype(), {sizes.output_heads, sizes.width}}, state.attend(operands))},
        0);
  }

  Value copy(Value old, const Values& operands) {
    if (old->is<op::Input>()) return read_state(old);
    if (StatePool* state = state_with(&StateForm::node, old, StateForm::LinearAttention))
      return attend_linearly(old, *state);
    if (contains(decoder_.caches, old)) return extend(old, operands);
    if (const Value paged = old->is<op::Attention>() ? attend_in_pages(old, operands) : nullptr)
      return leaf(old->type, paged);
    if (const auto sum = old->is<op::Reduce>() ? uniform_integer(old) : std::nullopt)
      return window_.computed(*sum).as(old->dtype()).broadcast(KvWindow::padded(old->shape()));
    if (old->is<op::Gather>()) note_table(old);
    return window_.copy(old, operands);
  }

  Formula page_tables() const {
    return field(Field::Pages).reshape({symbol(kRuns), pages_in_window()});
  }

  /// The KV cache's update. In place of the model's Concat, it writes the new keys or values into
  /// their pages. It gives each token's window of the cache, which a paged attention does not need.
  Value extend(Value old, const Values& operands) {
    const int axis = axis_of(old);
    const Value entry = one_.concat(sublist(operands, 1, operands.size()), axis);
    packer_.pack(entry, Level::Shared);
    Value& pool = pools_.at(old);
    const Value rows = b_.reshape(packer_.at(entry, Level::Token), {symbol(kTokens), pool->dim(1)});
    pool = b_.add(op::Update{}, {pool, rows, field(Field::Slots).as(DType::I64)}, pool->type);

    // The window's padding repeats the last entry, as other slots may hold anything.
    const Shape shape = {symbol(kTokens), window_length()};
    const Formula key =
        Formula(b_, b_.line(shape, 1)).min(field(Field::Lengths).as(DType::I64).unsqueeze({1}) - 1);
    const Formula page(b_,
                       b_.gather(page_tables(), {op::Gather::kIndexed, op::Gather::kIndexed},
                                 {field(Field::RunOf).unsqueeze({1}), key / kPageTokens}, shape));
    const Formula entries(b_,
                          b_.take(pool, 0, page.as(DType::I64) * kPageTokens + key % kPageTokens));
    Shape others = entry_shape(old);
    others.erase(others.begin() + axis);
    return leaf({old->dtype(), KvWindow::padded(old->shape())},
                entries.reshape(joined(shape, others)).move_axis(1, axis + 1));
  }

  /// The keys, the values, and the tables `end` and `pages` of an op::PagedAttention.
  struct PagedOperands {
    Value k, v, end, pages;
  };

  /// Cross-attention has a page for each row.
  std::optional<PagedOperands> find_pages(Value old, const Values& operands) {
    const Values& in = old->inputs;
    const Value keys = cache_behind(in[1], decoder_.caches);
    const Value values = cache_behind(in[2], decoder_.caches);
    if (keys && values) {
      const auto in_pages = [&](Value cache, const Dim& size) -> Value {
        const Formula pool(b_, pools_.at(cache));
        return pool.reshape({symbol(kPoolPages), kPageTokens, floor_div(pool->dim(1), size), size})
            .transpose({0, 2, 1, 3});
      };
      const Value k = in_pages(keys, in[1]->dim(3)), v = in_pages(values, in[2]->dim(3));
      if (k->dim(1) != v->dim(1)) return std::nullopt;
      return PagedOperands{k, v, field(Field::Lengths), page_tables()};
    }
    if (packer_.level_of(operands[1]) != Level::Row ||
        packer_.level_of(operands[2]) != Level::Row ||
        in[1]->dim(2).mentions(symbol(kCachedTokens)))
      return std::nullopt;
    const auto of_rows = [&](int i) {
      return b_.squeeze(packer_.at(operands[i], Level::Row), {1});
    };
    return PagedOperands{
        of_rows(1), of_rows(2),
        Formula(b_, b_.size(in[1]->dim(2))).as(DType::I32).broadcast({symbol(kTokens)}),
        field(Field::RowOfRun).unsqueeze({1})};
  }

  /// Null, if the attention reads anything but pages.
  Value attend_in_pages(Value old, const Values& operands) {
    const bool has_one_query = old->dim(0) == 1 && old->dim(1) == 1;
    const bool has_fixed_heads = old->dim(2).is_constant() && old->inputs[1]->dim(1).is_constant();
    const auto paged = has_one_query && has_fixed_heads ? find_pages(old, operands) : std::nullopt;
    if (!paged) return nullptr;
    const auto of_tokens = [&](size_t i) {
      return b_.squeeze(packer_.at(operands[i], Level::Token), {1});
    };
    op::Attention attention = *old->attention();
    Values terms, old_terms, masks;
    size_t next = 3;
    for (const ScoreStep& step : std::exchange(attention.score_mod, {})) {
      if (step.takes_term() && is_certainly_zero(old->inputs[next++])) continue;
      attention.score_mod.push_back(step);
      if (!step.takes_term()) continue;
      old_terms.push_back(old->inputs[next - 1]);
      masks.push_back(without<op::Broadcast>(operands[next - 1]));
      terms.push_back(of_tokens(next - 1));
    }
    const bool skips_keys =
        !terms.empty() &&
        masks_are_zero_or_below(attention.score_mod, old_terms, -certain_gap(attention));
    const Value first = skips_keys ? first_visible_keys(masks, paged->end)
                                   : b_.splat({DType::I32, {symbol(kTokens)}}, 0);
    const Values tables = {field(Field::RunOf), first, paged->end,
                           field(Field::Runs).reshape({symbol(kRuns), 2}), paged->pages};
    const Value result = b_.add(op::PagedAttention{attention, step_.longest_run},
                                joined(joined({of_tokens(0), paged->k, paged->v}, terms), tables),
                                {old->dtype(), {symbol(kTokens), 1, old->dim(2), old->dim(3)}});
    return b_.unsqueeze(result, {1});
  }

  /// Under a sliding window, a kernel need not visit the keys before these. Where all are hidden,
  /// it visits all, and so gives the model's own answer.
  Value first_visible_keys(const Values& masks, Value end) {
    Formula is_hidden(b_, b_.scalar(DType::Bool, 0));
    for (const Value mask : masks)
      is_hidden = is_hidden | !Formula(b_, packer_.at(mask, Level::Token)).equals(0);
    const Formula key = Formula(b_, b_.line(is_hidden->shape(), 4)).as(DType::I32);
    const Formula first = is_hidden.choose(INT32_MAX, key).fold(Reducer::Min, {1, 2, 3, 4});
    return (first < end).choose(first, 0);
  }

  /// A table of positions limits the length of the sequence.
  void note_table(Value gather) {
    const Axes& sources = gather->as<op::Gather>()->sources;
    const auto axis = std::ranges::find(sources, op::Gather::kIndexed) - sources.begin();
    const auto last =
        gather->inputs.size() == 2 ? uniform_integer(gather->inputs[1]) : std::nullopt;
    if (last && last->mentions(symbol(kCachedTokens))) {
      step_.checks.push_back(
          {Check::AtMost, *last + 1, gather->inputs[0]->shape()[axis],
           decoder_.graph.origin_of(gather) + ": each position must be in its table"});
    }
  }

  const Decoder& decoder_;
  DecoderStep& step_;
  Builder b_;
  Formula words_, ring_;
  Packer packer_;
  Graph for_one_token_;
  Builder one_{for_one_token_};
  KvWindow window_;
  std::vector<bool> is_head_;
  std::vector<StatePool> states_;
  Values copies_;                 ///< Of the decoder's nodes, in the graph for one token.
  std::map<Value, Value> pools_;  ///< For each of the decoder's caches.
};

}  // namespace

Dim start_of(Field field) {
  const auto before = static_cast<Field>(static_cast<int>(field) - 1);
  return field == Field::SampledRows ? 0 : start_of(before) + length_of(before);
}

Dim pages_in_window() { return ceil_div(window_length(), kPageTokens); }

DecoderStep::DecoderStep(const Decoder& decoder, const CompileOptions& options) {
  longest_run = longest_run_for(decoder, options);
  graph.origins = decoder.graph.origins;
  DecoderStepBuilder(decoder, options.passes, *this).run();
  graph.remove_dead_nodes();
  verify(graph);
  graph = simplify(graph, options.passes);
  gathers_cache = std::ranges::any_of(graph.nodes(), [](Value node) {
    return node->is<op::Gather>() && node->inputs[0]->is<op::Update>();
  });
}

}  // namespace kiln::generate
