#pragma once

#include <compare>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "support/formatter.h"

namespace kiln {

struct Atom;
using AtomPtr = std::shared_ptr<const Atom>;

/// The value of each size symbol, by its number.
using SizeValues = std::span<const int64_t>;

/// An integer known as a polynomial over atoms, kept in one canonical form so that == compares
/// meaning. It serves both as a tensor's dimension and as a kernel's index expression.
class Dim {
 public:
  struct Term {
    int64_t coefficient;
    std::vector<AtomPtr> factors;  ///< Greatest first, never empty.
  };

  Dim(int64_t value = 0) : offset_(value) {}
  explicit Dim(Term term);
  explicit Dim(const AtomPtr& atom) : Dim(Term{1, {atom}}) {}

  /// A size that is bound at run time, and may be zero.
  static Dim size(int id);
  /// A number that is bound like a size, and may be negative.
  static Dim signed_size(int id);
  /// A size that a run computes on the device, and that is at most `bound`. See op::SegmentIds.
  ///
  /// It evaluates to its bound until the sizes have a value for `id` that is not negative. So the
  /// host lays out buffers and grids without waiting for it.
  static Dim device_size(int id, const Dim& bound);
  /// A kernel's variable in [0, extent).
  static Dim index(int id, const Dim& extent);

  std::span<const Term> terms() const;
  int64_t offset() const { return offset_; }

  bool is_constant() const { return !terms_; }
  std::optional<int64_t> constant() const;
  /// The atom, if this is nothing more than one.
  const Atom* atom() const;

  /// Work on a kernel's variables can take interned atoms for symbols, as those hold no variable.
  enum class Interned : uint8_t { Enter, Skip };
  using Replacement = std::function<std::optional<Dim>(const AtomPtr&)>;

  /// Whether any atom, at any depth, passes `test`.
  bool mentions(const std::function<bool(const Atom&)>& test, Interned = Interned::Enter) const;
  bool mentions(const Dim& single_atom) const;

  /// Replaces the atoms for which `replacement` has an answer, and simplifies.
  Dim substitute(const Replacement& replacement, Interned = Interned::Enter) const;
  Dim substitute(const Dim& single_atom, const Dim& replacement) const;

  int64_t evaluate(SizeValues sizes) const;
  int64_t with_every_symbol_at(int64_t value) const;

  /// Spells the polynomial, leaving its atoms to `spell`.
  std::string format(const std::function<std::string(const AtomPtr&)>& spell) const;
  /// Sizes go by their `labels`, or else by their numbers. Interned atoms go by their hashes.
  std::string to_string(std::span<const std::string> labels = {}) const;
  uint64_t hash() const;

  friend Dim operator+(const Dim& a, const Dim& b);
  friend Dim sum_of(std::span<const Dim> dims);
  friend Dim operator*(const Dim& a, const Dim& b);
  friend Dim operator-(const Dim& a) { return a * -1; }
  friend Dim operator-(const Dim& a, const Dim& b) { return a + -b; }
  Dim& operator+=(const Dim& other) { return *this = *this + other; }
  Dim& operator*=(const Dim& other) { return *this = *this * other; }

  /// An order of spellings, for containers. To compare values, see is_nonnegative().
  friend std::strong_ordering compare(const Dim& a, const Dim& b);
  friend bool operator==(const Dim& a, const Dim& b) { return std::is_eq(compare(a, b)); }

 private:
  Dim(std::vector<Term> terms, int64_t offset);

  int64_t offset_ = 0;
  std::shared_ptr<const std::vector<Term>> terms_;  // Greatest first; null for a constant.
};

/// What a polynomial cannot take apart: a symbol, or an operation on `left` and `right`.
///
/// A layer's size may mention the last layer's several times, so that spelled out it would grow
/// exponentially. A large atom without a kernel's variable is therefore interned: equal ones are
/// one object, which a traversal visits once and a kernel receives as a number.
struct Atom {
  enum Kind : uint8_t { Size, Index, Quotient, Remainder, Min, Max };

  Kind kind;
  int id = 0;
  Dim left, right;  ///< An index keeps its extent in `left`, and a device size its bound.
  bool nonnegative = true;

  // make_atom() fills these in.
  uint64_t hash = 0;
  int weight = 1;  ///< How many atoms spell it, with each interned one counted as one.
  int height = 1;  ///< How deep they are nested.
  bool has_index = false, has_device_size = false;
  int64_t serial = 0;  ///< Only an interned atom has one, and no other ever has the same.

  bool is_symbol() const { return kind == Size || kind == Index; }
  bool is_device_size() const { return kind == Size && has_device_size; }
  bool is_interned() const { return serial != 0; }
};

/// The atom as it is, with nothing simplified.
Dim make_atom(Atom atom);

/// The same operation on other operands, simplified.
Dim with_operands(const AtomPtr& atom, const Dim& left, const Dim& right);

/// A tensor's size as one interned atom if it is a long sum, so that products of sizes stay short.
Dim condensed(const Dim& size);

std::strong_ordering compare(const Atom& a, const Atom& b);

/// Sorts the terms once, where repeated addition would do so for each of `dims`.
Dim sum_of(std::span<const Dim> dims);

inline std::string to_string(const Dim& dim) { return dim.to_string(); }

// These simplify as far as the ranges of the symbols allow. Division rounds down.
Dim floor_div(const Dim& a, const Dim& b);
Dim ceil_div(const Dim& a, const Dim& b);
Dim remainder(const Dim& a, const Dim& b);
Dim minimum(const Dim& a, const Dim& b);
Dim maximum(const Dim& a, const Dim& b);

/// 1 where a < b, and otherwise 0.
Dim indicate_less(const Dim& a, const Dim& b);

/// a / b, if b divides a whatever the symbols are.
std::optional<Dim> exact_div(const Dim& a, const Dim& b);

/// Spells a % b as a - b * (a / b). Its range is lost, but the pieces of a split index can cancel.
Dim expand_remainders(const Dim& dim);

/// True only if it can be proved; false means no or unknown.
bool is_nonnegative(const Dim& dim);
inline bool is_less(const Dim& a, const Dim& b) { return is_nonnegative(b - a - 1); }
inline bool is_unequal(const Dim& a, const Dim& b) { return is_less(a, b) || is_less(b, a); }

/// Whether it is a constant from 1 to `most`.
inline bool is_fixed(const Dim& dim, int64_t most) {
  return dim.is_constant() && dim.offset() > 0 && dim.offset() <= most;
}

/// Whether only the device knows its value.
bool is_on_device(const Dim& dim);
/// Gives a device size its value.
void set_device_size(std::vector<int64_t>& sizes, const Dim& size, int64_t value);

/// Whether no coefficient exceeds 32 bits, so that one more operation cannot overflow.
bool is_modest(const Dim& dim);

}  // namespace kiln

template <>
struct fmt::formatter<kiln::Dim>
    : kiln::SpellingFormatter<const kiln::Dim&, std::string, kiln::to_string> {};
