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

TEST(DiskCache, TheEntriesUsedLongestAgoMakeRoom) {
  const std::string name = "test-" + std::to_string(getpid());
  const DiskCache cache(name);
  for (const char* key : {"a", "b", "c"}) cache.store(key, std::string(400'000, *key));
  for (const auto& entry : std::filesystem::directory_iterator(cache_folder() / name))
    std::filesystem::last_write_time(entry, entry.last_write_time() - std::chrono::hours(1));
  EXPECT_TRUE(cache.find("a") && cache.find("c"));
  setenv("GRAPHKILN_CACHE_MB", "1", 1);
  cache.shrink_to_limit();
  unsetenv("GRAPHKILN_CACHE_MB");
  EXPECT_TRUE(cache.find("a") && !cache.find("b") && cache.find("c"));
  std::filesystem::remove_all(cache_folder() / name);
}

}  // namespace
}  // namespace kiln
