#pragma once

#include <optional>
#include <string>

#include "support/files.h"

namespace kiln {

/// GRAPHKILN_CACHE_DIR, or else "graphkiln" in the user's cache folder. Empty if there is no home.
Path cache_folder();

/// Values by key, in files that any number of processes may share. A damaged entry, or a folder
/// that cannot be written, costs only a warning.
class DiskCache {
 public:
  explicit DiskCache(std::string_view name);

  std::optional<std::string> find(std::string_view key) const;
  void store(std::string_view key, std::string_view value) const;
  /// Removes the entries used longest ago, down to GRAPHKILN_CACHE_MB.
  void shrink_to_limit() const;

 private:
  Path folder_;
};

}  // namespace kiln
