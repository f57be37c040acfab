// com.microsoft's GroupQueryAttention: grouped-query attention (GQA) with a KV cache and RoPE.

#include <cmath>

#include "import/importer.h"
#include "import/ops/contrib/kv_cache_forms.h"
#include "import/ops/nn/attention_common.h"
#include "ir/decompose.h"

namespace kiln {
namespace {

using enum ScalarOp;

enum GqaInput : uint8_t {
  kQuery,
  kKey,
  kValue,
  kPastKey,
  kPastValue,
  kLengths,
  kTotal,
  kCos,
  kSin,
  kPositions,
  kBias,
  kSink,
  kKeyScale,
  kValueScale,
  kQueryNorm,
  kKeyNorm,
  kQueryLengths
};

class GroupQueryAttention {
 public:
  explicit GroupQueryAttention(NodeContext& n) : n_(n), total_(n.count(kTotal)) {
    if (n.has_input(kPastKey) != n.has_input(kPastValue))
      reject("past keys and past values must come together");
    unpack();
    const Dim length = q_->dim(2);
    // Generation keeps the whole past, whatever the model's own cache would.
    const bool is_windowed = n.flag("sliding_window_cache") && !n.flag(kPaddedOnTheLeft);
    if (!is_windowed || !n.has_input(kQueryLengths)) {
      n.require(Check::AtMost, length, total_,
                "the new tokens must be no more than 'total_sequence_length'");
    }
    is_first_prompt_ = n.cast(n.size(1 - indicate_less(length, total_)), DType::Bool);
    capacity_ = n.has_input(kPastKey) ? n.input(kPastKey, 4)->dim(2) : 0;

    // The lengths count the new tokens, less one. A first prompt has no past, whatever its padding.
    const Value lengths = for_each_sequence(kLengths);
    if (n.flag(kPaddedOnTheLeft)) {
      past_ = n.unsqueeze(n.size(capacity_), {0, 1, 2, 3});
      padding_ =
          n.unsqueeze(n.apply(Sub, {n.size(total_ - 1), n.cast(lengths, DType::I64)}), {1, 2, 3});
      return;
    }
    const Value last = n.bounded(lengths, maximum(total_ - 1, 0),
                                 "'seqlens_k' must be below 'total_sequence_length'");
    Value past = n.apply(Select, {is_first_prompt_, n.apply(Min, {last, 0.0}),
                                  n.apply(Sub, {last, n.size(length - 1)})});
    if (n.has_input(kQueryLengths)) {
      is_first_prompt_ = n.scalar(DType::Bool, 0);
      past = n(last) + 1 -
             n.bounded(for_each_sequence(kQueryLengths), length,
                       "'query_seqlens' must not exceed the new tokens");
    }
    past_ = n.bounded(n.unsqueeze(past, {1, 2, 3}), is_windowed ? total_ : capacity_,
                      "the past tokens must fit the capacity of the cache");
    last_ = n.unsqueeze(last, {1, 2, 3});
    if (is_windowed) window_.emplace(n, capacity_, length, n(past_), n(last_) + 1);
  }

  Outputs run() {
    // The values come first, so that their projection can store them even where norms follow it.
    auto [values, v] =
        extend_cache(kPastValue, v_, CacheQuantiser(n_, "v_quant_type", kValueScale));
    normalise_new();
    if (n_.flag("do_rotary")) rotate_new();
    n_.ignore("rotary_interleaved");
    for (const GqaInput unused : {kCos, kSin, kPositions}) n_.optional_input(unused);
    auto [keys, k] = extend_cache(kPastKey, k_, CacheQuantiser(n_, "k_quant_type", kKeyScale));
    Value bias = bias_for(k);

    // A sink is one more key, with that score and a value of zero.
    if (n_.integer("smooth_softmax", 0) == 1 || n_.has_input(kSink)) {
      const Dim visible = k->dim(2);
      const Value sink = n_.has_input(kSink) ? n_.reshape(n_.input(kSink), {q_->dim(1), 1, 1})
                                             : n_.scalar(bias->dtype(), 0);
      const auto over = [&](Value x, const Dim& count) {
        return n_.broadcast(x, {q_->dim(0), q_->dim(1), q_->dim(2), count});
      };
      bias = n_.concat({over(bias, visible), over(n_.cast(sink, bias->dtype()), 1)}, 3);
      k = n_.pad(k, 2, visible + 1, 0);
      v = n_.pad(v, 2, visible + 1, 0);
    }
    const Value result = n_.biased_attention(
        q_, k, v, bias, {scale_for(n_, q_), true, std::max(n_.real("softcap", 0), 0.0)});
    return Values{join_heads(n_, result), keys, values, exported_scores(result)};
  }

