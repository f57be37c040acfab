#pragma once

#include <atomic>

#include "generate/sizes.h"
#include "generate/step.h"
#include "targets/backend.h"

namespace kiln::generate {

/// How much memory a generator's KV cache may take, and has taken. Any thread may ask.
///
/// With a memory limit, that is a share of what the limit leaves. Otherwise all the generators of
/// the process on one device keep to a share of what would be free there without their KV caches.
class CacheAllowance {
 public:
  CacheAllowance(const Backend& backend, int device) : backend_(backend), device_(device) {}
  ~CacheAllowance() { give_back(); }
  CacheAllowance(const CacheAllowance&) = delete;
  CacheAllowance& operator=(const CacheAllowance&) = delete;

  /// The most bytes, if no other generator held any.
  int64_t most() const;
  int64_t held() const { return held_; }
  int64_t held_by_others() const;
  int device() const { return device_; }

  /// Holds as many whole `units` as it may, up to that number in all, and returns their number.
  /// It goes on holding the bytes `beside` them.
  int64_t hold(int64_t units, int64_t unit_bytes, int64_t beside);
  void give_back(int64_t but_for = 0);

 private:
  const Backend& backend_;
  int device_;
  std::atomic<int64_t> held_ = 0;
};

/// The pages of the KV cache on the device, with a tensor for each layer's keys and one for its
/// values, and beside them the slots of any states, with a tensor for each state.
class KvCache {
 public:
  KvCache(const StepInterface& step, Backend& backend, CacheAllowance& allowance);
  ~KvCache() { allowance_.give_back(); }
  KvCache(const KvCache&) = delete;
  KvCache& operator=(const KvCache&) = delete;

  static int64_t bytes_of(CacheUnit unit, const StepInterface& step);

  int64_t count(CacheUnit unit) const { return (unit == CacheUnit::Page ? pages_ : states_).count; }
  /// The caches, as [pages * kPageTokens, width], and then the states, as [slots, width].
  std::vector<Tensor> tensors() const;

  /// As far as the memory allows. It keeps what they hold, and waits for the session.
  void grow_to(CacheUnit unit, int64_t count, Session& session);
  void copy_page(int32_t from, int32_t to, Session& session) const;

 private:
  /// The tensors of one kind of unit.
  struct Pool {
    std::vector<StepInterface::Cache> types;
    int64_t unit_rows, unit_bytes;
    int64_t count = 0;
    std::vector<Tensor> tensors = {};
  };

  Backend& backend_;
  CacheAllowance& allowance_;
  Pool pages_, states_;
};

/// Some rows of a tensor, wherever it lies.
Tensor rows_of(const Tensor& tensor, int64_t first, int64_t count);

}  // namespace kiln::generate
