#include "targets/cpu/place.h"

namespace kiln::cpu {
namespace {

/// The rows of a tile. An upsampling reads the same row several times over, and gathers it once.
struct DistinctRows {
  std::array<int64_t, kMostTileRows> numbers, offsets;
  int64_t count = 0;

  DistinctRows(const Place& from, int64_t rows) {
    for (int64_t row = 0; row < rows; ++row) {
      const int64_t offset = from.origin + integer_in(from.start, row) + row * from.pitch;
      if (count > 0 && from.indices.pitch == 0 && offset == offsets[count - 1]) continue;
      numbers[count] = row;
      offsets[count++] = offset;
    }
  }

  void fill_in_repeats(const Grid& to, Extent extent) const {
    for (int64_t i = 0; i < count; ++i) {
      const int64_t end = i + 1 < count ? numbers[i + 1] : extent.rows;
      for (int64_t row = numbers[i] + 1; row < end; ++row)
        std::copy_n(to.row<float>(numbers[i]), extent.lanes, to.row<float>(row));
    }
  }
};

}  // namespace

void Place::gather_run(int64_t row, Range lanes, float* to) const {
  const auto* const source = reinterpret_cast<const float*>(data);
  const int64_t first = origin + integer_in(start, row) + row * pitch, own_step = step;
  const int64_t* const given = indices.row<int64_t>(row);
#pragma GCC unroll 4
  for (int64_t lane = lanes.first; lane < lanes.last; ++lane)
    *to++ = source[first + given[lane] + lane * own_step];
}

void Place::gather(const Grid& to, Extent extent) const {
  constexpr int64_t kFloatsInALine = 16, kLookahead = 8;
  if (pitch == 1 && start.pitch == 0 && indices.pitch == 0 && !indices.by_lane)
    return vector_kernels().transpose(to, {at(0, 0), step, true}, {extent.lanes, extent.rows});
  if (step == 1 && start.pitch == 1 && indices.pitch == 0 && !indices.by_lane) {
    return vector_kernels().gather_rows(to, {data + (origin + integer_in(indices)) * size, pitch},
                                        start.row<int64_t>(0), extent);
  }
  const DistinctRows rows(*this, extent.rows);
  const auto* const source = reinterpret_cast<const float*>(data);
  if (indices.by_lane && indices.pitch == 0 && step == 0 && rows.count > 1) {
    std::array<float*, kMostTileRows> targets;
    std::array<const float*, kMostTileRows> sources;
    for (int64_t i = 0; i < rows.count; ++i) {
      targets[i] = to.row<float>(rows.numbers[i]);
      sources[i] = source + rows.offsets[i];
    }
    vector_kernels().gather_alike(std::span(targets).first(rows.count), sources.data(),
                                  indices.row<int64_t>(0), extent.lanes);
    return rows.fill_in_repeats(to, extent);
  }
  const auto element = [&rows, source, given = indices, step = step](int64_t i, int64_t lane) {
    return source + rows.offsets[i] + integer_in(given, rows.numbers[i], lane) + lane * step;
  };
  // Nothing predicts these loads. Neighbours mostly share a cache line, so a few are prefetched.
  const auto walk = [&](int64_t lines, int64_t length, const auto& address, const auto& copy_line) {
    for (int64_t line = -kLookahead; line < lines; ++line) {
      if (indices.by_lane && indices.pitch != 0 && line + kLookahead < lines) {
        for (int64_t i = 0; i < length; i += kFloatsInALine)
          __builtin_prefetch(address(line + kLookahead, i));
        __builtin_prefetch(address(line + kLookahead, length - 1));
      }
      if (line >= 0) copy_line(line);
    }
  };
  // Lanes that lie far apart would evict each other from the cache, so each is finished in turn.
  if (rows.count > 1 && std::abs(step) > std::max(std::abs(pitch), kFloatsInALine)) {
    walk(
        extent.lanes, rows.count, [&](int64_t lane, int64_t i) { return element(i, lane); },
        [&rows, element, to](int64_t lane) {
          for (int64_t i = 0; i < rows.count; ++i)
            to.row<float>(rows.numbers[i])[lane] = *element(i, lane);
        });
  } else {
    walk(rows.count, extent.lanes, element, [&, step = step](int64_t i) {
      auto* const target = to.row<float>(rows.numbers[i]);
      const float* const first = source + rows.offsets[i];
      const int64_t* const given = indices.row<int64_t>(rows.numbers[i]);
      if (indices.by_lane) {
        for (int64_t lane = 0; lane < extent.lanes; ++lane)
          target[lane] = first[given[lane] + lane * step];
      } else {
        for (int64_t lane = 0; lane < extent.lanes; ++lane)
          target[lane] = first[*given + lane * step];
      }
    });
  }
  rows.fill_in_repeats(to, extent);
}

}  // namespace kiln::cpu
