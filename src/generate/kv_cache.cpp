#include "generate/kv_cache.h"

#include <mutex>
#include <utility>

#include "support/algorithm.h"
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

int64_t CacheAllowance::hold(int64_t units, int64_t unit_bytes, int64_t beside) {
  const std::scoped_lock lock(holdings().mutex);
  units = std::max(std::min(units, (most() - held_by_others() - beside) / unit_bytes),
                   (held_ - beside) / unit_bytes);
  const int64_t bytes = beside + units * unit_bytes;
  holdings().bytes[device_] += bytes - held_.exchange(bytes);
  return units;
}

void CacheAllowance::give_back(int64_t but_for) {
  const std::scoped_lock lock(holdings().mutex);
  holdings().bytes[device_] -= held_.exchange(but_for) - but_for;
}

KvCache::KvCache(const StepInterface& step, Backend& backend, CacheAllowance& allowance)
    : backend_(backend),
      allowance_(allowance),
      pages_{step.caches, kPageTokens, bytes_of(CacheUnit::Page, step)},
      states_{step.states, 1, bytes_of(CacheUnit::StateSlot, step)} {}

// A model with nothing but states has pages too, which are empty.
int64_t KvCache::bytes_of(CacheUnit unit, const StepInterface& step) {
  const bool is_page = unit == CacheUnit::Page;
  int64_t bytes = 0;
  for (const auto& [dtype, width] : is_page ? step.caches : step.states)
    bytes += (is_page ? kPageTokens : 1) * width * size_of(dtype);
  return std::max<int64_t>(bytes, is_page || !step.states.empty() ? 1 : 0);
}

std::vector<Tensor> KvCache::tensors() const { return joined(pages_.tensors, states_.tensors); }

void KvCache::grow_to(CacheUnit unit, int64_t count, Session& session) {
  Pool& pool = unit == CacheUnit::Page ? pages_ : states_;
  const int64_t bytes = pool.unit_bytes, old_bytes = pool.count * bytes,
                beside = allowance_.held() - old_bytes;
  // While it grows, one of its tensors is there twice.
  if (const auto room = backend_.budget.room()) {
    const int64_t tensors = std::max<int64_t>(std::ssize(pool.types), 1);
    count = std::min(count, pool.count + (*room - old_bytes / tensors) / bytes);
  }
  count = allowance_.hold(count, bytes, beside);
  if (count <= pool.count) return;
  pool.tensors.resize(pool.types.size());
  const int64_t old_rows = pool.count * pool.unit_rows, rows = count * pool.unit_rows;
  try {
    for (size_t i = 0; i < pool.types.size(); ++i) {
      const Tensor larger = backend_.allocate(pool.types[i].dtype, {rows, pool.types[i].width});
      if (old_rows > 0) session.copy(rows_of(larger, 0, old_rows), pool.tensors[i]);
      // The host's memory counts as taken only once it has been written.
      session.clear(rows_of(larger, old_rows, rows - old_rows));
      const Tensor smaller = std::exchange(pool.tensors[i], larger);
      if (old_rows > 0) session.wait();
    }
    pool.count = count;
  } catch (...) {
    for (Tensor& tensor : pool.tensors) tensor = rows_of(tensor, 0, old_rows);
    allowance_.give_back(beside + old_bytes);
    throw;
  }
}

void KvCache::copy_page(int32_t from, int32_t to, Session& session) const {
  for (const Tensor& pool : pages_.tensors) {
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
