#include "generate/page_pool.h"

#include "support/error.h"

namespace kiln::generate {

PagePool::Key PagePool::key_of(Prefix prefix, PageTokens tokens) {
  Key key{prefix, {}};
  std::ranges::copy(tokens, key.second.begin());
  return key;
}

void PagePool::grow_to(int64_t size) {
  for (int64_t page = size - 1; page >= std::max<int64_t>(this->size(), kSparePage + 1); --page)
    unused_.push_back(static_cast<int32_t>(page));
  pages_.resize(std::max(size, this->size()));
}

int32_t PagePool::take() {
  ensure(available() > 0, "no page of the KV cache is available");
  const int32_t page = unused_.empty() ? idle_.front() : unused_.back();
  if (unused_.empty()) {
    idle_.pop_front();
    published_.erase(pages_[page].key);
  } else {
    unused_.pop_back();
  }
  pages_[page] = {.holders = 1};
  return page;
}

void PagePool::share(int32_t page) {
  if (pages_[page].holders++ == 0) idle_.erase(pages_[page].place);
}

void PagePool::release(int32_t page) {
  Page& own = pages_[page];
  ensure(own.holders > 0, "a page of the KV cache is released twice");
  if (--own.holders > 0) return;
  if (own.prefix == kEmptyPrefix) return unused_.push_back(page);
  own.place = idle_.insert(idle_.end(), page);
}

std::optional<int32_t> PagePool::find(Prefix& prefix, PageTokens tokens) const {
  const auto found = published_.find(key_of(prefix, tokens));
  if (found == published_.end()) return std::nullopt;
  prefix = pages_[found->second].prefix;
  return found->second;
}

void PagePool::publish(int32_t page, Prefix& prefix, PageTokens tokens) {
  const auto [key, is_new] = published_.try_emplace(key_of(prefix, tokens), page);
  if (is_new) {
    ensure(pages_[page].prefix == kEmptyPrefix, "a page of the KV cache is published twice");
    pages_[page].prefix = ++last_prefix_;
    pages_[page].key = key;
  }
  prefix = pages_[key->second].prefix;
}

}  // namespace kiln::generate
