// The polynomial ring. Division and inequalities are in dim_ranges.cpp.

#include "ir/dim.h"

#include <algorithm>
#include <array>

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

Dim Dim::size(int id) { return Dim(std::make_shared<Atom>(Atom{Atom::Size, id})); }

Dim Dim::index(int id, const Dim& extent) {
  return extent == 1 ? Dim(0) : Dim(std::make_shared<Atom>(Atom{Atom::Index, id, extent}));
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

bool Dim::mentions(const std::function<bool(const Atom&)>& test) const {
  for (const Term& term : terms()) {
    for (const AtomPtr& atom : term.factors) {
      if (test(*atom)) return true;
      if (!atom->is_symbol() && (atom->left.mentions(test) || atom->right.mentions(test)))
        return true;
    }
  }
  return false;
}

bool Dim::mentions(const Dim& single_atom) const {
  const Atom* sought = single_atom.atom();
  return sought && mentions([&](const Atom& atom) { return std::is_eq(compare(atom, *sought)); });
}

Dim Dim::substitute(const std::function<std::optional<Dim>(const AtomPtr&)>& replacement) const {
  const auto replace = [&](const AtomPtr& atom) {
    if (const auto dim = replacement(atom)) return *dim;
    if (atom->is_symbol()) return Dim(atom);
    const Dim left = atom->left.substitute(replacement),
              right = atom->right.substitute(replacement);
    return left == atom->left && right == atom->right ? Dim(atom)
                                                      : combine(atom->kind, left, right);
  };
  Dim sum = offset_;
  for (const Term& term : terms()) {
    Dim product = term.coefficient;
    for (const AtomPtr& atom : term.factors) product *= replace(atom);
    sum += product;
  }
  return sum;
}

Dim Dim::substitute(const Dim& single_atom, const Dim& replacement) const {
  return substitute([&](const AtomPtr& atom) {
    return Dim(atom) == single_atom ? std::optional(replacement) : std::nullopt;
  });
}

int64_t Dim::evaluate(SizeValues sizes) const {
  const auto value_of = [&](const Atom& atom) {
    if (!atom.is_symbol()) {
      return combine(atom.kind, atom.left.evaluate(sizes), atom.right.evaluate(sizes));
    }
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

std::string Dim::format(const std::function<std::string(const Atom&)>& spell) const {
  std::string text;
  const auto append = [&](int64_t coefficient, std::span<const AtomPtr> factors) {
    std::string product = std::to_string(coefficient).substr(coefficient < 0 ? 1 : 0);
    if (product == "1" && !factors.empty()) product.clear();
    for (auto atom = factors.rbegin(); atom != factors.rend(); ++atom) {
      product += (product.empty() ? "" : "*") + spell(**atom);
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
  return format([&](const Atom& atom) {
    static constexpr std::array kNames = {"s", "i", "div", "mod", "min", "max"};
    if (atom.kind == Atom::Size && !labels.empty()) return labels[atom.id];
    if (atom.is_symbol()) return fmt::format("{}{}", kNames[atom.kind], atom.id);
    return fmt::format("{}({}, {})", kNames[atom.kind], atom.left.to_string(labels),
                       atom.right.to_string(labels));
  });
}

uint64_t Dim::hash() const {
  uint64_t hash = offset_;
  for (const Term& term : terms()) {
    hash = mix(hash, term.coefficient);
    for (const AtomPtr& atom : term.factors) {
      hash = mix(mix(mix(mix(hash, atom->kind), atom->id), atom->left.hash()), atom->right.hash());
    }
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
  const auto order = compare(a.left, b.left);
  return std::is_neq(order) ? order : compare(a.right, b.right);
}

bool is_modest(const Dim& dim) {
  const auto fits = [](int64_t value) { return value == static_cast<int32_t>(value); };
  return fits(dim.offset()) &&
         std::ranges::all_of(dim.terms(), [&](const auto& term) { return fits(term.coefficient); });
}

}  // namespace kiln
