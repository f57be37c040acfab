// Vectors of float32, and functions of them. Each gives NaN for NaN. Part of kernels.cpp.

using Floats = hn::ScalableTag<float>;
using Vector = hn::Vec<Floats>;
constexpr Floats kFloats;
constexpr hn::RebindToSigned<Floats> kIntegers;
constexpr int kLanes = hn::MaxLanes(kFloats);

HWY_INLINE Vector splat(float x) { return hn::Set(kFloats, x); }
HWY_INLINE Vector load(const float* from) { return hn::LoadU(kFloats, from); }
HWY_INLINE void store(float* to, Vector x) { hn::StoreU(x, kFloats, to); }

// These touch no more than `count` elements.
HWY_INLINE Vector load(const float* from, int64_t count) {
  return count >= kLanes ? load(from) : hn::LoadN(kFloats, from, count);
}
HWY_INLINE void store(float* to, Vector x, int64_t count) {
  count >= kLanes ? store(to, x) : hn::StoreN(x, kFloats, to, count);
}

HWY_INLINE Vector greater_of(Vector a, Vector b) {
  return hn::IfThenElse(hn::Or(a > b, hn::IsNaN(a)), a, b);
}
HWY_INLINE Vector lesser_of(Vector a, Vector b) {
  return hn::IfThenElse(hn::Or(a < b, hn::IsNaN(a)), a, b);
}
// On x86, a minimum or a maximum gives its second operand if either is NaN.
HWY_INLINE Vector at_least(Vector x, Vector low) {
  return HWY_ARCH_X86 ? hn::Max(low, x) : hn::IfThenElse(x < low, low, x);
}
HWY_INLINE Vector at_most(Vector x, Vector high) {
  return HWY_ARCH_X86 ? hn::Min(high, x) : hn::IfThenElse(x > high, high, x);
}

/// The constant term comes first.
template <class... Rest>
HWY_INLINE Vector polynomial(Vector x, float constant, Rest... rest) {
  if constexpr (sizeof...(rest) == 0) {
    return splat(constant);
  } else {
    return hn::MulAdd(polynomial(x, rest...), x, splat(constant));
  }
}

/// exp(x) 2^shift is power * exp(rest), where |rest| <= ln 2 / 2.
struct ReducedExponent {
  Vector power, rest;
};

/// Of `x`, or of its negative if `Sign` is -1. `rest` then is negated too.
template <int Sign = 1>
HWY_INLINE ReducedExponent reduce_exponent(Vector x, Vector shift) {
  // The sum rounds x / ln 2 to a whole number, and leaves it in the low bits as a biased exponent.
  const Vector magic = splat(0x1.8p23F + 127);
  const Vector sum = hn::MulAdd(x, splat(Sign * std::numbers::log2e_v<float>), magic);
  const Vector whole = sum - magic;
  // The first part of ln 2 has so few bits that its multiples are exact.
  constexpr float kCoarse = 355.F / 512, kFine = std::numbers::ln2 - kCoarse;
  return {
      hn::BitCast(kFloats, hn::ShiftLeft<23>(hn::BitCast(kIntegers, sum + shift))),
      hn::NegMulAdd(whole, splat(Sign * kFine), hn::NegMulAdd(whole, splat(Sign * kCoarse), x))};
}

/// exp(x) 2^shift, where that is a normal number.
HWY_INLINE Vector scaled_exp(Vector x, Vector shift) {
  const auto [power, rest] = reduce_exponent(x, shift);
  return power *
         polynomial(rest, 1.F, 1.F, 1.F / 2, 1.F / 6, 1.F / 24, 1.F / 120, 1.F / 720, 1.F / 5040);
}

/// For x <= 0. Zero stands for what is so small that it would soon be subnormal, and slow.
HWY_INLINE Vector decay(Vector x) {
  return hn::IfThenZeroElse(x < splat(-80), scaled_exp(x, splat(-0.F)));
}

HWY_INLINE Vector exp(Vector x) {
  const auto is_low = x < splat(0);
  return scaled_exp(at_most(at_least(x, splat(-105)), splat(90)),
                    hn::IfThenElse(is_low, splat(32), splat(-32))) *
         hn::IfThenElse(is_low, splat(0x1p-32F), splat(0x1p32F));
}

