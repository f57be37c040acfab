#pragma once

#include <algorithm>
#include <numeric>
#include <type_traits>
#include <vector>

namespace kiln {

/// Joins lambdas into one visitor for std::visit.
template <class... Cases>
struct Overloaded : Cases... {
  using Cases::operator()...;
};
template <class... Cases>
Overloaded(Cases...) -> Overloaded<Cases...>;

template <class Range, class T>
bool contains(const Range& range, const T& value) {
  return std::find(std::begin(range), std::end(range), value) != std::end(range);
}

/// The position of `value` in `items`, after appending it if it was missing.
template <class T>
int find_or_append(std::vector<T>& items, const std::type_identity_t<T>& value) {
  const auto position = std::find(items.begin(), items.end(), value) - items.begin();
  if (position == std::ssize(items)) items.push_back(value);
  return static_cast<int>(position);
}

template <class Range, class Function>
auto mapped(const Range& range, const Function& function) {
  std::vector<std::decay_t<decltype(function(*std::begin(range)))>> results;
  results.reserve(std::size(range));
  for (const auto& item : range) results.push_back(function(item));
  return results;
}

template <class T>
std::vector<T> joined(std::vector<T> head, const std::vector<T>& tail) {
  head.insert(head.end(), tail.begin(), tail.end());
  return head;
}

/// The items from `first` up to, but without, `last`.
template <class T>
std::vector<T> sublist(const std::vector<T>& items, size_t first, size_t last) {
  return {items.begin() + first, items.begin() + last};
}

/// first, first + 1, ..., last - 1.
inline std::vector<int> sequence(int first, int last) {
  std::vector<int> numbers(std::max(last - first, 0));
  std::iota(numbers.begin(), numbers.end(), first);
  return numbers;
}

}  // namespace kiln
