#pragma once

#include <atomic>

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
  int64_t hold(int64_t units, int64_t unit_bytes);
  void give_back(int64_t but_for = 0);

 private:
  const Backend& backend_;
  int device_;
  std::atomic<int64_t> held_ = 0;
};

/// The pages of the KV cache on the device: a tensor for each layer's keys, and one for its values.
class KvCache {
 public:
  KvCache(std::vector<StepInterface::Cache> caches, Backend& backend, CacheAllowance& allowance)
      : caches_(std::move(caches)), backend_(backend), allowance_(allowance) {}
  ~KvCache() { allowance_.give_back(); }
  KvCache(const KvCache&) = delete;
  KvCache& operator=(const KvCache&) = delete;

  static int64_t page_bytes(const std::vector<StepInterface::Cache>& caches);

  int64_t pages() const { return pages_; }
  /// Each is [pages * kPageTokens, width].
  const std::vector<Tensor>& tensors() const { return tensors_; }

  /// As far as the memory allows. It keeps what the pages hold, and waits for the session.
  void grow_to(int64_t pages, Session& session);
  void copy_page(int32_t from, int32_t to, Session& session) const;

 private:
  std::vector<StepInterface::Cache> caches_;
  Backend& backend_;
  CacheAllowance& allowance_;
  std::vector<Tensor> tensors_;
  int64_t pages_ = 0;
};

/// Some rows of a tensor, wherever it lies.
Tensor rows_of(const Tensor& tensor, int64_t first, int64_t count);

}  // namespace kiln::generate
