#pragma once

#include <map>
#include <mutex>
#include <optional>

#include "support/files.h"

namespace kiln {

/// Bytes by name, for threads to share.
class BlobStore {
 public:
  using Blobs = std::map<std::string, Bytes>;

  explicit BlobStore(Blobs blobs = {}) : blobs_(std::move(blobs)) {}

  std::optional<Bytes> find(const std::string& name) const {
    const std::scoped_lock lock(mutex_);
    const auto found = blobs_.find(name);
    return found == blobs_.end() ? std::nullopt : std::optional(found->second);
  }

  void add(const std::string& name, const Bytes& bytes) {
    const std::scoped_lock lock(mutex_);
    blobs_.insert_or_assign(name, bytes);
  }

  Blobs all() const {
    const std::scoped_lock lock(mutex_);
    return blobs_;
  }

 private:
  mutable std::mutex mutex_;
  Blobs blobs_;
};

}  // namespace kiln