 private:
  Value for_each_sequence(GqaInput index) {
    return n_.conform(n_.reshape(n_.input(index), {n_.input(index)->type.count()}), {q_->dim(0)},
                      "there must be a length for each sequence");
  }

  void unpack() {
    const int64_t heads = head_count(n_, "num_heads"), groups = head_count(n_, "kv_num_heads");
    n_.divide_evenly(heads, groups, "the key and value heads must divide the query heads");
    if (n_.has_input(kKey)) {
      q_ = split_heads(n_, n_.input(kQuery, 3), heads);
      k_ = split_heads(n_, n_.input(kKey, 3), groups);
      v_ = split_heads(n_, n_.input(kValue, 3), groups);
      for (Value* x : {&k_, &v_})
        *x = n_.conform(*x, {q_->dim(0), groups, q_->dim(2), q_->dim(3)},
                        "keys and values must match the queries");
      return;
    }
    const Value packed = split_heads(n_, n_.input(kQuery, 3), Dim(heads) + Dim(groups) * 2);
    q_ = n_.slice(packed, 1, 0, heads);
    k_ = n_.slice(packed, 1, heads, groups);
    v_ = n_.slice(packed, 1, heads + groups, groups);
  }

  /// An RMS norm of each head of the queries and the keys, as Qwen3 has.
  void normalise_new() {
    const auto shared = static_cast<float>(n_.real("qk_norm_epsilon", 1e-6F));
    const auto normalised = [&](Value x, GqaInput index, std::string_view epsilon) -> Value {
      const op::Norm norm{{3}, n_.real(epsilon, shared), false};
      if (!n_.has_input(index)) return x;
      const Value scale = n_.conform(n_.input(index), {x->dim(3)},
                                     "a norm must have a weight for each element of a head");
      return (n_(n_.norm(n_.widen(x), norm)) * n_.widen(scale)).as(x->dtype());
    };
    if (n_.has_input(kQueryNorm) != n_.has_input(kKeyNorm))
      reject("the norms of the queries and of the keys must come together");
    q_ = normalised(q_, kQueryNorm, "q_norm_epsilon");
    k_ = normalised(k_, kKeyNorm, "k_norm_epsilon");
  }

  void rotate_new() {
    const Value steps = n_.iota({1, q_->dim(2)}, 1);
    Value positions = n_.apply(Add, {n_.squeeze(past_, {2, 3}), steps});
    if (padding_) {
      positions = n_.apply(Max, {n_.apply(Sub, {positions, n_.squeeze(padding_, {2, 3})}), 0.0});
    } else if (n_.has_input(kPositions)) {
      // A first prompt takes only the first entry, as its offset.
      const Value given = n_.cast(n_.input(kPositions, 2), DType::I64);
      n_.require(Check::AtMost, q_->dim(2), given->dim(1),
                 "there must be a position for every token");
      const Value offset = n_.take(n_.reshape(given, {given->type.count()}), 0, n_.size(0));
      positions = n_.apply(Select, {is_first_prompt_, n_.apply(Add, {offset, steps}),
                                    n_.slice(given, 1, 0, q_->dim(2))});
    }
    // The padding of a chunk may run past the end of the tables.
    if (n_.has_input(kQueryLengths) && last_)
      positions = (n_(steps) <= (n_(last_) - past_).squeeze({2, 3})).choose(positions, 0);
    const Value cos = rows_at(n_, n_.input(kCos, 2), positions),
                sin = rows_at(n_, n_.input(kSin, 2), positions);
    for (Value* x : {&q_, &k_}) *x = rotate(n_, *x, cos, sin, n_.flag("rotary_interleaved"));
  }

