// The activations of recurrent layers, in the order of the operator's list.
#pragma once

template <int KIND, class T>
DEVICE T activation(T x, T alpha, T beta) {
  switch (KIND) {
    case 0: return op::sigmoid(x);
    case 1: return op::tanh(x);
    case 2: return op::max(x, T(0));
    case 3: return alpha * x + beta;
    case 4: return x < 0 ? alpha * x : x;
    case 5: return x > alpha ? x : 0;
    case 6: return alpha * op::tanh(beta * x);
    case 7: return op::min(op::max(alpha * x + beta, T(0)), T(1));
    case 8: return x < 0 ? alpha * op::expm1(x) : x;
    case 9: return x / (1 + op::abs(x));
    default: return op::max(x, T(0)) + op::log1p(op::exp(-op::abs(x)));
  }
}
