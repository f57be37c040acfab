#include "ir/scalar_math.h"

#include <algorithm>
#include <cmath>
#include <numbers>
#include <utility>

#include "support/error.h"

namespace kiln {
namespace {

double apply_real(ScalarOp function, double a, double b) {
  using enum ScalarOp;
  using std::numbers::pi, std::numbers::sqrt2;
  switch (function) {
    case Add: return a + b;
    case Sub: return a - b;
    case Mul: return a * b;
    case Div: return a / b;
    case Fmod: return std::fmod(a, b);
    case Pow: return std::pow(a, b);
    case Neg: return -a;
    case Abs: return std::fabs(a);
    case Sqrt: return std::sqrt(a);
    case Rsqrt: return 1 / std::sqrt(a);
    case Exp: return std::exp(a);
    case Log: return std::log(a);
    case Sin: return std::sin(a);
    case Cos: return std::cos(a);
    case Expm1: return std::expm1(a);
    case Log1p: return std::log1p(a);
    case Tan: return std::tan(a);
    case Asin: return std::asin(a);
    case Acos: return std::acos(a);
    case Atan: return std::atan(a);
    case Sinh: return std::sinh(a);
    case Cosh: return std::cosh(a);
    case Asinh: return std::asinh(a);
    case Acosh: return std::acosh(a);
    case Atanh: return std::atanh(a);
    case Tanh: return std::tanh(a);
    case Erf: return std::erf(a);
    case Sigmoid: return 1 / (1 + std::exp(-a));
    case Gelu: return a / 2 * std::erfc(-a / sqrt2);
    case GeluTanh: return a / 2 * (1 + std::tanh(std::sqrt(2 / pi) * (a + 0.044715 * a * a * a)));
    case Floor: return std::floor(a);
    case Ceil: return std::ceil(a);
    case Round: return std::nearbyint(a);
    case IsNan: return std::isnan(a);
    default: internal_error("not a function of floats");
  }
}

template <class T>
T apply_integer(ScalarOp function, T a, T b) {
  using enum ScalarOp;
  const uint64_t x = a, y = b;
  // The one quotient that overflows, and traps, is that of the lowest value and -1.
  const bool negates = std::is_signed_v<T> && b == T(-1);
  switch (function) {
    case Add: return x + y;
    case Sub: return x - y;
    case Mul: return x * y;
    case Div: return b == 0 ? 0 : negates ? T(-x) : a / b;
    case Fmod: return b == 0 || negates ? 0 : a % b;
    case Neg: return -x;
    case Abs: return a > 0 ? x : -x;
    case BitAnd: return x & y;
    case BitOr: return x | y;
    case BitXor: return x ^ y;
    case ShiftLeft: return y < 64 ? x << y : 0;
    case ShiftRight: return y < 64 ? a >> y : 0;
    case And: return a && b;
    case Or: return a || b;
    case Not: return !a;
    case Pow: {
      if (std::cmp_less(b, 0) && x + 1 > 2) return 0;  // A fraction, truncated.
      uint64_t result = 1;
      for (uint64_t base = x, bits = y; bits != 0; bits /= 2, base *= base)
        result *= bits % 2 ? base : 1;
      return result;
    }
    default: internal_error("not a function of integers");
  }
}

}  // namespace

double saturate(double x, DType dtype) {
  return std::clamp(is_float(dtype) ? x : std::nearbyint(x), least_of(dtype), greatest_of(dtype));
}

template <class T>
T apply_scalar(ScalarOp function, T a, T b, T c) {
  using enum ScalarOp;
  const auto is_negative = [](T x) { return static_cast<double>(x) < 0; };
  switch (function) {
    case Cast: return a;
    case Select: return a != 0 ? b : c;
    case Min: return a < b || std::isnan(a) ? a : b;
    case Max: return a > b || std::isnan(a) ? a : b;
    case Sign: return a > 0 ? 1 : is_negative(a) ? T(-1) : a;
    case Equal: return a == b;
    case Less: return a < b;
    case LessEqual: return a <= b;
    case Mod: {
      const T rest = apply_scalar(Fmod, a, b, c);
      return rest != 0 && is_negative(rest) != is_negative(b) ? rest + b : rest;
    }
    default:
      if constexpr (std::is_floating_point_v<T>) {
        return apply_real(function, a, b);
      } else {
        return apply_integer(function, a, b);
      }
  }
}

template double apply_scalar(ScalarOp, double, double, double);
template int64_t apply_scalar(ScalarOp, int64_t, int64_t, int64_t);
template uint64_t apply_scalar(ScalarOp, uint64_t, uint64_t, uint64_t);

}  // namespace kiln
