// Writes the codes of scores.cuh for a bias. A block takes a band of 64 rows, and a share of its
// keys.
//
// The file that includes this one defines Bias, BIAS_VARIES_BY_QUERY, and IS_RELATIVE as in the
// operator. A relative survey needs whole rows, and so has one share.

#include <prelude.cuh>

constexpr int THREADS = 256;

// A key is hidden where its bias is this far below the best in its row: it would take products
// nearly as far apart to give it any weight. The usual mask of -10000 is beyond it.
constexpr float HIDING_GAP = 8192;

// The codes of this many squares fill a word.
constexpr int SQUARES = 16;

DEVICE u32 join_codes(u32 a, u32 b) { return a | b; }

// Teams of LANES take ROWS each.
template <int LANES, int ROWS>
DEVICE void survey_band(u8* codes, int heads, int queries, int keys, u32 shares, const Bias& bias) {
  const u32 band = block_index() / shares, bands = u32(queries + 63) / 64,
            squares = u32(keys + 63) / 64;
  const int batch = band / bands / heads, head = band / bands % heads;
  const auto team = Team<THREADS, LANES, 1>::in_block(0);
  const auto at = [&](int r, int key) {
    return bias(batch, head, op::min<u32>(band % bands * 64 + team.row * ROWS + r, queries - 1),
                key);
  };
  await_previous_kernel();

  Fold<float, op::max<float>> best[ROWS];
  EACH(r, ROWS) best[r].value = -infinity();
  if (IS_RELATIVE) {
    for (int key = team.lane; key < keys; key += LANES) {
      EACH(r, ROWS) best[r].value = fmaxf(best[r].value, at(r, key));
    }
    EACH(r, ROWS) team.combine(best[r]);
  }

  NO_UNROLL for (u32 first = block_index() % shares * SQUARES; first < squares;
                 first += shares * SQUARES) {
    Fold<u32, join_codes> word = {0};
    for (int key = 64 * first + team.lane; key < op::min<int>(64 * (first + SQUARES), keys);
         key += LANES) {
      bool is_visible = false, is_biased = false;
      EACH(r, ROWS) {
        const float x = at(r, key);
        is_visible |= x != -infinity() && !(x < best[r].value - HIDING_GAP);
        is_biased |= x != 0;
      }
      word.value |= (is_visible + 2U * is_biased) << 2 * (key / 64 - first);
    }
    Team<THREADS, THREADS, 1>::in_block(0).combine(word);
    const u32 square = first + thread_index();
    if (thread_index() < SQUARES && square < squares)
      codes[u64(band) * squares + square] = word.value >> 2 * thread_index() & 3;
  }
}

DEVICE void survey(u8* codes, int heads, int queries, int keys, u32 shares, const Bias& bias) {
  if (BIAS_VARIES_BY_QUERY && queries > 1) {
    survey_band<32, 8>(codes, heads, queries, keys, shares, bias);
  } else {
    survey_band<THREADS, 1>(codes, heads, queries, keys, shares, bias);
  }
}
