#include "generate/kv_cache.h"

#include <mutex>
#include <utility>

#include "generate/sizes.h"
#include "support/machine.h"

namespace kiln::generate {
namespace {

/// The rest is for the activations. On the host it is also for every other process.
constexpr double kShareOfLimit = 0.85, kShareOfGpu = 0.85, kShareOfHost = 0.5;

/// What the KV caches of the process hold on each device. It is never destroyed, as a generator may
/// outlive it.
struct Holdings {
  std::recursive_mutex mutex;
  std::map<int, int64_t> bytes;
};

Holdings& holdings() {
  static auto* const all = new Holdings;
  return *all;
}

}  // namespace

int64_t CacheAllowance::most() const {
  const auto part = [](double share, int64_t bytes) {
    return static_cast<int64_t>(share * static_cast<double>(bytes));
  };
  const std::scoped_lock lock(holdings().mutex);
  const std::optional<int64_t> on_gpu = backend_.free_bytes(), room = backend_.budget.room();
  const int64_t free = (on_gpu ? *on_gpu : available_bytes()) + holdings().bytes[device_];
  if (room) return part(kShareOfLimit, std::min(*room + held_, free));
  return part(on_gpu ? kShareOfGpu : kShareOfHost, free);
}

int64_t CacheAllowance::held_by_others() const {
  const std::scoped_lock lock(holdings().mutex);
  return backend_.budget.room() ? 0 : holdings().bytes[device_] - held_;
}

int64_t CacheAllowance::hold(int64_t units, int64_t unit_bytes) {
  const std::scoped_lock lock(holdings().mutex);
  units = std::max(std::min(units, (most() - held_by_others()) / unit_bytes), held_ / unit_bytes);
  holdings().bytes[device_] += units * unit_bytes - held_;
  held_ = units * unit_bytes;
  return units;
}

void CacheAllowance::give_back(int64_t but_for) {
  const std::scoped_lock lock(holdings().mutex);
  holdings().bytes[device_] -= held_.exchange(but_for) - but_for;
}

int64_t KvCache::page_bytes(const std::vector<StepInterface::Cache>& caches) {
  int64_t bytes = 0;
  for (const auto& [dtype, width] : caches) bytes += kPageTokens * width * size_of(dtype);
  return std::max<int64_t>(bytes, 1);
}

void KvCache::grow_to(int64_t pages, Session& session) {
  const int64_t bytes = page_bytes(caches_), tensors = std::ssize(caches_);
  // While it grows, one of its tensors is there twice.
  if (const auto room = backend_.budget.room())
    pages = std::min(pages, pages_ + (*room - pages_ * bytes / tensors) / bytes);
  pages = allowance_.hold(pages, bytes);
  if (pages <= pages_) return;
  tensors_.resize(caches_.size());
  const int64_t old_slots = pages_ * kPageTokens, slots = pages * kPageTokens;
  try {
    for (size_t i = 0; i < caches_.size(); ++i) {
      const Tensor larger = backend_.allocate(caches_[i].dtype, {slots, caches_[i].width});
      if (old_slots > 0) session.copy(rows_of(larger, 0, old_slots), tensors_[i]);
      // The host's memory counts as taken only once it has been written.
      session.clear(rows_of(larger, old_slots, slots - old_slots));
      const Tensor smaller = std::exchange(tensors_[i], larger);
      if (old_slots > 0) session.wait();
    }
    pages_ = pages;
  } catch (...) {
    for (Tensor& tensor : tensors_) tensor = rows_of(tensor, 0, old_slots);
    allowance_.give_back(pages_ * bytes);
    throw;
  }
}

void KvCache::copy_page(int32_t from, int32_t to, Session& session) const {
  for (const Tensor& pool : tensors_) {
    session.copy(rows_of(pool, to * kPageTokens, kPageTokens),
                 rows_of(pool, from * kPageTokens, kPageTokens));
  }
}

Tensor rows_of(const Tensor& tensor, int64_t first, int64_t count) {
  Extents shape = tensor.shape();
  const int64_t start = first * strides_of(shape)[0] * size_of(tensor.dtype());
  shape[0] = count;
  return Tensor::at(tensor.bytes().data() + start, tensor.device(), tensor.dtype(), shape,
                    tensor.owner());
}

}  // namespace kiln::generate
