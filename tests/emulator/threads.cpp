#include "emulator/threads.h"

#include <ucontext.h>

#include <algorithm>
#include <array>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <memory>
#include <span>
#include <vector>

namespace {

constexpr size_t kWarp = 32, kMostThreads = 1024, kStackBytes = 128 << 10, kMostRounds = 1 << 20;

enum class State : uint8_t { Ready, Waiting, AtBarrier, Done };

/// Where a fibre goes on. swapcontext() would make a system call at every switch.
using Bookmark = std::array<void*, 5>;

[[gnu::noinline, gnu::no_sanitize("address")]] void jump(Bookmark& to) {
  __builtin_longjmp(to.data(), 1);
}

// AddressSanitizer would make several system calls before the jump, as it never returns.
[[gnu::no_sanitize("address")]] void switch_fibres(Bookmark& from, Bookmark& to) {
  if (__builtin_setjmp(from.data()) == 0) jump(to);
}

// Behind a pointer, or callers would count on what it leaves unchanged, while other fibres run.
void (*volatile leave)(Bookmark&, Bookmark&) = switch_fibres;

struct Thread {
  Bookmark bookmark;
  std::vector<char> stack;
  State state;
  bool has_awaited;
  unsigned shuffles;
  std::array<unsigned, 2> offered;  ///< In turn, so that a slower lane can still read the last one.
};

struct Grid {
  std::vector<Thread> threads{kMostThreads};
  Bookmark scheduler;
  ucontext_t maker;
  unsigned thread, block, blocks;
  void (*kernel)(void**);
  void** arguments;
} grid;

// An exception cannot leave a fibre.
void require(bool holds, const char* rule) {
  if (holds) return;
  std::fprintf(stderr, "emulator: %s\n", rule);
  std::abort();
}

Thread& self() { return grid.threads[grid.thread]; }

void yield(State state) {
  self().state = state;
  leave(self().bookmark, grid.scheduler);
}

[[noreturn]] void serve() {
  if (__builtin_setjmp(self().bookmark.data()) == 0) setcontext(&grid.maker);
  for (;;) {
    grid.kernel(grid.arguments);
    require(self().has_awaited, "a thread ended without awaiting the previous kernel");
    yield(State::Done);
  }
}

void prepare_self() {
  Thread& thread = self();
  thread.state = State::Ready;
  thread.has_awaited = false;
  thread.shuffles = 0;
  if (!thread.stack.empty()) return;
  thread.stack.resize(kStackBytes);
  ucontext_t start;
  getcontext(&start);
  start.uc_stack = {.ss_sp = thread.stack.data(), .ss_size = kStackBytes};
  makecontext(&start, serve, 0);
  swapcontext(&grid.maker, &start);
}

bool any_in(std::span<Thread> threads, State state) {
  return std::ranges::any_of(threads, [&](const Thread& thread) { return thread.state == state; });
}

void run_block(std::span<Thread> threads) {
  for (grid.thread = 0; grid.thread < threads.size(); ++grid.thread) prepare_self();
  for (size_t rounds = 0;; ++rounds) {
    for (size_t first = 0; first < threads.size(); first += kWarp) {
      while (any_in(threads.subspan(first, kWarp), State::Ready)) {
        for (grid.thread = first; grid.thread < first + kWarp; ++grid.thread) {
          if (self().state == State::Ready) leave(grid.scheduler, self().bookmark);
        }
      }
    }
    if (any_in(threads, State::Waiting)) {
      require(rounds < kMostRounds, "warps wait for each other without end");
      for (Thread& thread : threads)
        thread.state = thread.state == State::Waiting ? State::Ready : thread.state;
      continue;
    }
    if (!any_in(threads, State::AtBarrier)) return;
    require(!any_in(threads, State::Done), "a thread ended while others wait at a barrier");
    for (Thread& thread : threads) thread.state = State::Ready;
  }
}

}  // namespace

unsigned thread_index() { return grid.thread; }
unsigned block_index() { return grid.block; }
unsigned block_count() { return grid.blocks; }
void block_barrier() { yield(State::AtBarrier); }
void await_other_warps() { yield(State::Waiting); }
void await_previous_kernel() { self().has_awaited = true; }

unsigned shuffle_xor(unsigned lanes, unsigned word, int distance) {
  const unsigned turn = self().shuffles++, other = grid.thread ^ distance;
  self().offered[turn % 2] = word;
  yield(State::Ready);
  require((lanes >> grid.thread % kWarp & lanes >> other % kWarp & 1) != 0,
          "a shuffle's mask leaves out a lane");
  require(grid.threads[other].shuffles > turn, "a lane missed a shuffle");
  return grid.threads[other].offered[turn % 2];
}

// The first lane is the first to run again, while the others still wait with their operands.
void as_one_warp(void* own, void (*instruction)(void* const* lanes)) {
  static std::array<void*, kWarp> lanes;
  lanes[grid.thread % kWarp] = own;
  yield(State::Ready);
  if (grid.thread % kWarp != 0) return;
  require(std::ranges::count(lanes, nullptr) == 0, "a lane missed an instruction of its warp");
  instruction(lanes.data());
  lanes = {};
}

void run_grid(unsigned blocks, unsigned threads, void (*kernel)(void**), void** arguments) {
  require(threads % kWarp == 0 && threads <= kMostThreads, "a block is not a few whole warps");
  grid.blocks = blocks;
  grid.kernel = kernel;
  grid.arguments = arguments;
  for (grid.block = 0; grid.block < blocks; ++grid.block) run_block({grid.threads.data(), threads});
}