  /// The cache after this step, and the entries that attention reads.
  std::pair<Value, Value> extend_cache(GqaInput index, Value new_entries,
                                       const CacheQuantiser& quantiser) {
    Value all = quantiser.encode(new_entries, n_.optional_input(index));
    if (n_.has_input(index)) {
      Shape shape = all->shape();
      shape[2] = capacity_;
      all =
          n_.concat({n_.conform(n_.input(index), shape,
                                "the past must have the batch, heads and head size of what is new"),
                     all},
                    2);
    }
    const DType dtype = new_entries->dtype();
    if (window_)
      return {window_->present(all), window_->without_stale(quantiser.decode(all, dtype))};
    const Value cache = padding_ ? all : compacted(all);
    return {cache, quantiser.decode(n_.slice(cache, 2, 0, total_), dtype)};
  }

  /// Each sequence's past, then its new entries, then zeros. `all` has the whole capacity first.
  Value compacted(Value all) {
    const Dim length = q_->dim(2);
    Shape shape = all->shape();
    shape[2] = maximum(capacity_, total_);
    const Value slot = n_.iota({shape[2], 1}, 0), beyond_past = n_.apply(Sub, {slot, past_});
    const Value among_new =
        n_.apply(Add, {n_.apply(Min, {beyond_past, n_.size(length)}), n_.size(capacity_)});
    const Value source = n_.apply(Select, {n_.apply(Less, {slot, past_}), slot, among_new});
    return n_.gather(n_.pad(all, 2, capacity_ + length + 1, 0), {0, 1, op::Gather::kIndexed, 3},
                     {source}, shape);
  }

  Value bias_for(Value k) {
    ScoreBias bias(n_, q_, k);
    if (n_.has_input(kBias)) {
      const Value given = n_.input(kBias, 4);
      n_.require(Check::AtMost, total_, given->dim(3), "the attention bias must cover every key");
      bias.add(window_ ? window_->columns_of(given) : n_.slice(given, 3, 0, total_));
    }
    const Value key = window_ ? window_->positions() : bias.key();
    const bool is_causal = n_.flag("causal", true);
    // Without a causal mask, a query sees all of its sequence, and none of the padding after that.
    const Value last_seen = is_causal ? bias.query(past_) : last_ ? last_ : n_.size(total_ - 1);
    bias.hide(n_.apply(LessEqual, {key, last_seen}), -HUGE_VAL);
    if (padding_) bias.hide(n_.apply(LessEqual, {padding_, bias.key()}), -HUGE_VAL);
    const int64_t window = n_.integer("local_window_size", -1);
    if (window == 0) reject("'local_window_size' must be positive, or -1 for none");
    if (window > 0 && !is_causal) reject("'local_window_size' needs 'causal'");
    if (window > 0)
      bias.hide(n_.apply(Less, {n_.apply(Sub, {bias.query(past_), key}), n_.size(window)}),
                -HUGE_VAL);
    return bias.value();
  }

  Value exported_scores(Value attention) {
    const int64_t mode = n_.integer("qk_output", 0);
    if (mode == 0 || !n_.wants_output(3)) return nullptr;
    if (window_) reject("'qk_output' is not supported with 'sliding_window_cache'");
    const AttentionSteps steps =
        decompose_attention(n_, *attention->as<op::Attention>(), attention->inputs);
    return n_.cast(n_.slice(mode == 1 ? steps.logits : steps.weights, 3, 0, total_),
                   attention->dtype());
  }

  NodeContext& n_;
  Dim total_, capacity_;
  Value q_ = nullptr, k_ = nullptr, v_ = nullptr;
  Value is_first_prompt_ = nullptr;
  /// The tokens before the new ones, and any padding before those, as [B, 1, 1, 1].
  Value past_ = nullptr, padding_ = nullptr;
  Value last_ = nullptr;  ///< The position of the last token, likewise. Null with `padding_`.
  std::optional<WindowedCache> window_;
};

const Registration kGroupQueryAttentionOperators([](Domains& to) {
  to.microsoft.add("GroupQueryAttention", 1,
                   [](NodeContext& n) { return GroupQueryAttention(n).run(); });
});

}  // namespace
}  // namespace kiln
