#include "targets/cuda/codegen/schedule.h"

#include <bit>

#include "support/algorithm.h"
#include "support/arithmetic.h"

namespace kiln::cuda {
namespace {

using namespace kernel;
using enum Schedule::Kind;

constexpr int kWarp = 32, kSmallBlock = 128, kLargeBlock = 256, kMostItems = 8;

/// How many elements a thread can work on at once without running out of registers.
int tile_elements(const Kernel& kernel) {
  int words = 0;
  for (const Instruction& instruction : kernel.instructions) {
    if (instruction.as<Load>() || instruction.as<Lookup>())
      words += size_of(instruction.dtype) == 8 ? 2 : 1;
  }
  return words <= 5 ? 32 : words <= 16 ? 16 : 4;
}

class Scheduler {
 public:
  Scheduler(const Kernel& kernel, const Gpu& gpu)
      : gpu_(gpu),
        order_(Traversal::of(kernel)),
        vectors_(order_.column_count()),
        tile_elements_(tile_elements(kernel)),
        most_items_(std::clamp(tile_elements_ / order_.width, 1, kMostItems)),
        keeps_one_order_(gpu.options.batch_invariant) {}

  bool spans_rows() const { return order_.spans_rows; }

  /// A scattered access divides for each element, which is several times cheaper in 32 bits.
  std::vector<Schedule> for_pointwise_work() const {
    const Schedule general = make(Pointwise, kSmallBlock, order_.width > 1 ? 2 : 4);
    if (!order_.is_scattered) return {general};
    Schedule narrow = general;
    narrow.has_32_bit_indices = true;
    narrow.guards = {{vectors_, INT32_MAX, "the number of vectors"}};
    return with_fallback(narrow, general);
  }

  std::vector<Schedule> for_rows() const {
    constexpr int kPreferredElements = 8;
    std::vector<Schedule> menu;
    if (const auto length = vectors_.constant()) {
      // Small tiles on many threads have the least latency.
      const int64_t wanted =
          ceil_div(*length, std::min(kPreferredElements / order_.width, most_items_));
      const int64_t items = ceil_div(*length, std::clamp<int64_t>(wanted, kWarp, kLargeBlock));
      if (items <= most_items_) return for_resident_rows(holding(*length, items));
    } else if (!keeps_one_order_) {
      menu = {make(Resident, kWarp, 4), make(Resident, kSmallBlock, kMostItems)};
      for (Schedule& resident : menu)
        resident.guards = {{vectors_, resident.group_size * resident.items, "the length of a row"}};
      std::erase_if(menu, [](const Schedule& schedule) { return !may_hold(schedule.guards); });
    }
    // Rows of an odd length have no wide vectors, and need more loads for as many bytes in flight.
    // Each load takes a register, so twice the threads share them.
    const int sharers = order_.width == 1 && tile_elements_ > 2 * kMostItems ? 2 : 1;
    Schedule streamed = make(Streamed, sharers * kLargeBlock, 4);
    streamed.items = std::max(streamed.items, tile_elements_ / order_.width / sharers);
    return joined(menu, for_long_rows(streamed));
  }

  /// Neighbouring threads take neighbouring rows, up to a cache line of 16-bit values.
  std::vector<Schedule> for_interleaved_rows() const {
    constexpr int kElementsPerLine = 64, kMostChunksInWarp = 4;
    const int interleaved = std::min(kElementsPerLine / order_.width, kWarp);
    const int in_warp = kWarp / interleaved, in_block = kLargeBlock / interleaved;
    const auto holding_in = [&](int size) {
      const auto items = static_cast<int>(ceil_div(vectors_, size).offset());
      return make(items <= most_items_ ? Resident : Streamed, size, items, interleaved);
    };
    if (is_fixed(vectors_, most_items_)) return {holding_in(1)};
    if (is_fixed(vectors_, int64_t{in_warp} * std::max(most_items_, kMostChunksInWarp)))
      return {holding_in(in_warp)};
    if (is_fixed(vectors_, int64_t{in_block} * most_items_)) return {holding_in(in_block)};
    return for_long_rows(make(Streamed, in_block, kMostItems, interleaved));
  }

