#include "support/budget.h"

#include <atomic>
#include <utility>

namespace kiln {

struct Budget::Account {
  const int64_t limit;
  std::atomic<int64_t> used = 0, peak = 0;

  void require_room(int64_t bytes, int64_t beside) const {
    if (bytes <= limit - beside) return;
    throw OverBudget(fmt::format("out of memory: the program needs {} bytes, and its limit is {}",
                                 static_cast<uint64_t>(beside) + bytes, limit));
  }
};

Budget::Charge& Budget::Charge::operator=(Charge&& other) noexcept {
  std::swap(account_, other.account_);
  std::swap(bytes_, other.bytes_);
  return *this;
}

Budget::Charge::~Charge() {
  if (account_) account_->used -= bytes_;
}

Budget::Budget(std::optional<int64_t> limit)
    : account_(std::make_shared<Account>(limit.value_or(INT64_MAX))) {}

Budget::Charge Budget::charge(int64_t bytes) const {
  Charge charge;
  add_to(charge, bytes);
  return charge;
}

void Budget::add_to(Charge& charge, int64_t bytes) const {
  int64_t used = account_->used;
  do {
    account_->require_room(bytes, used);
  } while (!account_->used.compare_exchange_weak(used, used + bytes));
  if (!charge.account_) charge.account_ = account_;
  charge.bytes_ += bytes;
  int64_t peak = account_->peak;
  while (used + bytes > peak && !account_->peak.compare_exchange_weak(peak, used + bytes)) {
  }
}

void Budget::require_room(int64_t bytes) const { account_->require_room(bytes, account_->used); }

std::optional<int64_t> Budget::room() const {
  if (account_->limit == INT64_MAX) return std::nullopt;
  return account_->limit - account_->used;
}

int64_t Budget::peak_bytes() const { return account_->peak; }

}  // namespace kiln
