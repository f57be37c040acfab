// Scans, segment ids, scatters, updates, sampling, suppression, and Concats of many parts.

#include <cstring>

#include "ir/evaluate_extern.h"
#include "ir/sampling.h"
#include "ir/scalar_math.h"
#include "support/algorithm.h"
#include "targets/cpu/elements.h"
#include "targets/cpu/memory.h"
#include "targets/cpu/step_builder.h"

namespace kiln::cpu {
namespace {

/// The operands and then the result, in one run.
class Arrays {
 public:
  struct Planned {
    plan::Address address;
    Type type;
  };

  Arrays(const std::vector<Planned>& all, const TaskFrame& frame)
      : team(frame.team), all_(all), frame_(frame) {}

  Team& team;

  int64_t dim(int array, int axis) const { return frame_(all_[array].type.shape[axis]); }
  int64_t element_bytes(int array) const { return size_of(all_[array].type.dtype); }
  template <class T = char>
  T* data(int array) const {
    return frame_.at<T>(all_[array].address);
  }

  template <class T>
  T* read(int array, int64_t first, int64_t count, Scratch& room) const {
    T* values = room.room_for<T>(count);
    read_into(array, first, std::span(values, count));
    return values;
  }

  template <class T>
  void read_into(int array, int64_t first, std::span<T> values) const {
    converter(all_[array].type.dtype, dtype_of<T>())(data(array) + first * element_bytes(array), 1,
                                                     values.data(), 1, std::ssize(values));
  }

  template <class T>
  void write(int64_t first, const T* values, int64_t count) const {
    const int result = static_cast<int>(all_.size()) - 1;
    converter(dtype_of<T>(), all_[result].type.dtype)(
        values, 1, data(result) + first * element_bytes(result), 1, count);
  }

 private:
  template <class T>
  static DType dtype_of() {
    if (std::is_same_v<T, float>) return DType::F32;
    return std::is_floating_point_v<T> ? DType::F64 : std::is_signed_v<T> ? DType::I64 : DType::U64;
  }

  const std::vector<Planned>& all_;
  const TaskFrame& frame_;
};

thread_local Scratch first_room, second_room;

template <class T>
void run(const op::Scan& scan, const Arrays& arrays) {
  const int64_t length = arrays.dim(0, 1);
  const ScalarOp function = function_of(scan.reducer);
  share_out(arrays.team, arrays.dim(0, 0), 8 * length, [&](Range rows) {
    for (int64_t row = rows.first; row < rows.last; ++row) {
      T* values = arrays.read<T>(0, row * length, length, first_room);
      if (std::is_floating_point_v<T> && function == ScalarOp::Add) {
        std::partial_sum(values, values + length, values);
      } else {
        std::partial_sum(values, values + length, values,
                         [&](T a, T b) { return apply_scalar<T>(function, a, b, 0); });
      }
      arrays.write(row * length, values, length);
    }
  });
}

template <class>
void run(const op::SegmentIds&, const Arrays& arrays) {
  const auto* offsets = arrays.data<int64_t>(0);
  auto* ids = arrays.data<int64_t>(1);
  for (int64_t id = 0; id + 1 < arrays.dim(0, 0); ++id)
    std::fill(ids + offsets[id], ids + offsets[id + 1], id);
}

template <class T>
void run(const op::Scatter& scatter, const Arrays& arrays) {
  constexpr int kUpdates = 1, kPositions = 2, kResult = 4;
  const int64_t width = arrays.dim(0, 1), row_bytes = width * arrays.element_bytes(0),
                count = arrays.dim(kUpdates, 0);
  const auto* positions = arrays.data<int64_t>(kPositions);
  char* result = arrays.data(kResult);
  std::memcpy(result, arrays.data(0), arrays.dim(0, 0) * row_bytes);
  if (scatter.replaces) {
    const char* updates = arrays.data(kUpdates);
    for (int64_t i = 0; i < count; ++i)
      std::memcpy(result + positions[i] * row_bytes, updates + i * row_bytes, row_bytes);
    return;
  }
  // In their sorted order, the updates of a row are joined before it is rounded.
  const auto* order = arrays.data<int64_t>(3);
  for (int64_t i = 0; i < count;) {
    const int64_t position = positions[order[i]];
    T* row = arrays.read<T>(0, position * width, width, first_room);
    for (; i < count && positions[order[i]] == position; ++i) {
      const T* update = arrays.read<T>(kUpdates, order[i] * width, width, second_room);
      for (int64_t k = 0; k < width; ++k)
        row[k] = apply_scalar<T>(function_of(scatter.reducer), row[k], update[k], 0);
    }
    arrays.write(position * width, row, width);
  }
}

template <class>
void run(const op::Update&, const Arrays& arrays) {
  constexpr int kPart = 1, kSlots = 2, kResult = 3;
  const int64_t width = arrays.dim(0, 1) * arrays.element_bytes(0);
  for (int64_t row = 0; row < arrays.dim(kPart, 0); ++row)
    std::memcpy(arrays.data(kResult) + arrays.data<int64_t>(kSlots)[row] * width,
                arrays.data(kPart) + row * width, width);
}

template <class>
void run(const op::Sample&, const Arrays& arrays) {
  constexpr int kWords = 1, kEarlier = 2, kResult = 3;
  const int64_t vocabulary = arrays.dim(0, 1);
  share_out(arrays.team, arrays.dim(0, 0), vocabulary, [&](Range rows) {
    const std::span logits(first_room.room_for<float>(vocabulary), vocabulary);
    for (int64_t row = rows.first; row < rows.last; ++row) {
      arrays.read_into(0, row * vocabulary, logits);
      arrays.data<int32_t>(kResult)[row] =
          sample_row(logits, row, arrays.data<int32_t>(kWords), arrays.data<int32_t>(kEarlier));
    }
  });
}

struct Box {
  float top, left, bottom, right;

