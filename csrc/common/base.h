// What host and device code both need, without the CUDA toolkit.
#pragma once

#include <cstdint>
#include <sstream>
#include <stdexcept>
#include <string>

#ifdef __CUDACC__
#define HUMMING_HOST_DEVICE __host__ __device__ __forceinline__
#define HUMMING_UNROLL _Pragma("unroll")
#else
#define HUMMING_HOST_DEVICE inline __attribute__((always_inline))
#define HUMMING_UNROLL _Pragma("GCC unroll 64")
#endif

namespace humming {

template <class A, class B>
HUMMING_HOST_DEVICE constexpr auto ceil_div(A a, B b) {
  return (a + b - 1) / b;
}

template <class A, class B>
HUMMING_HOST_DEVICE constexpr auto round_up(A a, B b) {
  return ceil_div(a, b) * b;
}

template <class... Parts>
std::string concat(const Parts&... parts) {
  std::ostringstream text;
  (text << ... << parts);
  return text.str();
}

}  // namespace humming

// Refuses a caller's argument. The message is only put together on failure.
#define HUMMING_REQUIRE(condition, ...)                                            \
  do {                                                                             \
    if (!(condition)) throw std::invalid_argument(::humming::concat(__VA_ARGS__)); \
  } while (0)
