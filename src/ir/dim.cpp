// The polynomial ring. Division and inequalities are in dim_ranges.cpp.

#include "ir/dim.h"

#include <algorithm>
#include <array>
#include <unordered_map>
#include <unordered_set>

#include "support/arithmetic.h"
#include "support/hash.h"

namespace kiln {
namespace {

/// By degree and then by factors. Multiplying keeps this order, which long division relies on.
std::strong_ordering compare_factors(const Dim::Term& a, const Dim::Term& b) {
  if (a.factors.size() != b.factors.size()) return a.factors.size() <=> b.factors.size();
  for (size_t i = 0; i < a.factors.size(); ++i) {
    if (const auto order = compare(*a.factors[i], *b.factors[i]); std::is_neq(order)) return order;
  }
  return std::strong_ordering::equal;
}

template <class Number>
Number combine(Atom::Kind kind, const Number& left, const Number& right) {
  if constexpr (std::is_same_v<Number, Dim>) {
    if (kind == Atom::Remainder) return remainder(left, right);
    if (kind == Atom::Min) return minimum(left, right);
    if (kind == Atom::Max) return maximum(left, right);
  } else {
    if (kind == Atom::Remainder) return left - right * floor_div(left, right);
    if (kind == Atom::Min) return std::min(left, right);
    if (kind == Atom::Max) return std::max(left, right);
  }
  return floor_div(left, right);
}

struct Search {
  const std::function<bool(const Atom&)>& test;
  Dim::Interned interned;
  std::unordered_set<const Atom*> entered;

  bool enters(const Atom& atom) {
    if (!atom.is_interned()) return !atom.is_symbol();
    return interned == Dim::Interned::Enter && entered.insert(&atom).second;
  }

  bool finds_in(const Dim& dim) {
    for (const Dim::Term& term : dim.terms()) {
      for (const AtomPtr& atom : term.factors) {
        if (test(*atom) || (enters(*atom) && (finds_in(atom->left) || finds_in(atom->right))))
          return true;
      }
    }
    return false;
  }
};

struct Substitution {
  const Dim::Replacement& replacement;
  Dim::Interned interned;
  std::unordered_map<const Atom*, Dim> done;

  /// Nothing where `dim` stays as it is.
  std::optional<Dim> operator()(const Dim& dim) {
    std::vector<std::optional<Dim>> factors;
    bool changes = false;
    for (const Dim::Term& term : dim.terms()) {
      for (const AtomPtr& atom : term.factors)
        changes |= factors.emplace_back((*this)(atom)).has_value();
    }
    if (!changes) return std::nullopt;
    std::vector<Dim> products = {dim.offset()};
    auto factor = factors.begin();
    for (const Dim::Term& term : dim.terms()) {
      Dim& product = products.emplace_back(term.coefficient);
      for (const AtomPtr& atom : term.factors) {
        product *= *factor ? **factor : Dim(atom);
        ++factor;
      }
    }
    return sum_of(products);
  }

  std::optional<Dim> operator()(const AtomPtr& atom) {
    if (auto dim = replacement(atom)) return dim->atom() == atom.get() ? std::nullopt : dim;
    if (atom->is_symbol()) return std::nullopt;
    if (!atom->is_interned()) return in_operands(*atom);
    if (interned == Dim::Interned::Skip) return std::nullopt;
    if (!done.contains(atom.get()))
      done.emplace(atom.get(), in_operands(*atom).value_or(Dim(atom)));
    const Dim& result = done.at(atom.get());
    return result.atom() == atom.get() ? std::nullopt : std::optional(result);
  }

