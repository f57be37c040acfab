// What generated kernels are written in.
//
// A group of threads shares a row. Each thread holds a tile of ITEMS vectors of V elements, so a
// value is an array [ITEMS][V], or a smaller one where it does not vary within the tile.
#pragma once

#include <common/device_size.cuh>
#include <common/epilogue.cuh>
#include <common/memory.cuh>
#include <common/overflow.cuh>
#include <common/reduce.cuh>
