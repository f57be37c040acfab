// What TMA gathers of an image, for a file that has included windows.cuh.

#include <tensor_map.h>

// Kernels are not optimised here, so each factor is read once, and the emulator multiplies them.
constexpr int TERMS = TAPS * DEPTH;
using Factors = float[TERMS];

// The windows after the first follow from the map alone, as they do for TMA.
inline void read_window(Factors& to, const TensorMap& a, Windows::Start first, int later) {
  const i64 across = (first.x - a.x.first) / a.x.stride + later;
  const i64 down = (first.y - a.y.first) / a.y.stride + across / a.x.count;
  const i64 image = first.image + down / a.y.count;
  EACH(tap, TAPS) {
    const u64 x = a.x.first + across % a.x.count * a.x.stride + Windows::x_of(tap);
    const u64 y = a.y.first + down % a.y.count * a.y.stride + Windows::y_of(tap);
    const bool is_inside = x < a.extents[1] && y < a.extents[2] && first.channel < a.extents[0];
    const i64 pixel = i64(x * a.strides[0] + y * a.strides[1] + image * a.strides[2]);
    EACH(k, DEPTH) {
      to[tap * DEPTH + k] =
          is_inside ? float(reinterpret_cast<const Element*>(a.base + pixel)[first.channel + k])
                    : 0;
    }
  }
}
