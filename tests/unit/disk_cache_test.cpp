#include "support/disk_cache.h"

#include <gtest/gtest.h>
#include <unistd.h>

namespace kiln {
namespace {

TEST(DiskCache, ADamagedEntryIsAMiss) {
  const std::string name = "test-" + std::to_string(getpid());
  const DiskCache cache(name);
  EXPECT_EQ(cache.find("key"), std::nullopt);
  cache.store("key", "value");
  EXPECT_EQ(cache.find("key"), "value");
  const Path entry = *std::filesystem::directory_iterator(cache_folder() / name);
  for (const auto size : {std::filesystem::file_size(entry) - 1, uintmax_t{0}}) {
    std::filesystem::resize_file(entry, size);
    EXPECT_EQ(cache.find("key"), std::nullopt);
  }
  std::filesystem::remove_all(cache_folder() / name);
}

}  // namespace
}  // namespace kiln
