#pragma once

/// A GPU's threads, as fibres. Kernels that are compiled for the host call these.
extern "C" {
unsigned thread_index();
unsigned block_index();
unsigned block_count();
void block_barrier();
unsigned shuffle_xor(unsigned lanes, unsigned word, int distance);
/// Lets them run, for a lane that waits on shared memory.
void await_other_warps();
void await_previous_kernel();

/// Once all 32 lanes have come with their `own`, calls `instruction` with the lot.
void as_one_warp(void* own, void (*instruction)(void* const* lanes));

/// Each warp runs as far as it can before the next starts, so that a missing barrier shows.
void run_grid(unsigned blocks, unsigned threads, void (*kernel)(void**), void** arguments);
}
