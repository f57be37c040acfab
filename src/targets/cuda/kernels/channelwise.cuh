// Depthwise convolution and pooling, in which each channel of an image is on its own.
//
// A thread has a vector of channels in ITEMS windows, one below the other, and reads each pixel
// that they share once. Neighbouring threads have the rest of those lines, and share through L1.
//
// The file that includes this one defines:
//   Element, Result         The types of the image and of what is made of it.
//   THREADS, CHANNELS, ITEMS, V
//   COLUMNS                 Of what the epilogue is given. Only in a pair are they not CHANNELS.
//   PITCH                   From a pixel of the image to the next.
//   TAPS_X, STRIDE_X, DILATION_X, and the same for Y
//   HAS_WEIGHTS, HAS_BIAS   Without weights, it takes the sum or, if IS_MAXIMUM, the greatest.

constexpr u32 VECTORS = CHANNELS / V;
constexpr int REACH = (ITEMS - 1) * STRIDE_Y + (TAPS_Y - 1) * DILATION_Y + 1;

struct Problem {
  const Element *image, *weights;
  const Result* bias;
  int images, height, width;
  int lines, columns;  // Of windows.
  int top, left;       // Where the first window starts.
  int backwards;
};

// A thread's results, as an epilogue sees them.
struct Chunk {
  float sums[ITEMS][V];
  i64 first_row;
  int rows_apart, count;
  u32 vector;

  DEVICE void await_sums() const {}
  DEVICE i64 row(int k) const { return first_row + i64(k) * rows_apart; }
  template <class T>
  DEVICE void read(T (&to)[V], int k, int /*distance*/) const {
    if constexpr (is_byte<T>)
      EACH(e, V) to[e] = op::saturate<T>(sums[k][e]);
    else
      EACH(e, V) to[e] = op::cast<Result>(sums[k][e]);
  }
};

// The same for a kernel that has COUNT of the channels, from FIRST on.
template <u32 FIRST, u32 COUNT>
struct Columns : Chunk {
  DEVICE bool is_touched() const { return COUNT == COLUMNS || vector - FIRST / V < COUNT / V; }
  DEVICE i64 at(int /*k*/) const { return vector - FIRST / V; }
  DEVICE bool has(int k) const { return k < count; }
};

// Which tap of window k lies on a thread's line y, or -1.
DEVICE int tap_on(int y, int k) {
  const int down = y - k * STRIDE_Y;
  return down < 0 || down % DILATION_Y != 0 || down / DILATION_Y >= TAPS_Y ? -1 : down / DILATION_Y;
}

// The pixels, one below the other, that make one column of each of a thread's windows.
struct Strip {
  const Problem& problem;
  const Element* pixels;
  int top;
  bool is_inside;

  DEVICE bool has(int y) const { return is_inside && u32(top + y) < u32(problem.height); }
  DEVICE const Element* at(int y) const { return pixels + y * (i64(problem.width) * PITCH); }
};

DEVICE void add_strip(float (&sums)[ITEMS][V], const Strip& strip, const Element* weights) {
  float factors[TAPS_Y][V];
  if (HAS_WEIGHTS)
    EACH(i, TAPS_Y) load(factors[i], weights, i * TAPS_X * CHANNELS, true);
  EACH(y, REACH) {
    float pixel[V];
    load(pixel, strip.at(y), 0, strip.has(y));
    EACH(k, ITEMS) {
      const int i = tap_on(y, k);
      if (i < 0) continue;
      EACH(e, V) {
        float& sum = sums[k][e];
        sum = HAS_WEIGHTS    ? sum + pixel[e] * factors[i][e]
              : !IS_MAXIMUM  ? sum + pixel[e]
              : strip.has(y) ? max_or_nan(sum, pixel[e])
                             : sum;
      }
    }
  }
}

// The greater of two 16-bit numbers has the greater high byte, so an instruction serves two
// channels. Levels are counted from the lowest.
struct GreatestBytes {
  static constexpr bool APPLIES = IS_MAXIMUM && is_byte<Element> && V % 4 == 0;
  static constexpr u32 WORDS = (V + 3) / 4, OFFSET = is_same<Element, i8> ? 128 : 0;
  u32 odd[ITEMS][WORDS] = {}, even[ITEMS][WORDS] = {};

  DEVICE void add(const Strip& strip) {
    EACH(y, REACH) {
      const auto pixel =
          load(reinterpret_cast<const Words<u32, WORDS>*>(strip.at(y)), 0, strip.has(y));
      EACH(i, WORDS) {
        const u32 word = pixel.elements[i] ^ (strip.has(y) ? OFFSET * 0x01010101 : 0);
        EACH(k, ITEMS) {
          if (tap_on(y, k) < 0) continue;
          odd[k][i] = max_of_pairs(odd[k][i], word),
          even[k][i] = max_of_pairs(even[k][i], word << 8);
        }
      }
    }
  }

  DEVICE float level(int k, int e) const {
    return byte_to_float(e % 2 ? odd[k][e / 4] : even[k][e / 4], e % 4 | 1, OFFSET);
  }
};

// The first of a thread's windows.
struct Window {
  u32 image, column;
  int line;

  DEVICE static Window number(u32 place, const Problem& problem) {
    const u32 band = place / problem.columns, bands = u32(problem.lines + ITEMS - 1) / ITEMS;
    const u32 image = band / bands;
    return {image, place - band * problem.columns, int(band - image * bands) * ITEMS};
  }

  DEVICE Chunk chunk(const Problem& problem, u32 vector) const {
    return {{},
            (i64(image) * problem.lines + line) * problem.columns + column,
            problem.columns,
            problem.lines - line,
            vector};
  }
};

DEVICE Chunk sum_windows(const Problem& problem, Window first, u32 vector) {
  const auto [image, column, line] = first;
  Chunk chunk = first.chunk(problem, vector);
  EACH(k, ITEMS) {
    if (HAS_BIAS) load(chunk.sums[k], problem.bias, vector * V, true);
    if (IS_MAXIMUM)
      EACH(e, V) chunk.sums[k][e] = -infinity();
  }
  const int top = problem.top + line * STRIDE_Y, left = problem.left + int(column) * STRIDE_X;
  const Element* corner = problem.image + vector * V +
                          ((i64(image) * problem.height + top) * problem.width + left) * PITCH;
  GreatestBytes greatest;
  const auto add = [&](int j) {
    const Strip strip{problem, corner + i64(j) * DILATION_X * PITCH, top,
                      u32(left + j * DILATION_X) < u32(problem.width)};
    if constexpr (GreatestBytes::APPLIES)
      greatest.add(strip);
    else
      add_strip(chunk.sums, strip,
                HAS_WEIGHTS ? problem.weights + j * CHANNELS + vector * V : nullptr);
  };
  if constexpr (TAPS_X <= 3) {
    EACH(j, TAPS_X) add(j);
  } else {
    NO_UNROLL for (int j = 0; j < TAPS_X; ++j) add(j);
  }
  if (GreatestBytes::APPLIES)
    EACH(k, ITEMS)
      EACH(e, V) chunk.sums[k][e] = greatest.level(k, e);
  return chunk;
}

template <class Epilogue>
DEVICE void slide(const Problem& problem, const Epilogue& epilogue) {
  const u32 thread = block_in_turn(problem.backwards) * THREADS + thread_index();
  const Window first = Window::number(thread / VECTORS, problem);
  await_previous_kernel();
  if (first.image < problem.images) epilogue(sum_windows(problem, first, thread % VECTORS));
}
