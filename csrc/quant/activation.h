// The activation functions, once for every back end: the GEMMs' epilogues, the input pass and the CPU.
#pragma once

#include <cmath>

#include "common/base.h"

namespace humming {

// Each is a function of a, times one of b where it is gated. s() is the logistic function.
enum class ActivationKind : uint8_t {
  kIdentity,
  kSilu,         // a s(a) * b
  kGelu,         // a Phi(a) * b
  kGeluTanh,     // the same with the tanh approximation
  kReluSquared,  // max(a, 0)^2 * b
  kClampedSilu,  // u s(alpha u) * (clamp(b, limit) + beta), where u = min(a, limit): gpt-oss's, and SiLU with a limit
  kCappedSilu,   // min(a s(a), limit) * clamp(b, limit)
  kSitu,         // alpha tanh(a / alpha) s(a) * beta tanh(b / beta), or * b if beta is 0
};

// Where a and b lie in a row: there is no b; in its two halves; or in its even and odd columns.
enum class Gating : uint8_t { kNone, kSplit, kInterleaved };

struct Activation {
  ActivationKind kind;  // the last three are always gated
  Gating gating;
  float limit, alpha, beta;

  HUMMING_HOST_DEVICE constexpr bool is_gated() const { return gating != Gating::kNone; }
  HUMMING_HOST_DEVICE constexpr bool is_identity() const { return kind == ActivationKind::kIdentity && !is_gated(); }
};

// On a GPU these are the hardware's approximations: good to a few last places of fp32, and free of calls.
#ifdef __CUDA_ARCH__
HUMMING_HOST_DEVICE float reciprocal(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

HUMMING_HOST_DEVICE float logistic(float x) {
  x *= -1.442695041f;
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return reciprocal(1 + x);
}
#else
HUMMING_HOST_DEVICE float reciprocal(float x) { return 1 / x; }
HUMMING_HOST_DEVICE float logistic(float x) { return reciprocal(1 + std::exp(-x)); }
#endif

// Unlike fminf, these keep a NaN.
HUMMING_HOST_DEVICE float at_most(float x, float limit) { return x > limit ? limit : x; }
HUMMING_HOST_DEVICE float within(float x, float limit) { return -at_most(-at_most(x, limit), limit); }

// SiLU and the tanh form of GELU are both a s(a (linear + cubic a^2)) * b, so one piece of code can serve them.
class LogisticGate {
 public:
  static HUMMING_HOST_DEVICE bool covers(ActivationKind kind) {
    return kind == ActivationKind::kSilu || kind == ActivationKind::kGeluTanh;
  }

  HUMMING_HOST_DEVICE explicit LogisticGate(ActivationKind kind)
      : linear_(kind == ActivationKind::kSilu ? 1 : kGeluLinear),
        cubic_(kind == ActivationKind::kSilu ? 0 : kGeluCubic) {}

  // The square is kept finite, because SiLU multiplies it by 0.
  HUMMING_HOST_DEVICE float operator()(float a, float b) const {
    return a * logistic(a * (linear_ + cubic_ * fminf(a * a, 1e30f))) * b;
  }

 private:
  static constexpr float kGeluLinear = 1.5957691216f, kGeluCubic = 0.0713548163f;

  float linear_, cubic_;
};

// a[i] = f(a[i], b[i]). Pass b = 1 without gating. The choice is made once, so that the elements' work interleaves.
template <int kCount>
HUMMING_HOST_DEVICE void activate(const Activation& f, float (&a)[kCount], const float (&b)[kCount]) {
  const auto each = [&](auto function) {
    HUMMING_UNROLL
    for (int i = 0; i < kCount; ++i) a[i] = function(a[i], b[i]);
  };
  if (f.kind == ActivationKind::kSilu) {
    each([](float a, float b) { return a * logistic(a) * b; });
  } else if (f.kind == ActivationKind::kClampedSilu) {
    each([&](float a, float b) {
      const float u = at_most(a, f.limit);
      return u * logistic(f.alpha * u) * (within(b, f.limit) + f.beta);
    });
  } else if (f.kind == ActivationKind::kGeluTanh) {
    each(LogisticGate(ActivationKind::kGeluTanh));
  } else if (f.kind == ActivationKind::kGelu) {
    each([](float a, float b) { return 0.5f * a * (1 + erff(0.7071067812f * a)) * b; });
  } else if (f.kind == ActivationKind::kReluSquared) {
    each([](float a, float b) { return (a < 0 ? 0 : a * a) * b; });
  } else if (f.kind == ActivationKind::kCappedSilu) {
    each([&](float a, float b) { return at_most(a * logistic(a), f.limit) * within(b, f.limit); });
  } else if (f.kind == ActivationKind::kSitu) {
    const float over_alpha = reciprocal(f.alpha), over_beta = reciprocal(f.beta);
    each([&](float a, float b) {
      return f.alpha * tanhf(a * over_alpha) * logistic(a) * (f.beta == 0 ? b : f.beta * tanhf(b * over_beta));
    });
  } else {
    each([](float a, float b) { return a * b; });
  }
}

}  // namespace humming
