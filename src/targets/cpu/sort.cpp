// Sorts. Keys become unsigned integers in the same order, which an LSD radix sort takes a byte at a
// time. Where only the first few of a row are read, as by a TopK, those are selected first.

#include <bit>

#include "support/algorithm.h"
#include "targets/cpu/elements.h"
#include "targets/cpu/memory.h"
#include "targets/cpu/step_builder.h"

namespace kiln::cpu {
namespace {

struct Ranked {
  uint64_t rank;
  int64_t position;

  bool operator<(const Ranked& other) const {
    return rank < other.rank || (rank == other.rank && position < other.position);
  }
};

/// NaN is the greatest, and the two zeros are equal.
template <class T>
uint64_t rank_of(T key) {
  using Bits = std::conditional_t<sizeof(T) == 4, uint32_t, uint64_t>;
  constexpr int kTopBit = 8 * sizeof(T) - 1;
  constexpr Bits kSign = Bits{1} << kTopBit;
  if constexpr (std::is_floating_point_v<T>) {
    const auto bits = std::bit_cast<Bits>(key + T{0});
    return std::isnan(key) ? ~Bits{0} : bits ^ (kSign | -(bits >> kTopBit));
  } else {
    return static_cast<Bits>(key) ^ (std::is_signed_v<T> ? kSign : 0);
  }
}

/// Stably, by rank alone. Returns whichever of the two spans then holds them.
std::span<Ranked> radix_sort(std::span<Ranked> items, std::span<Ranked> spare) {
  uint64_t varying_bits = 0;
  for (const Ranked& item : items) varying_bits |= item.rank ^ items[0].rank;
  for (int shift = 0; shift < 64; shift += 8) {
    const auto digit = [&](uint64_t rank) { return static_cast<uint8_t>(rank >> shift); };
    if (digit(varying_bits) == 0) continue;
    std::array<int64_t, 256> starts{};
    for (const Ranked& item : items) ++starts[digit(item.rank)];
    std::exclusive_scan(starts.begin(), starts.end(), starts.begin(), int64_t{0});
    for (const Ranked& item : items) spare[starts[digit(item.rank)]++] = item;
    std::swap(items, spare);
  }
  return items;
}

/// One row of keys, each of which is `width` numbers.
template <class T>
struct KeyRow {
  const T* keys;
  int64_t length, width;
  uint64_t flip;  ///< All ones, for a descending order.

  uint64_t rank(int64_t position, int64_t column) const {
    return rank_of(keys[position * width + column]) ^ flip;
  }

  /// At least the first `wanted`, in order. `room` holds two items for each key.
  std::span<const Ranked> first(int64_t wanted, Ranked* room) const {
    constexpr int64_t kShortRow = 64, kSmallShare = 16;
    return width == 1 && (length <= kShortRow || wanted * kSmallShare <= length)
               ? select(wanted, room)
               : sort(room);
  }

  /// Whenever the candidates are twice too many, the worse half goes, and sets the bar for others.
  std::span<const Ranked> select(int64_t wanted, Ranked* candidates) const {
    int64_t count = 0;
    std::optional<uint64_t> bar;
    for (int64_t i = 0; i < length; ++i) {
      if (bar && rank(i, 0) >= *bar) continue;
      candidates[count++] = {rank(i, 0), i};
      if (count < 2 * wanted) continue;
      std::nth_element(candidates, candidates + wanted - 1, candidates + count);
      bar = candidates[wanted - 1].rank;
      count = wanted;
    }
    std::sort(candidates, candidates + count);
    return {candidates, candidates + count};
  }

  std::span<const Ranked> sort(Ranked* room) const {
    std::span<Ranked> items(room, length);
    for (int64_t i = 0; i < length; ++i) items[i].position = i;
    for (int64_t column = width - 1; column >= 0; --column) {
      for (Ranked& item : items) item.rank = rank(item.position, column);
      Ranked* const spare = items.data() == room ? room + length : room;
      items = radix_sort(items, {spare, items.size()});
    }
    return items;
  }
};

/// How far along `axis` anything reads `node`.
Dim length_read(const Graph& graph, Value node, int axis) {
  const Dim& whole = node->dim(axis);
  if (contains(graph.outputs, node)) return whole;
  Dim length = 0;
  for (const Value reader : graph.nodes()) {
    if (!contains(reader->inputs, node)) continue;
    const auto* slice = reader->as<op::Slice>();
    if (slice && slice->starts[axis] == 0 && slice->steps[axis] == 1) {
      length = maximum(length, reader->dim(axis));
    } else if (const auto* transpose = reader->as<op::Transpose>()) {
      const auto moved = std::ranges::find(transpose->order, axis) - transpose->order.begin();
      length = maximum(length, length_read(graph, reader, static_cast<int>(moved)));
    } else if (reader->is<op::Reshape>() && axis == node->rank() - 1 && reader->rank() > 0 &&
               reader->dim(-1) == whole) {
      length = maximum(length, length_read(graph, reader, reader->rank() - 1));
    } else {
      return whole;
    }
  }
  return length;
}

struct PlannedSort {
  plan::Address keys, positions;
  Type type;
  Dim wanted;
  bool descending;

  template <class T>
  void run(const TaskFrame& frame) const {
    const int64_t length = frame(type.shape[1]), width = frame(type.shape[2]),
                  count = frame(wanted);
    const Converter get = converter(type.dtype, held_as(type.dtype));
    share_out(frame.team, count > 0 ? frame(type.shape[0]) : 0, 16 * length, [&](Range rows) {
      thread_local Scratch keys_room, items_room;
      auto* const own = keys_room.room_for<T>(length * width);
      const KeyRow<T> row{own, length, width, descending ? UINT64_MAX : 0};
      for (int64_t i = rows.first; i < rows.last; ++i) {
        get(frame.at(keys) + i * length * width * size_of(type.dtype), 1, own, 1, length * width);
        std::ranges::transform(row.first(count, items_room.room_for<Ranked>(2 * length)),
                               frame.at<int64_t>(positions) + i * length, &Ranked::position);
      }
    });
  }

  void operator()(const TaskFrame& frame) const {
    switch (held_as(type.dtype)) {
      case DType::F32: return run<float>(frame);
      case DType::F64: return run<double>(frame);
      case DType::I64: return run<int64_t>(frame);
      default: return run<uint64_t>(frame);
    }
  }
};

}  // namespace

Task lower_sort(TaskBuilder& b, Value node) {
  const Value keys = node->inputs[0];
  return PlannedSort{b.read(storage_of(keys)), b.write(node), keys->type,
                     length_read(b.graph(), node, 1), node->as<op::Sort>()->descending};
}

}  // namespace kiln::cpu
