#pragma once

#include <array>
#include <list>
#include <map>
#include <span>
#include <vector>

#include "generate/sizes.h"

namespace kiln::generate {

/// Who holds which page of the KV cache. It knows nothing of the device. The slots of states are
/// kept in the same way.
///
/// Pages are reference-counted. A full one can be published under its tokens and all those before
/// them, and it then outlives its holders, until it is the least recently used and is needed.
class PagePool {
 public:
  /// It takes the padding of a step, and is never handed out.
  static constexpr int32_t kSparePage = 0;
  /// Names the tokens of some published pages. A number is never used twice, and a page's key holds
  /// its tokens themselves, so unlike hashes, two prefixes cannot collide.
  using Prefix = uint64_t;
  static constexpr Prefix kEmptyPrefix = 0;
  /// Another start, for the keys that a model makes when its table condition holds.
  static constexpr Prefix kOtherEmptyPrefix = ~kEmptyPrefix;
  using PageTokens = std::span<const int64_t, kPageTokens>;

  int64_t size() const { return std::ssize(pages_); }
  int64_t unused() const { return std::ssize(unused_); }
  /// Those, and the published pages that nobody holds.
  int64_t available() const { return unused() + std::ssize(idle_); }
  int64_t held() const { return std::max<int64_t>(size() - 1, 0) - available(); }

  void grow_to(int64_t size);

  /// One must be available.
  int32_t take();
  void share(int32_t page);
  void release(int32_t page);
  bool is_shared(int32_t page) const { return pages_[page].holders > 1; }

  /// The published page with these tokens after `prefix`, which then takes them in.
  std::optional<int32_t> find(Prefix& prefix, PageTokens tokens) const;
  /// Publishes a held page, unless another has its place, and extends `prefix` by its tokens.
  void publish(int32_t page, Prefix& prefix, PageTokens tokens);

 private:
  using Key = std::pair<Prefix, std::array<int32_t, kPageTokens>>;
  using Published = std::map<Key, int32_t>;

  struct Page {
    int holders = 0;
    Prefix prefix = kEmptyPrefix;  ///< If it is published, the one that it ends.
    Published::iterator key;
    std::list<int32_t>::iterator place;  ///< Among the idle ones.
  };

  static Key key_of(Prefix prefix, PageTokens tokens);

  std::vector<Page> pages_;
  std::vector<int32_t> unused_;
  std::list<int32_t> idle_;  ///< The least recently used first.
  Published published_;
  Prefix last_prefix_ = kEmptyPrefix;
};

}  // namespace kiln::generate
