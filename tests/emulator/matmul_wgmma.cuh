// The host's stand-in for the main loop of the matmul, whose instructions only an H100 has. The
// tensor maps, the walk through the tiles, the prologue and the epilogue are the real ones.

#include <tensor_map.h>

#include <matmul_tiles.cuh>

struct Ahead {
  const char* start;
  u32 bytes;
};

using Weight = Either<is_same<Element, u8>, i8, Element>;

template <bool ALONG_DEPTH, class T = Element>
float element_in(const TensorMap& map, i64 batch, i64 across, i64 depth) {
  const i64 row = ALONG_DEPTH ? across : depth, column = ALONG_DEPTH ? depth : across;
  if (column >= map.extents[0] || row >= map.extents[1] || batch >= map.extents[2])
    __builtin_trap();
  return reinterpret_cast<const T*>(map.base + batch * map.strides[1] +
                                    row * map.strides[0])[column];
}

// One vector of `a`.
struct Operands {
  static constexpr int ITEMS = 1;
  float* values;
  i64 vector;

  void await() const {}
  void fetch_early(const void*) const {}
  i64 at(int) const { return vector; }
  bool has(int) const { return true; }
  void read(float (&to)[8], int, int) const {
    EACH(e, 8) to[e] = values[e];
  }
  void write(const float (&x)[8], int) const {
    EACH(e, 8) values[e] = op::cast<Element>(x[e]);
  }
};

template <class Prologue>
double sum_of_row(const TensorMap& a, const TensorMap& b, int batch, int row, int column,
                  const Prologue& prologue) {
  constexpr int WIDTH = HAS_PROLOGUE ? 8 : 1;
  double sum = 0;
  for (int first = 0; first < DEPTH; first += WIDTH) {
    float values[WIDTH];
    EACH(e, WIDTH)
      values[e] = element_in<A_ALONG_DEPTH>(a, A_IS_BATCHED ? batch : 0, row, first + e);
    prologue(Operands{values, first / 8});
    EACH(e, WIDTH) {
      sum += values[e] *
             element_in<B_ALONG_DEPTH, Weight>(b, B_IS_BATCHED ? batch : 0, column, first + e);
    }
  }
  return sum;
}

// The windows after the first follow from the map alone, as they do for TMA.
inline double sum_of_window(const TensorMap& a, const TensorMap& b, Windows::Start first, int later,
                            int column) {
  const i64 across = (first.x - a.x.first) / a.x.stride + later;
  const i64 down = (first.y - a.y.first) / a.y.stride + across / a.x.count;
  const i64 image = first.image + down / a.y.count;
  double sum = 0;
  EACH(tap, TAPS_X * TAPS_Y) {
    const u64 x = a.x.first + across % a.x.count * a.x.stride + tap % TAPS_X * DILATION_X;
    const u64 y = a.y.first + down % a.y.count * a.y.stride + tap / TAPS_X * DILATION_Y;
    if (x >= a.extents[1] || y >= a.extents[2] || first.channel >= a.extents[0]) continue;
    const auto* pixel = reinterpret_cast<const Element*>(a.base + x * a.strides[0] +
                                                         y * a.strides[1] + image * a.strides[2]);
    EACH(k, DEPTH) sum += pixel[first.channel + k] * element_in<true, Weight>(b, tap, column, k);
  }
  return sum;
}

template <class Prologue>
void stage_tile(Staging& staging, const TensorMap& a, const TensorMap& b, const Bias* bias,
                const Tiles& tiles, const Windows& windows, Corner corner,
                const Prologue& prologue) {
  for (int i = int(thread_index()); i < OWN_ROWS * TILE_COLUMNS; i += THREADS) {
    const int row = corner.row + split() * OWN_ROWS + i / TILE_COLUMNS;
    const int column = corner.column_of(i % TILE_COLUMNS);
    if (row >= tiles.rows || column >= COLUMNS) continue;
    double sum = IS_CONVOLUTION ? sum_of_window(a, b, windows[corner], row - corner.row, column)
                                : sum_of_row(a, b, corner.batch, row, column, prologue);
    if (IS_SCALED) sum *= double(bias[column]);
    if (HAS_BIAS) sum += double(bias[IS_SCALED * COLUMNS + column]);
    EACH(s, SPLITS) {
      staging.sums[s][i / TILE_COLUMNS][i % TILE_COLUMNS] =
          op::cast<Staged>(Either<is_same<Result, i32>, i64, float>(sum / SPLITS));
    }
  }
}

DEVICE void await_staging(u32) {}

template <class Prologue, class Epilogue>
void multiply(const TensorMap& a, const TensorMap& b, const Bias* bias, const Tiles& tiles,
              const Windows& windows, const Ahead& ahead, const Prologue& prologue,
              const Epilogue& epilogue) {
  static Staging staging;
  if (block_count() % CLUSTER != 0 || tiles.first() >= tiles.count()) __builtin_trap();
  if (SPLITS > 1 && tiles.after(0) != tiles.count()) __builtin_trap();
  // AddressSanitizer checks that the last byte exists.
  if (ahead.bytes > 0) (void)*static_cast<const volatile char*>(ahead.start + ahead.bytes - 1);
  await_previous_kernel();
  for (u32 t = tiles.first(); t < tiles.count(); t = tiles.after(t)) {
    if (B_STAYS && tiles[t].column != tiles[tiles.first()].column) __builtin_trap();
    stage_tile(staging, a, b, bias, tiles, windows, tiles[t], prologue);
    block_barrier();
    finish_tile(staging, tiles, tiles[t], 0, thread_index() / 32, THREADS / 32, epilogue);
    block_barrier();
  }
}