HWY_INLINE Vector sigmoid(Vector x) {
  const Vector small = decay(hn::Neg(hn::Abs(x)));
  return hn::IfThenElse(x < splat(0), small, splat(1)) / (splat(1) + small);
}

/// x * sigmoid(y), as x / (1 + exp(-y)). At the lower clamp that exponential is infinite.
HWY_INLINE Vector gated(Vector x, Vector y) {
  const auto [power, rest] =
      reduce_exponent<-1>(at_most(at_least(y, splat(-89)), splat(80)), splat(-0.F));
  const Vector fraction = polynomial(rest, 1.F, -1.F, 0.499999942F, -0.166664303F, 0.0416680074F,
                                     -0.00837423609F, 0.00138435599F);
  return x / hn::MulAdd(power, fraction, splat(1));
}

HWY_INLINE Vector tanh(Vector x) { return hn::IfThenElse(hn::IsNaN(x), x, hn::Tanh(kFloats, x)); }

/// For x >= 0. The polynomials here are minimax fits.
HWY_INLINE Vector erfc(Vector x) {
  const Vector slope =
      polynomial(x, -1.12837946F, -0.636612892F, -0.102820911F, 0.0192851406F, -5.48150856e-05F,
                 -0.00146997394F, 0.000531613536F, -9.0538997e-05F, 6.32512365e-06F);
  return hn::IfThenZeroElse(x > splat(4), scaled_exp(x * slope, splat(-0.F)));
}

HWY_INLINE Vector erf(Vector x) {
  const Vector near = x * polynomial(x * x, 1.12837911F, -0.3761262F, 0.112833768F, -0.026834622F,
                                     0.00511434162F, -0.000674948038F);
  return hn::IfThenElse(hn::Abs(x) > splat(0.75F), hn::CopySign(splat(1) - erfc(hn::Abs(x)), x),
                        near);
}

/// The tail of the normal distribution is half of 2 to the power of a polynomial in |x|.
HWY_INLINE Vector gelu(Vector x) {
  const Vector a = hn::Abs(x), square = a * a;
  // The high terms are summed beside the low ones, which shortens the chain of dependent FMAs.
  const Vector high = polynomial(a, -0.000286006602F, -0.000125733088F, 2.68430431e-05F,
                                 -1.79947074e-06F),
               slope = hn::MulAdd(
                   square, hn::MulAdd(square, high, polynomial(a, -0.0526408777F, 0.00726393797F)),
                   polynomial(a, -1.1511116F, -0.459157497F));
  // As in reduce_exponent, but with the exponent of the half.
  const Vector magic = splat(0x1.8p23F + 126), sum = hn::MulAdd(a, slope, magic),
               rest = hn::MulAdd(a, slope, magic - sum);
  const Vector power = hn::BitCast(kFloats, hn::ShiftLeft<23>(hn::BitCast(kIntegers, sum)));
  // NOLINTNEXTLINE(modernize-use-std-numbers): the second coefficient is fitted, and is not ln 2.
  const Vector fraction = polynomial(rest, 1.F, 0.693147004F, 0.240222424F, 0.0555073358F,
                                     0.00967151765F, 0.00132647424F);
  const Vector tail = hn::IfThenZeroElse(a > splat(5.7F), power * fraction);
  return x * hn::IfNegativeThenElse(x, tail, splat(1) - tail);
}

HWY_INLINE Vector gelu_tanh(Vector x) {
  return gated(x, x * polynomial(x * x, 1.59576912F, 0.0713548163F));
}

/// `fast`, if all lanes lie in the range where that is valid, and else the C library's answers.
HWY_INLINE Vector within(float low, float high, Vector x, Vector fast, float (*exact)(float)) {
  const auto is_valid = hn::And(x >= splat(low), x <= splat(high));
  if (hn::AllTrue(kFloats, is_valid)) return fast;
  std::array<float, kLanes> lanes;
  store(lanes.data(), x);
  for (float& lane : lanes) lane = exact(lane);
  return hn::IfThenElse(is_valid, fast, load(lanes.data()));
}