 private:
  Schedule make(Schedule::Kind kind, int size, int items, int interleaved = 1) const {
    return {.kind = kind,
            .order = order_,
            .items = std::clamp(items, 1, most_items_),
            .group_size = size,
            .threads = size * interleaved > kWarp ? size * interleaved : kSmallBlock,
            .interleaved = interleaved,
            .rows = order_.row_count(),
            .vectors = vectors_};
  }

  /// The smallest group that holds a row with at most so many vectors to a thread.
  Schedule holding(int64_t length, int64_t items) const {
    const auto needed = static_cast<unsigned>(ceil_div(length, std::max<int64_t>(items, 1)));
    const auto size =
        static_cast<int>(needed > kWarp ? round_up(needed, kWarp) : std::bit_ceil(needed));
    return make(Resident, size, static_cast<int>(ceil_div(length, size)));
  }

  /// Once the rows fill the device, latency no longer counts. Larger tiles then keep more bytes in
  /// flight, and spread the cost of each reduction over more of them.
  std::vector<Schedule> for_resident_rows(const Schedule& small_tiles) const {
    constexpr int kFewestLanes = 8, kThreadsPerSm = 1024;
    const int64_t length = vectors_.offset();
    Schedule large_tiles = holding(length, std::min<int64_t>(most_items_, length / kFewestLanes));
    if (large_tiles.group_size >= small_tiles.group_size || keeps_one_order_) return {small_tiles};
    large_tiles.guards = {{kThreadsPerSm * gpu_.sms, large_tiles.rows * small_tiles.group_size,
                           "the least number of threads"}};
    return with_fallback(large_tiles, small_tiles);
  }

  /// Further launches pay only where rows are long, and too few to fill the device.
  std::vector<Schedule> for_long_rows(const Schedule& streamed) const {
    constexpr int kFewestChunks = 8, kMostBlocksPerSm = 4, kMostParts = 256;
    if (keeps_one_order_ || is_on_device(streamed.rows)) return {streamed};
    const int blocks = kMostBlocksPerSm * gpu_.sms;
    Schedule split = streamed;
    split.kind = Split;
    split.parts = maximum(minimum(floor_div(split.chunks(), 2), kMostParts), 1);
    // These groups pay a barrier for many totals, so they are no more than fill the device.
    if (split.interleaved > 1)
      split.parts = minimum(split.parts, ceil_div(blocks, maximum(split.blocks_per_part(), 1)));
    split.guards = {{kFewestChunks, split.chunks(), "the least length of a row"},
                    {split.blocks_per_part(), split.interleaved > 1 ? blocks : blocks / 2,
                     "the number of blocks"}};
    return with_fallback(split, streamed);
  }

  /// Whichever of the two may ever be needed.
  static std::vector<Schedule> with_fallback(const Schedule& guarded, const Schedule& general) {
    if (always_hold(guarded.guards)) return {guarded};
    if (!may_hold(guarded.guards)) return {general};
    return {guarded, general};
  }

  const Gpu& gpu_;
  Traversal order_;
  Dim vectors_;
  int tile_elements_, most_items_;
  bool keeps_one_order_;  // Of a row's sums, at every size.
};

}  // namespace

std::string Schedule::name() const {
  constexpr std::array kNames = {"pointwise", "resident", "streamed", "split"};
  return fmt::format("{}{}x{}{}", kNames[kind], group_size, items, has_32_bit_indices ? "i32" : "");
}

// All schedules move the same bytes. They differ in their launches, and in how many times a thread
// waits for memory, one after another. A barrier of the whole block counts as one such wait.
Dim Schedule::nanoseconds(int rounds, const Dim& bytes, const Gpu& gpu) const {
  const Dim waits =
      kind == Streamed || kind == Split ? (rounds + 1) * ceil_div(chunks(), parts) : 1;
  const int barriers = group_size * interleaved > kWarp ? rounds : 0;
  return gpu.time_to_move(bytes) + (kind == Split ? rounds : 0) * gpu.costs.launch +
         (waits + barriers) * gpu.costs.dram_latency;
}

std::vector<Schedule> schedules_for(const Kernel& kernel, const Gpu& gpu) {
  const Scheduler scheduler(kernel, gpu);
  if (!kernel.reduces) return scheduler.for_pointwise_work();
  return scheduler.spans_rows() ? scheduler.for_interleaved_rows() : scheduler.for_rows();
}

}  // namespace kiln::cuda
