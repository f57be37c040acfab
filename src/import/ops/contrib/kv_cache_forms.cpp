#include "import/ops/contrib/kv_cache_forms.h"

#include "import/ops/quant/bit_fields.h"
#include "import/ops/quant/quantize_linear.h"

namespace kiln {
namespace {

/// A 4-bit value is stored with this added.
constexpr int kNibbleOffset = 8;

}  // namespace

CacheQuantiser::CacheQuantiser(NodeContext& n, std::string_view mode, int scale)
    : n_(n), has_nibbles_(n.integer("kv_cache_bit_width", 0) == 4) {
  const int64_t bits = n.integer("kv_cache_bit_width", 0);
  if (bits != 0 && bits != 4 && bits != 8)
    reject("'kv_cache_bit_width' must be 4 or 8, found {}", bits);
  const std::string how = n.choice(mode, {"NONE", "PER_TENSOR", "PER_CHANNEL"});
  if (how != "NONE") scales_ = how == "PER_TENSOR" ? n.scalar_input(scale) : n[scale];
}

Formula CacheQuantiser::scales_for(Value entries) const {
  const Formula scales = n_(scales_).as(DType::F32);
  if (scales->rank() == 0) return scales;
  return arranged(n_, scales, {1, entries->dim(1), 1, entries->dim(3)},
                  "there must be a scale for each channel of each head");
}

Value CacheQuantiser::encode(Value entries, Value past) const {
  if (!scales_) return entries;
  if (!past) reject("a quantised cache needs a past, which gives its type");
  const DType dtype = past->dtype();
  if (has_nibbles_ ? dtype != DType::U8 : dtype != DType::I8 && dtype != DType::F8E4M3FN)
    reject("a quantised cache must be int8 or FP8, or uint8 in 4 bits, found {}", dtype);
  const Formula scaled = n_(entries).as(DType::F32) / scales_for(entries);
  if (!has_nibbles_) return quantised(scaled, n_(n_.scalar(dtype, 0)));
  const Formula codes = quantised(scaled, n_(n_.scalar(DType::U4, kNibbleOffset)));
  const Dim bytes = n_.divide_evenly(entries->dim(3), 2, "a head must fill whole bytes");
  return regrouped(n_, codes, 4, 8, bytes).as(dtype);
}

Value CacheQuantiser::decode(Value stored, DType dtype) const {
  if (!scales_) return stored;
  const Formula values = has_nibbles_ ? unpacked(n_, n_(stored), 4) - kNibbleOffset : n_(stored);
  return (values.as(DType::F32) * scales_for(values)).as(dtype);
}

WindowedCache::WindowedCache(NodeContext& n, const Dim& capacity, const Dim& new_entries,
                             const Formula& before, const Formula& after)
    : n_(n), capacity_(capacity), entries_(capacity + new_entries), before_(before), after_(after) {
  const int64_t window = n.integer("local_window_size", -1);
  if (window < 1) reject("'sliding_window_cache' needs a positive 'local_window_size'");
  n.require(Check::AtMost, window, capacity, "the window must fit the capacity of the cache");
  dropped_at_once_ = maximum(capacity - window + 1, 1);
}

Formula WindowedCache::first_position(const Formula& tokens) const {
  return ((tokens - capacity_).max(0) + (dropped_at_once_ - 1)) / dropped_at_once_ *
         dropped_at_once_;
}

Formula WindowedCache::rows_along(int axis, const Dim& count) const {
  return n_.along({count}, 0).placed(axis, before_->rank());
}

Formula WindowedCache::holds_token(int axis) const {
  const Formula row = rows_along(axis, entries_);
  return (row >= capacity_) | (row + first_position(before_) < before_);
}

Value WindowedCache::positions() const {
  const Formula row = rows_along(3, entries_);
  const Formula start = (row < capacity_).choose(first_position(before_), before_ - capacity_);
  return holds_token(3).choose(start + row, before_ + entries_);
}

Value WindowedCache::columns_of(Value bias) const {
  const Formula columns = n_(positions()).min(bias->dim(3) - 1);
  const Dim batch = columns->dim(0);
  return n_.gather(n_.broadcast(bias, {batch, bias->dim(1), bias->dim(2), bias->dim(3)}),
                   {0, 1, 2, op::Gather::kIndexed}, {columns},
                   {batch, bias->dim(1), bias->dim(2), entries_});
}

Value WindowedCache::without_stale(Value all) const { return holds_token(2).choose(all, 0); }

Value WindowedCache::present(Value all) const {
  const Formula position = first_position(after_) + rows_along(2, capacity_);
  const Formula source =
      (position < before_)
          .choose(position - first_position(before_), position - before_ + capacity_);
  // The rows after the last token read one more entry, of zeros.
  return n_.gather(n_.pad(all, 2, entries_ + 1, 0), {0, 1, op::Gather::kIndexed, 3},
                   {(position < after_).choose(source.min(entries_), entries_)},
                   {all->dim(0), all->dim(1), capacity_, all->dim(3)});
}

}  // namespace kiln
