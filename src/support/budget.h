#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <utility>

#include "support/error.h"

namespace kiln {

struct OverBudget : SystemError {
  using SystemError::SystemError;
};

/// Counts the memory of one program, and holds it to a limit. Copies and threads share the count.
class Budget {
  struct Account;

 public:
  /// Bytes that count for as long as this lives, which may be longer than the budget does.
  class Charge {
   public:
    Charge() = default;
    Charge(Charge&& other) noexcept { *this = std::move(other); }
    Charge& operator=(Charge&& other) noexcept;
    ~Charge();

   private:
    friend class Budget;

    std::shared_ptr<Account> account_;
    int64_t bytes_ = 0;
  };

  Budget(std::optional<int64_t> limit = {});

  /// These three come before the memory is taken, and throw OverBudget with the size needed.
  [[nodiscard]] Charge charge(int64_t bytes) const;
  void add_to(Charge& charge, int64_t bytes) const;
  void require_room(int64_t bytes) const;

  /// What may still be charged, if there is a limit.
  std::optional<int64_t> room() const;
  int64_t peak_bytes() const;

 private:
  std::shared_ptr<Account> account_;
};

}  // namespace kiln
