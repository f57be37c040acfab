#pragma once

#include <cstddef>
#include <cstdint>
#include <map>

namespace kiln {

/// A small map that forgets the entry used longest ago.
template <class Key, class Value>
class LruCache {
 public:
  explicit LruCache(size_t capacity) : capacity_(capacity) {}

  /// The value for `key`, from `make()` if there is none. It stays put until it is forgotten.
  template <class Make>
  Value& get(const Key& key, const Make& make) {
    auto found = entries_.find(key);
    if (found == entries_.end()) {
      Value value = make();
      while (is_full()) forget_oldest();
      found = entries_.emplace(key, Entry{std::move(value), 0}).first;
    }
    found->second.last_use = ++clock_;
    return found->second.value;
  }

  bool is_full() const { return entries_.size() >= capacity_; }
  /// Takes effect with the next new entry.
  void set_capacity(size_t capacity) { capacity_ = capacity; }
  void clear() { entries_.clear(); }

 private:
  struct Entry {
    Value value;
    uint64_t last_use;
  };

  void forget_oldest() {
    auto oldest = entries_.begin();
    for (auto entry = entries_.begin(); entry != entries_.end(); ++entry) {
      if (entry->second.last_use < oldest->second.last_use) oldest = entry;
    }
    entries_.erase(oldest);
  }

  size_t capacity_;
  uint64_t clock_ = 0;
  std::map<Key, Entry> entries_;
};

}  // namespace kiln