  std::optional<Dim> in_operands(const Atom& atom) {
    const Dim left = (*this)(atom.left).value_or(atom.left);
    const Dim right = (*this)(atom.right).value_or(atom.right);
    if (left == atom.left && right == atom.right) return std::nullopt;
    return combine(atom.kind, left, right);
  }
};

int64_t evaluate_operation(const Atom& atom, SizeValues sizes) {
  return combine(atom.kind, atom.left.evaluate(sizes), atom.right.evaluate(sizes));
}

/// A run asks for the sizes of each layer in turn, so a thread remembers those of its last run.
int64_t evaluate_interned(const Atom& atom, SizeValues sizes) {
  constexpr size_t kMostRemembered = 1 << 16;
  thread_local std::vector<int64_t> last_sizes;
  thread_local std::unordered_map<int64_t, int64_t> by_serial;
  if (!std::ranges::equal(sizes, last_sizes) || by_serial.size() > kMostRemembered) {
    by_serial.clear();
    last_sizes.assign(sizes.begin(), sizes.end());
  }
  if (const auto found = by_serial.find(atom.serial); found != by_serial.end())
    return found->second;
  const int64_t value = evaluate_operation(atom, sizes);
  by_serial.emplace(atom.serial, value);
  return value;
}

Dim::Interned needed_to_find(const Atom& atom) {
  return atom.has_index ? Dim::Interned::Skip : Dim::Interned::Enter;
}

}  // namespace

Dim::Dim(Term term) {
  if (term.factors.empty()) {
    offset_ = term.coefficient;
  } else if (term.coefficient != 0) {
    terms_ = std::make_shared<std::vector<Term>>(1, std::move(term));
  }
}

Dim::Dim(std::vector<Term> terms, int64_t offset) : offset_(offset) {
  std::ranges::sort(terms,
                    [](const Term& a, const Term& b) { return std::is_gt(compare_factors(a, b)); });
  std::vector<Term> merged;
  for (Term& term : terms) {
    if (merged.empty() || std::is_neq(compare_factors(merged.back(), term))) {
      merged.push_back(std::move(term));
    } else {
      merged.back().coefficient = checked_add(merged.back().coefficient, term.coefficient);
    }
  }
  std::erase_if(merged, [](const Term& term) { return term.coefficient == 0; });
  if (!merged.empty()) terms_ = std::make_shared<std::vector<Term>>(std::move(merged));
}

Dim Dim::size(int id) { return make_atom({Atom::Size, id}); }

Dim Dim::signed_size(int id) { return make_atom({Atom::Size, id, 0, 0, false}); }

Dim Dim::device_size(int id, const Dim& bound) {
  return make_atom({.kind = Atom::Size, .id = id, .left = bound, .has_device_size = true});
}

Dim Dim::index(int id, const Dim& extent) {
  return extent == 1 ? Dim(0) : make_atom({Atom::Index, id, extent});
}

std::span<const Dim::Term> Dim::terms() const { return terms_ ? *terms_ : std::span<const Term>(); }

std::optional<int64_t> Dim::constant() const {
  return is_constant() ? std::optional(offset_) : std::nullopt;
}

const Atom* Dim::atom() const {
  if (offset_ != 0 || terms().size() != 1) return nullptr;
  const Term& term = terms()[0];
  return term.coefficient == 1 && term.factors.size() == 1 ? term.factors[0].get() : nullptr;
}

bool Dim::mentions(const std::function<bool(const Atom&)>& test, Interned interned) const {
  return Search{test, interned}.finds_in(*this);
}

bool Dim::mentions(const Dim& single_atom) const {
  const Atom* sought = single_atom.atom();
  const auto is_it = [&](const Atom& atom) { return std::is_eq(compare(atom, *sought)); };
  return sought && mentions(is_it, needed_to_find(*sought));
}

Dim Dim::substitute(const Replacement& replacement, Interned interned) const {
  return Substitution{replacement, interned}(*this).value_or(*this);
}

Dim Dim::substitute(const Dim& single_atom, const Dim& replacement) const {
  const Atom* sought = single_atom.atom();
  const auto replace = [&](const AtomPtr& atom) {
    return std::is_eq(compare(*atom, *sought)) ? std::optional(replacement) : std::nullopt;
  };
  return sought ? substitute(replace, needed_to_find(*sought)) : *this;
}

int64_t Dim::evaluate(SizeValues sizes) const {
  const auto value_of = [&](const Atom& atom) {
    if (atom.is_interned()) return evaluate_interned(atom, sizes);
    if (!atom.is_symbol()) return evaluate_operation(atom, sizes);
    if (atom.is_device_size() && (atom.id >= std::ssize(sizes) || sizes[atom.id] < 0))
      return atom.left.evaluate(sizes);
    ensure(atom.kind == Atom::Size && atom.id < std::ssize(sizes), "a symbol has no value");
    return sizes[atom.id];
  };
  int64_t sum = offset_;
  for (const Term& term : terms()) {
    int64_t product = term.coefficient;
    for (const AtomPtr& atom : term.factors) product = checked_multiply(product, value_of(*atom));
    sum = checked_add(sum, product);
  }
  return sum;
}

int64_t Dim::with_every_symbol_at(int64_t value) const {
  const auto replace = [&](const AtomPtr& atom) {
    return atom->is_symbol() ? std::optional(Dim(value)) : std::nullopt;
  };
  return substitute(replace).offset();
}

std::string Dim::format(const std::function<std::string(const AtomPtr&)>& spell) const {
  std::string text;
  const auto append = [&](int64_t coefficient, std::span<const AtomPtr> factors) {
    std::string product = std::to_string(coefficient).substr(coefficient < 0 ? 1 : 0);
    if (product == "1" && !factors.empty()) product.clear();
    for (auto atom = factors.rbegin(); atom != factors.rend(); ++atom) {
      product += (product.empty() ? "" : "*") + spell(*atom);
    }
    if (!text.empty()) {
      text += coefficient < 0 ? " - " : " + ";
    } else if (coefficient < 0) {
      text += "-";
    }
    text += product;
  };
  for (const Term& term : terms()) append(term.coefficient, term.factors);
  if (offset_ != 0 || is_constant()) append(offset_, {});
  return text;
}

std::string Dim::to_string(std::span<const std::string> labels) const {
  return format([&](const AtomPtr& factor) {
    const Atom& atom = *factor;
    static constexpr std::array kNames = {"s", "i", "div", "mod", "min", "max"};
    if (atom.is_device_size()) return fmt::format("d{}({})", atom.id, atom.left.to_string(labels));
    if (atom.kind == Atom::Size && !labels.empty()) return labels[atom.id];
    if (atom.is_symbol()) return fmt::format("{}{}", kNames[atom.kind], atom.id);
    if (atom.is_interned()) return fmt::format("{}#{:08x}", kNames[atom.kind], atom.hash >> 32);
    return fmt::format("{}({}, {})", kNames[atom.kind], atom.left.to_string(labels),
                       atom.right.to_string(labels));
  });
}

uint64_t Dim::hash() const {
  uint64_t hash = offset_;
  for (const Term& term : terms()) {
    hash = mix(hash, term.coefficient);
    for (const AtomPtr& atom : term.factors) hash = mix(hash, atom->hash);
  }
  return hash;
}

Dim operator+(const Dim& a, const Dim& b) {
  if (a.is_constant() || b.is_constant()) {
    Dim sum = a.is_constant() ? b : a;
    sum.offset_ = checked_add(a.offset_, b.offset_);
    return sum;
  }
  std::vector<Dim::Term> terms = *a.terms_;
  terms.insert(terms.end(), b.terms_->begin(), b.terms_->end());
  return {std::move(terms), checked_add(a.offset_, b.offset_)};
}

Dim sum_of(std::span<const Dim> dims) {
  std::vector<Dim::Term> terms;
  int64_t offset = 0;
  for (const Dim& dim : dims) {
    terms.insert(terms.end(), dim.terms().begin(), dim.terms().end());
    offset = checked_add(offset, dim.offset());
  }
  return {std::move(terms), offset};
}

Dim operator*(const Dim& a, const Dim& b) {
  if (a == 1) return b;
  if (b == 1) return a;
  const auto greater = [](const AtomPtr& x, const AtomPtr& y) {
    return std::is_gt(compare(*x, *y));
  };
  std::vector<Dim::Term> terms;
  for (const Dim::Term& y : b.terms()) {
    terms.push_back({checked_multiply(a.offset_, y.coefficient), y.factors});
  }
  for (const Dim::Term& x : a.terms()) {
    terms.push_back({checked_multiply(b.offset_, x.coefficient), x.factors});
    for (const Dim::Term& y : b.terms()) {
      terms.push_back({checked_multiply(x.coefficient, y.coefficient), {}});
      std::ranges::merge(x.factors, y.factors, std::back_inserter(terms.back().factors), greater);
    }
  }
  return {std::move(terms), checked_multiply(a.offset_, b.offset_)};
}

std::strong_ordering compare(const Dim& a, const Dim& b) {
  if (a.offset_ != b.offset_ || a.terms_ == b.terms_) return a.offset_ <=> b.offset_;
  const auto xs = a.terms(), ys = b.terms();
  if (xs.size() != ys.size()) return xs.size() <=> ys.size();
  for (size_t i = 0; i < xs.size(); ++i) {
    if (xs[i].coefficient != ys[i].coefficient) return xs[i].coefficient <=> ys[i].coefficient;
    if (const auto order = compare_factors(xs[i], ys[i]); std::is_neq(order)) return order;
  }
  return std::strong_ordering::equal;
}

std::strong_ordering compare(const Atom& a, const Atom& b) {
  if (&a == &b || a.kind != b.kind) return a.kind <=> b.kind;
  if (a.id != b.id) return a.id <=> b.id;
  if (a.is_interned() != b.is_interned()) return a.is_interned() <=> b.is_interned();
  if (a.is_interned() && a.height != b.height) return a.height <=> b.height;
  if (a.is_interned() && a.hash != b.hash) return a.hash <=> b.hash;
  const auto order = compare(a.left, b.left);
  return std::is_neq(order) ? order : compare(a.right, b.right);
}

Dim with_operands(const AtomPtr& atom, const Dim& left, const Dim& right) {
  return left == atom->left && right == atom->right ? Dim(atom) : combine(atom->kind, left, right);
}

bool is_on_device(const Dim& dim) {
  return std::ranges::any_of(dim.terms(), [](const Dim::Term& term) {
    return std::ranges::any_of(term.factors, &Atom::has_device_size);
  });
}

void set_device_size(std::vector<int64_t>& sizes, const Dim& size, int64_t value) {
  const int id = size.atom()->id;
  if (id >= std::ssize(sizes)) sizes.resize(id + 1, -1);
  sizes[id] = value;
}

bool is_modest(const Dim& dim) {
  const auto fits = [](int64_t value) { return value == static_cast<int32_t>(value); };
  return fits(dim.offset()) &&
         std::ranges::all_of(dim.terms(), [&](const auto& term) { return fits(term.coefficient); });
}

}  // namespace kiln