  float area() const { return (bottom - top) * (right - left); }

  bool covers(const Box& other, float threshold) const {
    const float height = std::min(bottom, other.bottom) - std::max(top, other.top);
    const float width = std::min(right, other.right) - std::max(left, other.left);
    return std::min(height, width) > 0 &&
           height * width / (area() + other.area() - height * width) > threshold;
  }
};

template <class>
void run(const op::Nms&, const Arrays& arrays) {
  const int64_t length = arrays.dim(0, 1);
  const float threshold = *arrays.data<float>(2);
  share_out(arrays.team, arrays.dim(0, 0), 64 * length, [&](Range groups) {
    for (int64_t group = groups.first; group < groups.last; ++group) {
      const Box* boxes = arrays.data<Box>(0) + group * length;
      Box *const kept = first_room.room_for<Box>(length), *end = kept;
      bool* is_kept = arrays.data<bool>(3) + group * length;
      const int64_t count = arrays.data<int64_t>(1)[group];
      for (int64_t i = 0; i < length; ++i) {
        is_kept[i] =
            i < count &&
            std::none_of(
                kept, end, [&](const Box& box) { return box.covers(boxes[i], threshold); });
        if (is_kept[i]) *end++ = boxes[i];
      }
    }
  });
}

/// Each part is as many rows as the result, and fills a run of bytes in each of those.
Task lower_concat(TaskBuilder& b, Value node) {
  const int axis = node->as<op::Concat>()->axis;
  const auto row_bytes = [&](Value x) {
    return product(sublist(x->shape(), axis, x->rank())) * size_of(x->dtype());
  };
  const auto parts =
      mapped(node->inputs, [&](Value x) { return std::pair(b.read(storage_of(x)), row_bytes(x)); });
  return [parts, result = b.write(node), row_count = product(sublist(node->shape(), 0, axis)),
          row_length = row_bytes(node)](const TaskFrame& frame) {
    const int64_t pitch = frame(row_length);
    // Threads share the result's bytes, as there may be only one row.
    share_out(frame.team, frame(row_count) * pitch, 1, [&](Range own) {
      int64_t start = 0;
      for (const auto& [address, length] : parts) {
        const int64_t width = frame(length);
        const char* from = frame.at(address);
        char* to = frame.at(result);
        for (int64_t row = own.first / pitch; row * pitch < own.last; ++row) {
          const int64_t place = row * pitch + start;
          const Range run{std::max(place, own.first), std::min(place + width, own.last)};
          if (run.size() > 0)
            std::memcpy(to + run.first, from + row * width + (run.first - place), run.size());
        }
        start += width;
      }
    });
  };
}

}  // namespace

Task lower_by_reference(TaskBuilder& b, Value node) {
  const auto operands = mapped(
      node->inputs, [&](Value x) { return Arrays::Planned{b.read(storage_of(x)), x->type}; });
  const Arrays::Planned result{b.write(node), node->type};
  return [operands, result, op = node->op](const TaskFrame& frame) {
    const auto view = [&](const Arrays::Planned& x) {
      return Tensor::at(frame.at(x.address), kHost, x.type.dtype,
                        evaluate(x.type.shape, frame.sizes), nullptr);
    };
    Tensor out = view(result);
    const std::vector<Tensor> in = mapped(operands, view);
    std::visit(
        [&](const auto& own) {
          if constexpr (requires { evaluate_into(out, own, in); }) evaluate_into(out, own, in);
        },
        op);
  };
}

Task lower_extern(TaskBuilder& b, const Anchor& anchor) {
  const Value node = anchor.node;
  if (node->is<op::Concat>()) return lower_concat(b, node);
  if (node->is<op::Sort>()) return lower_sort(b, node);
  if (node->is<op::Fft>()) return lower_fft(b, anchor);
  const bool needs_vectors =
      node->is<op::RoiAlign, op::Recurrent, op::LinearAttention, op::GroupedMatMul>();
  if (needs_vectors && node->dtype() == DType::F64) return lower_by_reference(b, node);
  if (node->is<op::RoiAlign>()) return lower_roi_align(b, anchor);
  if (node->is<op::Recurrent>()) return lower_recurrent(b, anchor);
  if (node->is<op::LinearAttention>()) return lower_linear_attention(b, anchor);
  if (node->is<op::GroupedMatMul>()) return lower_grouped_matmul(b, anchor);
  auto all = mapped(node->inputs,
                    [&](Value x) { return Arrays::Planned{b.read(storage_of(x)), x->type}; });
  all.push_back({b.write(node), node->type});
  Task task;
  with_number_type(node->inputs[0]->dtype(), [&]<class T>(T) {
    std::visit(
        [&](const auto& op) {
          if constexpr (requires(Arrays arrays) { run<T>(op, arrays); })
            task = [op, all](const TaskFrame& frame) { run<T>(op, Arrays(all, frame)); };
        },
        node->op);
  });
  return task;
}

}  // namespace kiln::cpu
