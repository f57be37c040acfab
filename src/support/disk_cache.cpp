#include "support/disk_cache.h"

#include <atomic>
#include <cstdlib>

#include "support/error.h"
#include "support/hash.h"
#include "support/log.h"

namespace kiln {

Path cache_folder() {
  for (const auto& [variable, below] : {std::pair("GRAPHKILN_CACHE_DIR", ""),
                                        {"XDG_CACHE_HOME", "/graphkiln"},
                                        {"HOME", "/.cache/graphkiln"}}) {
    const char* root = std::getenv(variable);
    if (root && *root) return std::string(root) + below;
  }
  return {};
}

DiskCache::DiskCache(std::string_view name)
    : folder_(cache_folder().empty() ? Path() : cache_folder() / name) {}

// An entry is the hash of its value, and then the value.
std::optional<std::string> DiskCache::find(std::string_view key) const {
  if (folder_.empty()) return std::nullopt;
  const std::string name = content_hash(key);
  try {
    const MappedFile file(folder_ / name);
    const std::string_view value = file.bytes().substr(std::min(name.size(), file.bytes().size()));
    if (file.bytes().starts_with(content_hash(value))) return std::string(value);
    return std::nullopt;
  } catch (const InputError&) {
    return std::nullopt;
  }
}

void DiskCache::store(std::string_view key, std::string_view value) const {
  if (folder_.empty()) return;
  try {
    std::error_code ignored;  // Writing will say what is wrong.
    std::filesystem::create_directories(folder_, ignored);
    write_file(folder_ / content_hash(key), {content_hash(value), value});
  } catch (const SystemError& error) {
    static std::atomic_flag has_warned;
    if (!has_warned.test_and_set())
      log(LogLevel::Warning, "{}; set GRAPHKILN_CACHE_DIR to keep compiled kernels", error.what());
  }
}

}  // namespace kiln
